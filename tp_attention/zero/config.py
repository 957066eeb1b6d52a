"""Read a DeepSpeed configuration, and refuse the settings that would compute something wrong on shards."""

import os
from functools import reduce
from pathlib import Path
from typing import Any

from ..optional import require

# Each of these shards the model again, or forms groups of adjacent ranks, which here hold different slices.
_CONFLICTS = {
    "tensor_parallel.autotp_size": 1,
    "tensor_parallel.tp.tp_size": 1,
    "expert_parallel.enabled": False,
    "sequence_parallel_size": 1,
    "hybrid_engine.enabled": False,
    "compile.deepcompile": False,
    "checkpoint.load_universal": False,
    "zero_optimization.mics_shard_size": 0,
    "zero_optimization.zero_hpz_partition_size": 1,
    "zero_optimization.zero_quantized_gradients": False,
}

_PER_TENSOR_OPTIMIZERS = ("lamb", "muon", "onebit", "zeroone", "adafactor", "muadam", "musgd")


def read_config(config: dict[str, Any] | str | os.PathLike | None) -> dict[str, Any]:
    """A DeepSpeed configuration from a dict or a file."""
    if config is None:
        raise ValueError("pass config=, as a dict or the path of a ds_config.json")
    if isinstance(config, dict):
        return config
    hjson = require("hjson", "deepspeed")  # DeepSpeed's own reader, which allows comments

    try:
        settings = hjson.loads(Path(config).read_text("utf-8-sig"), object_pairs_hook=dict)
    except ValueError as error:
        raise ValueError(f"{config} is no DeepSpeed configuration: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{config} is no DeepSpeed configuration: it holds no JSON object")
    return settings


def setting(settings: dict[str, Any], path: str) -> Any:
    """The value at a dotted `path`, or None."""
    return reduce(lambda node, key: node.get(key) if isinstance(node, dict) else None, path.split("."), settings)  # type: ignore[arg-type,return-value]


def check_config(settings: dict[str, Any]) -> None:
    """Refuse what DeepSpeed would compute wrongly on shards."""
    for path, most in _CONFLICTS.items():
        if isinstance(value := setting(settings, path), int) and value > most:
            raise ValueError(f"DeepSpeed's {path}={value} does not work on a sharded model; remove that setting")
    if setting(settings, "zero_optimization.zenflow") is not None:
        raise ValueError("ZenFlow picks columns within each shard; remove zero_optimization.zenflow")
    half = "bf" not in str(setting(settings, "torch_autocast.dtype"))
    if setting(settings, "torch_autocast.enabled") and half and not setting(settings, "zero_optimization.stage"):
        raise ValueError(
            "under ZeRO-0, torch_autocast in float16 skips an overflowed step on some ranks only; "
            "set torch_autocast.dtype to bfloat16, or use fp16.enabled"
        )
    check_optimizer(setting(settings, "optimizer.type") or "")


def check_optimizer(name: str) -> None:
    if any(kind in name.lower() for kind in _PER_TENSOR_OPTIMIZERS):
        raise ValueError(f"{name} works on whole tensors and would see only shards; set the optimizer to AdamW or Lion")
