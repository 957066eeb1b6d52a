"""Multimodal models: a decoder, the towers that encode images for it, and a wrapper around them.

Such a model is loaded whole, or on request only its text model. That one then runs as
transformers' causal language model of its kind.
"""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path

from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.saving.files import read_json
from ..compat import Arguments


@dataclass(frozen=True)
class Wrapper:
    """How a multimodal base model holds its parts.

    Attributes:
        towers: The names of its encoders for images and sound. Some may be None.
        decoder: The name of its text model.
        makes_masks: Whether it makes the decoder's masks itself, so that an image's tokens can see
            each other.
        applies_softcap: Whether the model's head applies the text config's softcap.
    """

    towers: tuple[str, ...]
    decoder: str = "language_model"
    makes_masks: bool = False
    applies_softcap: bool = False


_IDEFICS = Wrapper(towers=("vision_model",), decoder="text_model")
_QWEN = Wrapper(towers=("visual",))
WRAPPERS = {
    "gemma3": Wrapper(towers=("vision_tower",), makes_masks=True),
    "gemma4": Wrapper(
        towers=("vision_tower", "audio_tower"), makes_masks=True, applies_softcap=True
    ),
    "gemma4_unified": Wrapper(towers=(), makes_masks=True, applies_softcap=True),
    "idefics3": _IDEFICS,
    "mistral3": Wrapper(towers=("vision_tower",)),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "smolvlm": _IDEFICS,
}
ORIGIN = "text_model_of"  # the key under which a text model's config names its wrapper's type
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # which mark the tokens of images
_MEDIA_ARGUMENTS = ("pixel_values", "pixel_values_videos", "input_features", "image_hidden_states")
_SETTINGS_OF_THE_WRAPPER = (
    "dtype",
    "quantization_config",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the module that holds a model's decoder layers."""
    wrapper = WRAPPERS.get(model.config.model_type)
    if wrapper is None:
        return model.base_model
    return getattr(model.base_model, wrapper.decoder)


def language_part(model: PreTrainedModel) -> PreTrainedModel:
    """Return what has the plan of a decoder: the model, or else the text model in its wrapper."""
    return decoder_of(model) if model.config.model_type in WRAPPERS else model


def has_media(kwargs: Arguments) -> bool:
    """Whether a call has images or sound, be they raw or already encoded by `generate`."""
    if any(kwargs.get(key) is not None for key in _MEDIA_ARGUMENTS):
        return True
    encoded = kwargs.get("mm_encoder_outputs")
    if isinstance(encoded, dict):
        return any(value is not None for value in encoded.values())
    return encoded is not None


def text_config(config: PretrainedConfig) -> PretrainedConfig:
    """Return the config of a multimodal model's text model. Any other is returned as it is."""
    if config.model_type not in WRAPPERS:
        return config
    text = copy.deepcopy(config.text_config)
    for key in _SETTINGS_OF_THE_WRAPPER:
        value = getattr(config, key, None)
        if value is not None:
            setattr(text, key, value)
    if (text.pad_token_id or 0) >= text.vocab_size:  # SmolVLM has kept a larger model's default
        text.pad_token_id = config.text_config.pad_token_id
    applies_softcap = WRAPPERS[config.model_type].applies_softcap
    if getattr(text, "final_logit_softcapping", None) and not applies_softcap:
        text.final_logit_softcapping = None  # the wrapper has its own head, which does not apply it
    text.architectures = None
    text.name_or_path = config.name_or_path
    setattr(text, ORIGIN, config.model_type)
    return text


def text_name(name: str, wrapper: Wrapper) -> str | None:
    """Return the text model's name for a multimodal checkpoint's weight, if it is part of that."""
    decoder = f"{wrapper.decoder}."
    if decoder in name:
        return name.replace(f"model.{decoder}", "model.", 1).removeprefix(decoder)
    if name.startswith("lm_head."):
        return name
    return None


def refuse_media(config: PretrainedConfig, kwargs: Arguments) -> None:
    """For a text model, refuse images in `kwargs`, and remove from it what only they need."""
    if config.model_type in WRAPPERS:
        return
    if has_media(kwargs):
        raise ValueError(
            "images and sound (such as pixel_values) need a multimodal model, and this is a text "
            "model; load it without model_class="
        )
    for key in (*_MEDIA_ARGUMENTS, "image_sizes"):
        kwargs.pop(key, None)
    if ORIGIN in vars(config):  # a processor gives a text some too
        for key in TOKEN_TYPES:
            kwargs.pop(key, None)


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
