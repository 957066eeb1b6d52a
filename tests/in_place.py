"""Small models of transformers' encoders, encoder-decoders and other decoders."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.models import VOCABULARY

HEADS = 5
_WIDTH = 8 * HEADS
_SIZES = {
    r"(\w+_)?(attention_|attn_)?heads?$": HEADS,
    r"num_(kv|key_value)_heads$": HEADS,
    r"(hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|(in|out)put_embedding_size)$": _WIDTH,
    r"(embedding_size|pooler_hidden_size|pooler_fc_size)$": _WIDTH,
    r"(projection_size|output_hidden_size)$": _WIDTH,
    r"(head_dim|d_kv|rotary_dim)$": 8,
    r"(\w*intermediate_size|\w*ffn_dim|d_ff|dff|hidden_dim|ffn_hidden_size)$": 44,
    r"(num_hidden_layers|n_layers?|num_(decoder_|encoder_)?layers|(en|de)coder_layers)$": 2,
    r"(decoder_|src_|tgt_)?vocab_size$": VOCABULARY,
    r"(image_size)$": 32,
    r"(patch_size)$": 8,
    r"(max_source_positions)$": 24,
}
# A model is built with the first of these heads that its type has.
_TASKS = {
    "SEQ_TO_SEQ_CAUSAL_LM": transformers.AutoModelForSeq2SeqLM,
    "SPEECH_SEQ_2_SEQ": transformers.AutoModelForSpeechSeq2Seq,
    "MASKED_LM": transformers.AutoModelForMaskedLM,
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "ZERO_SHOT_IMAGE_CLASSIFICATION": transformers.AutoModelForZeroShotImageClassification,
    "IMAGE_CLASSIFICATION": transformers.AutoModelForImageClassification,
    "CTC": transformers.AutoModelForCTC,
}


def usual_class(model_type):
    if model_type == "deit":  # whose type has two classifiers
        return transformers.AutoModel
    for task, kind in _TASKS.items():
        if model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"):
            return kind
    return transformers.AutoModel


def _shrunk(settings):
    small = dict(settings)
    layers = settings.get("num_hidden_layers")
    for key, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            small[key] = _shrunk(value)
        elif isinstance(value, list) and len(value) == layers and "conv" not in key:
            small[key] = value[:2]
        elif type(value) is int and key.endswith(("token_id", "_index")) and value >= VOCABULARY:
            small[key] = VOCABULARY - 1 - ("eos" not in key)
        elif key == "conv_dim":
            small[key] = [8] * len(value)
        elif key == "num_conv_pos_embedding_groups":
            small[key] = 4
        elif type(value) is int:
            sizes = [size for pattern, size in _SIZES.items() if re.match(pattern, key)]
            small[key] = sizes[-1] if sizes else value
    return small


def small_config(model_type, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    settings = _shrunk(default.to_dict()) | _SPECIAL.get(model_type, {}) | changes
    return type(default).from_dict(settings)


_SWIN = {"embed_dim": 15, "depths": [2, 2], "num_heads": [3, 5], "window_size": 4, "patch_size": 4}
_STAGES = {"out_features": None, "out_indices": None}
_SPECIAL = {
    "beit": _STAGES,
    "dinov2": _STAGES,
    "dinov2_with_registers": _STAGES,
    "dinov3_vit": _STAGES,
    "pixio": _STAGES,
    "swin": _SWIN | _STAGES,
    "donut-swin": _SWIN,
    "gpt_neo": {
        "attention_layers": ["global", "local"],
        "attention_types": [[["global", "local"], 1]],
        "window_size": 4,
    },
    "t5": {"decoder_start_token_id": 0},
    "whisper": {"begin_suppress_tokens": None},
    "yolos": {"image_size": [32, 48]},
}


def small_model(model_type, kind=None, **changes):
    """With weights and biases that matter. It is the same on every rank."""
    torch.manual_seed(0)
    model = (kind or usual_class(model_type)).from_config(small_config(model_type, **changes))
    for parameter in model.parameters():
        if parameter.requires_grad:  # a checkpoint need not hold the others
            parameter.data += 0.05 * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0  # as some models make it when they load
    return model.eval()
