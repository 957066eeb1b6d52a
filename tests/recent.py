"""Small random models of Qwen's hybrids, of Gemma 4, and of the multimodal models."""

import copy

import torch
import transformers

import tp_attention as tpa
from tests.models import VOCABULARY, tokens

IMAGE, VIDEO, AUDIO, IMAGE_START = range(VOCABULARY, VOCABULARY + 4)
_TEXT = {
    "vocab_size": VOCABULARY + 4,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_EXPERTS = _ROUTED | {"shared_expert_intermediate_size": 20}
_QWEN3_5 = _HYBRID | {"rope_parameters": _THREE_AXES | {"partial_rotary_factor": 0.5}}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = _SLIDING | {
    "global_head_dim": 24,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCABULARY + 4,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
# The larger ones: one projection for K and V in the global layers, which have fewer KV heads.
_GEMMA4_UNIFIED = _SLIDING | {
    "global_head_dim": 24,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 3.0,
}
_GEMMA4_LARGE = _GEMMA4_UNIFIED | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
TEXT_MODELS = {
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _EXPERTS),
    "qwen3_next": ("qwen3_next", _HYBRID | _EXPERTS),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4_large": ("gemma4_text", _GEMMA4_LARGE),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4_UNIFIED),
    "qwen3_vl": ("qwen3_vl_text", {"rope_parameters": _THREE_AXES}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _ROUTED | {"rope_parameters": _THREE_AXES}),
    "gemma3": ("gemma3_text", _SLIDING | {"hidden_size": 36}),
    "mistral3": ("mistral", {"sliding_window": None}),
    "idefics3": ("llama", {"hidden_size": 36}),
    "smolvlm": ("llama", {"hidden_size": 36}),
}

_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "image_size": 16,
    "patch_size": 4,
}
_QWEN_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 24,
    "depth": 2,
    "num_heads": 5,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
}
_GEMMA4_WRAPPER = {
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "patch_size": 4,
        "pooling_kernel_size": 2,
        "position_embedding_size": 8,
    },
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "audio_token_id": AUDIO,
}
_NO_TOWER = {
    "patch_size": 4,
    "pooling_kernel_size": 1,
    "mm_embed_dim": 16,
    "output_proj_dims": 16,
    "mm_posemb_size": 8,
}
_QWEN3_VL = {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}, **_QWEN_TOKENS}
_IDEFICS = {"vision_config": _TOWER, "image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0}
WRAPPERS = {
    "qwen3_5": {"vision_config": _QWEN_TOWER, **_QWEN_TOKENS},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER, **_QWEN_TOKENS},
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "gemma3": {"vision_config": _TOWER, "image_token_index": IMAGE, "mm_tokens_per_image": 4},
    "gemma4": _GEMMA4_WRAPPER,
    "gemma4_large": _GEMMA4_WRAPPER,
    "gemma4_unified": _GEMMA4_WRAPPER | {"vision_config": _NO_TOWER},
    "mistral3": {"vision_config": _TOWER | {"head_dim": 8}, "image_token_index": IMAGE},
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}


def text_config(name, **changes):
    model_type, settings = TEXT_MODELS[name]
    return transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(_TEXT | settings | changes)
    )


def _with_telling_weights(kind, config):
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim > 1 else 0.2)
        if name.endswith("A_log"):  # so that a state remembers for many tokens, and a leak shows
            parameter.data -= 5
    return model.eval()


def text_model(name, **changes):
    return _with_telling_weights(transformers.AutoModelForCausalLM, text_config(name, **changes))


def multimodal_model(name, tower=(), **changes):
    settings = copy.deepcopy(WRAPPERS[name])
    settings["vision_config"].update(tower)
    settings["text_config"] = text_config(name, **changes).to_dict()
    config = transformers.AutoConfig.for_model(name.removesuffix("_large"), **settings)
    return _with_telling_weights(transformers.AutoModelForImageTextToText, config)


def sharded_pair(mesh, reference, sequence_parallel=False):
    return tpa.parallelize(copy.deepcopy(reference), mesh, sequence_parallel), reference


def with_images(name, seed=0):
    """Two rows of 15 tokens, each with one image of 4. The second row is padded on the left."""
    ids = tokens(2, 15)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    for row, start in enumerate((3, 6)):
        ids[row, start - 1] = IMAGE_START
        ids[row, start : start + 4] = IMAGE
    inputs = {"input_ids": ids * mask, "attention_mask": mask}
    is_image = (ids == IMAGE).long()
    generator = torch.Generator().manual_seed(seed)

    def pixels(*shape):
        return torch.rand(shape, generator=generator)

    if name.startswith("qwen"):
        grid = torch.tensor([[1, 4, 4]] * 2)
        more = {
            "pixel_values": pixels(32, 96),
            "image_grid_thw": grid,
            "mm_token_type_ids": is_image,
        }
    elif name.startswith("gemma4"):
        side = torch.arange(2 if name == "gemma4_unified" else 4)  # which pools no patches
        places = torch.cartesian_prod(side, side).repeat(2, 1, 1)
        more = {
            "pixel_values": pixels(2, places.shape[1], 48),
            "image_position_ids": places,
            "mm_token_type_ids": is_image,
        }
    elif name == "gemma3":
        more = {"pixel_values": pixels(2, 3, 16, 16), "token_type_ids": is_image}
    elif name == "mistral3":
        more = {"pixel_values": pixels(2, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]] * 2)}
    else:
        more = {"pixel_values": pixels(2, 1, 3, 16, 16)}
    return inputs | more
