"""A narrow model with all the layers and heads of a real one."""

import copy
import re
from collections.abc import Iterator, Mapping

import torch
from transformers import PretrainedConfig, PreTrainedModel

from ...plans.parts import features_in, features_out, find
from ...plans.roles import AttentionParallel, MLPParallel, Role
from ..compat import without_zero_init
from .examples import configs_in

_MOST_WEIGHTS = 1 << 28
_HEAD_SIZE = 16
_VOCABULARY = 256
_PATCHES = 4  # along each side of an image
_AUDIO_POSITIONS = 16
# A width is known by its value, among the settings whose names could be those of one.
_IS_WIDTH = re.compile("size|dim|embd|width|inner|^d_|dff")
_IS_NO_WIDTH = re.compile("vocab|image|patch|window|position|chunk|block|kernel|conv")


def miniatures(model: PreTrainedModel, roles: Mapping[str, Role]) -> Iterator[PreTrainedModel]:
    """Yield models of the same class on the CPU: a narrow one, and one of the real size.

    Not every config can be made narrow, so the caller takes the first that runs. One that cannot be
    built, or is too large, is left out.
    """
    for config in (_narrowed(model, roles), copy.deepcopy(model.config)):
        try:
            with torch.device("meta"):
                outline = build_like(model, config)
        except Exception:  # the model's code can raise anything
            continue
        if sum(weight.numel() for weight in outline.parameters()) > _MOST_WEIGHTS:
            continue
        miniature = build_like(model, config)
        with torch.no_grad():
            for weight in miniature.parameters():  # untrained ones make all attention uniform
                if weight.ndim > 1:
                    weight.add_(torch.randn_like(weight), alpha=0.5 * max(weight.shape) ** -0.5)
        yield miniature


def build_like(model: PreTrainedModel, config: PretrainedConfig) -> PreTrainedModel:
    """Build an untrained model of the same class, in float32."""
    name = model.config._attn_implementation or ""
    needs_gpu = "flash" in name or "flex" in name
    with without_zero_init():
        return type(model)._from_config(
            config, dtype=torch.float32, attn_implementation="eager" if needs_gpu else name or None
        )


def _narrowed(model: PreTrainedModel, roles: Mapping[str, Role]) -> PretrainedConfig:
    small = copy.deepcopy(model.config)
    narrow_of = _narrow_widths(model, roles)
    for config in configs_in(small):
        for key, value in list(vars(config).items()):
            if type(value) is not int:
                continue
            if key.endswith("vocab_size") and "type" not in key:
                vars(config)[key] = min(value, _VOCABULARY)
            elif key.endswith(("token_id", "token_index")):
                vars(config)[key] = min(value, _VOCABULARY - 1)
            elif _IS_WIDTH.search(key) and not _IS_NO_WIDTH.search(key):
                vars(config)[key] = narrow_of.get(value, value)
        _shorten_media(config)
    return small


def _narrow_widths(model: PreTrainedModel, roles: Mapping[str, Role]) -> dict[int, int]:
    """Map each width of the model's blocks to a small one."""
    of_heads = {}
    of_mlps = {}
    for path, role in roles.items():
        module = model.get_submodule(path)
        if isinstance(role, AttentionParallel):
            out = find(module, role.out)
            narrow = min(role.num_heads * _HEAD_SIZE, features_in(out))
            of_heads[features_in(out) // role.num_heads] = narrow // role.num_heads
            of_heads[features_in(out)] = narrow
            of_heads.setdefault(features_out(out), min(narrow, features_out(out)))
        if isinstance(role, MLPParallel):
            width = features_in(find(module, role.down))
            of_mlps[width] = min(width, 8 * _HEAD_SIZE)
    return of_mlps | of_heads


def _shorten_media(config: PretrainedConfig) -> None:
    settings = vars(config)
    has_patches = all(type(settings.get(key)) is int for key in ("image_size", "patch_size"))
    if has_patches and "window_size" not in settings:
        settings["image_size"] = min(config.image_size, _PATCHES * config.patch_size)
    if "num_mel_bins" in settings and "max_source_positions" in settings:
        settings["max_source_positions"] = min(config.max_source_positions, _AUDIO_POSITIONS)
