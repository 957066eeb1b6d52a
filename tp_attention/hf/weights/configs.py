"""Read a model's config and its generation config from a folder. No code from there ever runs."""

import copy
from collections.abc import Mapping
from pathlib import Path

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import GenerationConfig, PretrainedConfig
from transformers.activations import ACT2FN

from ...parallel.saving.files import read_json
from ..architectures.checks import check_config, is_llama_like
from ..architectures.families import is_built_in
from ..architectures.multimodal import WRAPPERS, text_config
from .published import take_quantisation
from .skeleton import whole_skeleton

_SETTINGS_OF_ALL_PARTS = ("attn_implementation", "num_labels", "tie_word_embeddings")
_LARGEST = {
    "num_hidden_layers": 2**10,
    "num_attention_heads": 2**10,
    "num_key_value_heads": 2**10,
    "head_dim": 2**16,
    "hidden_size": 2**20,
    "intermediate_size": 2**24,
    "vocab_size": 2**24,
}


def read_config(folder: Path, **changes: object) -> PretrainedConfig:
    """Return the config of a model, or of its text model, from a folder or a JSON file."""
    config, _ = read_config_and_fp8_block(folder, changes)
    return config


def read_config_and_fp8_block(
    folder: Path, changes: Mapping[str, object], text_only: bool = True
) -> tuple[PretrainedConfig, list[int] | None]:
    """Return the config without its quantisation, and the size of its FP8 blocks if it has some.

    Of a multimodal model, `changes` apply to the text model, and `text_only` returns only that.
    """
    settings = read_json(folder / "config.json" if folder.is_dir() else folder)
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"the architecture {model_type!r} is not supported: this transformers release has no "
            "code for it"
        )
    try:
        config = _build_config(model_type, settings, changes, text_only)
    except StrictDataclassError as error:
        raise ValueError(f"the config of {folder} is not valid: {error}") from None

    activation = getattr(config, "hidden_act", None)
    if isinstance(activation, str) and activation not in ACT2FN:
        raise ValueError(
            f"the config of {folder} has hidden_act={activation!r}, which transformers does not "
            "know"
        )
    fp8_block = take_quantisation(config)
    check_config(config.get_text_config() if config.model_type in WRAPPERS else config)
    if not is_built_in(config):
        whole_skeleton(copy.deepcopy(config), None)  # refuses it before its weights are fetched
    return config, fp8_block


def describes_llama_like(config: PretrainedConfig) -> bool:
    """Whether a config from `read_config` is of a decoder that gets our attention and caches."""
    return is_built_in(config) or is_llama_like(whole_skeleton(copy.deepcopy(config), None))


def read_generation_config(
    folder: Path, config_changes: Mapping[str, object] | None = None
) -> GenerationConfig:
    """Return the generation settings that transformers would find in the folder."""
    path = folder / "generation_config.json"
    if path.exists():
        config = GenerationConfig.from_pretrained(folder)
    else:
        path = folder / "config.json"  # read anew, since a loaded config has dropped these settings
        config = GenerationConfig.from_model_config(read_json(path) | dict(config_changes or {}))

    ends = config.eos_token_id
    tokens = ends if isinstance(ends, list | tuple) else [ends]
    if not all(isinstance(token, int | float | None) for token in tokens):
        raise ValueError(
            f"{path} has eos_token_id={ends!r}, which no token would equal; "
            "write numbers without quotes"
        )
    return config


def check_sizes(settings: Mapping[str, object]) -> None:
    """Refuse an absurd size, at which even a model without weights would take hours to build."""
    for key, largest in _LARGEST.items():
        size = settings.get(key)
        if isinstance(size, int | float) and not 0 < size <= largest:
            raise ValueError(f"{key} must be from 1 to {largest}, got {size}")


def _build_config(
    model_type: str, settings: dict, changes: Mapping[str, object], text_only: bool
) -> PretrainedConfig:
    if model_type not in WRAPPERS:
        return _changed_config(model_type, settings, changes)
    check_sizes(settings.get("text_config") or {})
    whole = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    if text_only:
        text = text_config(whole)
        return _changed_config(text.model_type, text.to_dict(), changes)
    text = whole.text_config
    of_both = {key: value for key, value in changes.items() if key in _SETTINGS_OF_ALL_PARTS}
    whole = _changed_config(model_type, settings, of_both)
    whole.text_config = _changed_config(text.model_type, text.to_dict(), changes)
    return whole


def _changed_config(
    model_type: str, settings: dict, changes: Mapping[str, object]
) -> PretrainedConfig:
    check_sizes({**settings, **changes})
    kind = transformers.CONFIG_MAPPING[model_type]
    config, unused = kind.from_dict(settings, return_unused_kwargs=True, **changes)
    if unused:
        raise TypeError(
            f"{', '.join(unused)}: neither an argument of from_pretrained nor a setting of this "
            "config"
        )
    return config
