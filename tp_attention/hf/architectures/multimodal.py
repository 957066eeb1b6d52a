"""The text model inside a multimodal one. It runs as transformers' causal LM of that kind, and the rest is left out."""

import copy
import warnings
from pathlib import Path

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.saving.files import read_json
from ..compat import Arguments

WRAPPERS = ("gemma3", "mistral3")  # on text alone, they add nothing to their text model
ORIGIN = "text_model_of"  # the config's key for the wrapper's model type
_MEDIA = ("pixel_values", "pixel_values_videos", "image_sizes", "image_hidden_states")


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    if config.model_type not in WRAPPERS:
        return config
    text = copy.deepcopy(config.text_config)
    for key in (
        "dtype",
        "quantization_config",
        "tie_word_embeddings",
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
    ):
        if (value := getattr(config, key, None)) is not None:
            setattr(text, key, value)
    if getattr(
        text, "final_logit_softcapping", None
    ):  # the wrapper has its own head, which does not apply it
        text.final_logit_softcapping = None
    text.architectures, text.name_or_path = None, config.name_or_path
    setattr(text, ORIGIN, config.model_type)
    return text


def text_name(name: str) -> str | None:
    """A multimodal checkpoint's name for a weight as the text model's; None if it is no part of that."""
    if "language_model." in name:
        return name.replace("model.language_model.", "model.", 1).removeprefix("language_model.")
    return None if "vision_tower." in name or "multi_modal_projector." in name else name


def keep_text_model(model: PreTrainedModel) -> None:
    """Turn a multimodal model into its text model, in place."""
    if not hasattr(model, "lm_head"):
        raise ValueError(f"of a {type(model).__name__}, pass its language_model")
    with torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(text_config(model.config))
    text.model, text.lm_head, text.generation_config = (
        model.model.language_model,
        model.lm_head,
        model.generation_config,
    )
    for module in text.modules():
        if "config" in vars(module):
            module.config = text.config
    model.__class__, model.__dict__ = type(text), vars(text.train(model.training))


def refuse_media(config: PretrainedConfig, kwargs: Arguments) -> None:
    """Also drops the token types, which mark images, and which a processor gives a text too."""
    if ORIGIN in vars(config):
        kwargs.pop("token_type_ids", None)
    if given := [key for key in _MEDIA if kwargs.pop(key, None) is not None]:
        raise ValueError(
            f"images ({given[0]}) are not supported: only the text model of a multimodal one is loaded"
        )


def refuse_to_replace_whole(config: PretrainedConfig, folder: Path) -> None:
    saved = folder / "config.json"
    if ORIGIN in vars(config) and saved.exists() and read_json(saved).get("model_type") in WRAPPERS:
        raise ValueError(
            f"{folder} holds a multimodal model, whose vision tower this would delete; use another folder"
        )


def say_what_is_left_out(config: PretrainedConfig) -> None:
    if origin := vars(config).get(ORIGIN):
        warnings.warn(
            f"this saves the text model of a {origin} checkpoint, as a {config.model_type} model; its vision tower "
            "and multimodal projector are left out",
            stacklevel=5,
        )
