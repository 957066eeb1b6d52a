"""Know a model by its content, wherever it was loaded from and however it is sharded.

Saved caches and training runs store these keys and values, so neither may change.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.causal import CausalBlock
from ..parallel.sharding.inventory import Entry, entries
from ..parallel.sharding.model_state import access_to, mesh_of, name_in_text_model, state_of
from ..positions.rope import RotaryEmbedding

# A config's settings are left out if they leave the hidden states alone, or if the attention
# modules report them in a form that stays the same between releases of transformers.
_IGNORED_PREFIXES = (
    "_",
    "output_",
    "use_cache",
    "use_sliding_window",
    "attn_implementation",
    "max_position",
    "max_window",
    "rope",
    "sliding_window",
)
_IGNORED_SUFFIXES = (
    "_token_id",
    "dropout",
    "pdrop",
    "dtype",
    "version",
    "_range",
    "return_dict",
    "problem_type",
    "_tp",
)
_CHUNK_ELEMENTS = 1 << 22  # that are widened to int64 at a time


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Return a checksum of each weight's value, rounded to bfloat16, and of its place.

    A multimodal model's towers have one of their own, so that a file of its text model alone fits
    too. Every rank of a TP group must call it.
    """
    weights = {"weights": _checksum(model, _text_entries(model))}
    if state_of(model).text_model is not None:
        weights["towers' weights"] = _checksum(model, _text_entries(model, of_text=False))
    return weights


def settings_of(model: nn.Module) -> dict[str, Any]:
    """Return whatever decides what the model computes, apart from its weights."""
    modules = list(model.modules())
    config = _first_config(modules)
    if config:
        settings = config.to_dict()
        if state_of(model).text_model is not None:  # as the text model has them when it is alone
            settings = settings["text_config"] | {
                key: settings[key] for key in ["tie_word_embeddings"] if key in settings
            }
        settings = _config_settings(settings)
        epsilons = []  # the config has them
    else:
        settings = {}
        epsilons = [module.eps for module in modules if hasattr(module, "eps")]
    ropes = [module for module in modules if isinstance(module, RotaryEmbedding)]
    return settings | {
        "attention or RoPE settings": _digest(_attention_settings(model)),
        "RoPE lengths": _digest([_rope_length_and_scale(rope) for rope in ropes]),
        "norms' epsilons": _digest(epsilons),
        "LoRA's scales (lora_alpha, r, use_rslora)": _digest(_lora_scales(modules)),
    }


def format_1_identity(model: nn.Module) -> dict[str, int]:
    """Return all that a cache of format 1 knows of its model. It is blind to the weights' order.

    Every rank of a TP group must call it.
    """
    sums = _sum_over_shards(model, _text_entries(model), lambda shard, _: _sum_of_bits(shard))
    return {
        "attention or RoPE settings": _digest(_attention_settings(model)),
        "weights": _digest(sorted(sums)),
    }


def difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe the first difference between two fingerprints, or return None.

    A key that only one of them has does not count, since transformers' releases differ in theirs.
    """
    for key, value in now.items():
        if key not in saved or saved[key] == value:
            continue
        is_digest = key == "weights" or " " in key  # its value would tell the user nothing
        if is_digest:
            return f"its {key} differ"
        return f"its {key} was {saved[key]!r}, not {value!r}"
    return None


def _first_config(modules: list[nn.Module]) -> Any:
    for module in modules:
        config = getattr(module, "config", None)
        if hasattr(config, "to_dict"):
            return config
    return None


def _config_settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, value in config.items():
        is_ignored = key.startswith(_IGNORED_PREFIXES) or key.endswith(_IGNORED_SUFFIXES)
        if isinstance(value, int | float | str) and not is_ignored:
            settings[key] = value
    return settings


def _attention_settings(model: nn.Module) -> list[list]:
    return [module.fingerprint() for module in model.modules() if isinstance(module, CausalBlock)]


def _rope_length_and_scale(rope: RotaryEmbedding) -> list[float]:
    lengths = {
        "dynamic": rope.trained_length,
        "yarn": rope.short_length,
        "longrope": rope.short_length,
    }
    return [lengths.get(rope.rope_type, 0), round(rope.attention_scaling, 6)]


def _lora_scales(modules: list[Any]) -> list[float]:
    """Return the scales of the adapters that act, and are not part of the weights."""
    scales = []
    for module in modules:
        if hasattr(module, "lora_A") and not (module.disable_adapters or module.merged):
            scales += [float(scale) for scale in module.scaling.values()]
    return scales


def _text_entries(model: nn.Module, of_text: bool = True) -> list[Entry]:
    """Return the weights of the text model, or else all the others."""
    state = state_of(model)
    weights = entries(model, buffers=False, ties=False)
    return [each for each in weights if bool(name_in_text_model(state, each.name)) == of_text]


def _checksum(model: nn.Module, weights: list[Entry]) -> int:
    return _digest([total % 2**64 for total in _sum_over_shards(model, weights, _weighted_sum)])


def _sum_over_shards(
    model: nn.Module, weights: list[Entry], measure: Callable[[Tensor, Entry], int]
) -> list[int]:
    """For each weight, add up `measure` over the ranks that own its parts."""
    mesh = mesh_of(model)
    access = access_to(model)
    own_terms = []
    for entry in weights:
        shard = access.read(entry.tensor)  # every rank reads, since that may gather
        own_terms.append(measure(shard, entry) if entry.is_owned(mesh) else 0)
    terms_by_rank = mesh.tp.gather_objects(own_terms)
    return [sum(terms) for terms in zip(*terms_by_rank, strict=True)]


def _sum_of_bits(shard: Tensor) -> int:
    bits = shard.bfloat16().view(torch.int16).flatten()
    return sum(int(chunk.sum()) for chunk in bits.split(1 << 24))


def _weighted_sum(shard: Tensor, entry: Entry) -> int:
    """Add up each element's bits, times a factor for each of its indices in the whole tensor.

    The result is right modulo 2**64, so the shards' sums add up to that of the whole.
    """
    shard = torch.atleast_1d(shard)
    whole_shape = entry.shape or (1,)
    factors = [_odd_factors(dim, size).to(shard.device) for dim, size in enumerate(whole_shape)]
    if entry.shard:
        dim = entry.shard.dim
        parts = [factors[dim][own.start : own.stop] for own in entry.shard.ranges]
        factors[dim] = torch.cat(parts)

    total = 0
    chunk_rows = max(1, _CHUNK_ELEMENTS * len(shard) // max(1, shard.numel()))
    chunks = zip(shard.split(chunk_rows), factors[0].split(chunk_rows), strict=True)
    for rows, row_factors in chunks:
        x = rows.bfloat16().view(torch.int16).long()
        for factor in reversed([row_factors, *factors[1:]]):
            x = x.mul_(factor).sum(-1)
        total += int(x)
    return total


def _odd_factors(dim: int, size: int) -> Tensor:
    """Return a fixed random odd number for each index of a dimension."""
    numbers = np.random.RandomState(dim).randint(-(2**63), 2**63 - 1, size, np.int64)
    return torch.from_numpy(numbers | 1)


def _digest(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
