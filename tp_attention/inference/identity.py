"""Know a model by its content: facts that are equal wherever it was loaded from, and however it is sharded."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.causal import CausalBlock
from ..parallel.sharding.inventory import Entry, entries
from ..parallel.sharding.model_state import access_to, mesh_of
from ..positions.rope import RotaryEmbedding

# Settings that leave the hidden states alone, or that the attention modules report in a form that releases keep.
_IGNORED = (
    "_", "output_", "use_cache", "use_sliding_window", "attn_implementation", "max_position", "max_window", "rope",
    "sliding_window",
)  # fmt: skip
_IGNORED_ENDS = (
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


def weights_of(model: nn.Module) -> dict[str, Any]:
    """A checksum of each weight's value and place, rounded to bfloat16. Every rank of a TP group must call it."""
    mesh, read, sums = mesh_of(model), access_to(model).read, []
    for entry in entries(model, buffers=False, ties=False):
        share = read(entry.tensor)
        sums.append(_weighted_sum(share, entry) if entry.is_owned(mesh) else 0)
    return {
        "weights": _digest(
            [sum(shares) % 2**64 for shares in zip(*mesh.tp.gather_objects(sums), strict=True)]
        )
    }


def settings_of(model: nn.Module) -> dict[str, Any]:
    """Whatever else decides what the model computes."""
    config: Any = next(
        (m.config for m in model.modules() if hasattr(getattr(m, "config", None), "to_dict")), None
    )
    settings = {
        key: value
        for key, value in (config.to_dict() if config else {}).items()
        if isinstance(value, int | float | str)
        and not (key.startswith(_IGNORED) or key.endswith(_IGNORED_ENDS))
    }
    modules = list(model.modules())
    scales = [
        float(scale)
        for m in modules
        if hasattr(m, "lora_A") and not (m.disable_adapters or m.merged)
        for scale in m.scaling.values()  # type: ignore[operator,union-attr]
    ]
    return settings | {
        "attention or RoPE settings": _digest(attention_settings(model)),
        "RoPE lengths": _digest([_lengths(m) for m in modules if isinstance(m, RotaryEmbedding)]),
        "norms' epsilons": _digest([] if config else [m.eps for m in modules if hasattr(m, "eps")]),
        "LoRA's scales (lora_alpha, r, use_rslora)": _digest(scales),
    }


def difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """How two models' facts differ. A setting that only one transformers release has does not count."""
    for key in now:
        if key in saved and saved[key] != now[key]:
            is_digest = key == "weights" or " " in key
            return (
                f"its {key} differ"
                if is_digest
                else f"its {key} was {saved[key]!r}, not {now[key]!r}"
            )
    return None


def attention_settings(model: nn.Module) -> list[list]:
    return [module.fingerprint() for module in model.modules() if isinstance(module, CausalBlock)]


def first_identity(model: nn.Module) -> dict[str, int]:
    """All that caches of format 1 know of their model. It cannot see an order."""
    mesh, read, sums = mesh_of(model), access_to(model).read, []
    for entry in entries(model, buffers=False, ties=False):
        bits = read(entry.tensor).bfloat16().view(torch.int16)
        sums.append(
            sum(int(rows.sum()) for rows in bits.flatten().split(1 << 24))
            if entry.is_owned(mesh)
            else 0
        )
    weights = sorted(sum(shares) for shares in zip(*mesh.tp.gather_objects(sums), strict=True))
    return {
        "attention or RoPE settings": _digest(attention_settings(model)),
        "weights": _digest(weights),
    }


def _lengths(rope: RotaryEmbedding) -> list[float]:
    lengths = {
        "dynamic": rope.trained_length,
        "yarn": rope.short_length,
        "longrope": rope.short_length,
    }
    return [lengths.get(rope.rope_type, 0), round(rope.attention_scaling, 6)]


def _weighted_sum(share: Tensor, entry: Entry) -> int:
    """Each element's bits times a random odd number for each of its indices in the whole, modulo 2**64."""
    share, total = torch.atleast_1d(share), 0
    factors = [
        torch.from_numpy(
            np.random.RandomState(dim).randint(-(2**63), 2**63 - 1, size, np.int64) | 1
        ).to(share.device)
        for dim, size in enumerate(entry.shape or (1,))
    ]
    if shard := entry.shard:
        factors[shard.dim] = torch.cat([factors[shard.dim][each] for each in shard.ranges])
    step = max(1, (1 << 22) * len(share) // max(1, share.numel()))
    for rows, own in zip(share.split(step), factors[0].split(step), strict=True):
        x = rows.bfloat16().view(torch.int16).long()
        for factor in reversed([own, *factors[1:]]):
            x = x.mul_(factor).sum(-1)
        total += int(x)
    return total


def _digest(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
