"""The text model inside a multimodal one.

It runs as transformers' causal language model of that kind, and the rest is left out.
"""

import copy
import warnings
from pathlib import Path

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.saving.files import read_json
from ..compat import Arguments

WRAPPERS = ("gemma3", "mistral3")  # on text alone, they add nothing to their text model
ORIGIN = "text_model_of"  # the key under which a text model's config names its wrapper's type
_MEDIA_ARGUMENTS = ("pixel_values", "pixel_values_videos", "image_sizes", "image_hidden_states")
_SETTINGS_OF_THE_WRAPPER = (
    "dtype",
    "quantization_config",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    """Return the config of a multimodal model's text model. Any other is returned as it is."""
    if config.model_type not in WRAPPERS:
        return config
    text = copy.deepcopy(config.text_config)
    for key in _SETTINGS_OF_THE_WRAPPER:
        value = getattr(config, key, None)
        if value is not None:
            setattr(text, key, value)
    if getattr(text, "final_logit_softcapping", None):
        text.final_logit_softcapping = None  # the wrapper has its own head, which does not apply it
    text.architectures = None
    text.name_or_path = config.name_or_path
    setattr(text, ORIGIN, config.model_type)
    return text


def text_name(name: str) -> str | None:
    """Return the text model's name for a multimodal checkpoint's weight, if it is part of that."""
    if "language_model." in name:
        return name.replace("model.language_model.", "model.", 1).removeprefix("language_model.")
    if "vision_tower." in name or "multi_modal_projector." in name:
        return None
    return name


def keep_text_model(model: PreTrainedModel) -> None:
    """Turn a multimodal model into its text model, in place."""
    if not hasattr(model, "lm_head"):
        raise ValueError(f"of a {type(model).__name__}, pass its language_model")
    with torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(text_config(model.config))
    text.model = model.model.language_model
    text.lm_head = model.lm_head
    text.generation_config = model.generation_config
    text.train(model.training)
    for module in text.modules():
        if "config" in vars(module):
            module.config = text.config
    model.__class__ = type(text)
    model.__dict__ = vars(text)


def refuse_media(config: PretrainedConfig, kwargs: Arguments) -> None:
    """Raise a ValueError if `kwargs` has images, and remove from it what only they need."""
    if ORIGIN in vars(config):
        kwargs.pop("token_type_ids", None)  # they mark images, and a processor gives a text some
    for key in _MEDIA_ARGUMENTS:
        if kwargs.pop(key, None) is not None:
            raise ValueError(
                f"images ({key}) are not supported: only the text model of a multimodal one is "
                "loaded"
            )


def refuse_to_replace_whole(config: PretrainedConfig, folder: Path) -> None:
    """Raise a ValueError if saving a text model in `folder` would replace a multimodal one."""
    saved = folder / "config.json"
    if ORIGIN not in vars(config) or not saved.exists():
        return
    if read_json(saved).get("model_type") in WRAPPERS:
        raise ValueError(
            f"{folder} holds a multimodal model, whose vision tower this would delete; "
            "use another folder"
        )


def say_what_is_left_out(config: PretrainedConfig) -> None:
    """Warn, if the model that is being saved is only the text model of a multimodal one."""
    origin = vars(config).get(ORIGIN)
    if origin:
        warnings.warn(
            f"this saves the text model of a {origin} checkpoint, as a {config.model_type} model; "
            "its vision tower and multimodal projector are left out",
            stacklevel=5,
        )
