"""Read a DeepSpeed config, and refuse the settings that would compute something wrong on shards."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from ..optional import require
from .optimizers import check_optimizer_type

Config = dict[str, Any]

AUTO = "auto"

# The largest harmless value of each setting. Above it, DeepSpeed shards the model again, or forms
# groups of adjacent ranks, which here hold different slices.
_LIMITS = {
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

# For ZeRO's sizes, DeepSpeed reads "auto" as its default. For paths that start like these it
# crashes, or trains otherwise than was meant.
_NEED_VALUES = (
    "train_",
    "gradient_",
    "optimizer.",
    "scheduler.",
    "bf16.",
    "bfloat16.",
    "fp16.",
    "amp.",
)


def read_config(config: Config | str | os.PathLike | None) -> Config:
    """Return the DeepSpeed config in a file. A dict is returned as it is."""
    if config is None:
        raise ValueError("pass config=, as a dict or the path of a ds_config.json")
    if isinstance(config, dict):
        return config
    hjson = require("hjson", "deepspeed")  # DeepSpeed's own reader, which allows comments

    try:
        text = Path(config).read_text("utf-8-sig")
        settings = hjson.loads(text, object_pairs_hook=_without_repeats)
        if not settings and "{" not in text:
            raise ValueError("it is empty")
    except (ValueError, RecursionError, IndexError) as error:
        raise ValueError(f"{config} is no DeepSpeed configuration: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{config} is no DeepSpeed configuration: it holds no JSON object")
    return settings


def setting(config: Config, path: str) -> Any:
    """Return the value at a dotted path such as "optimizer.params.lr", or None."""
    node: Any = config
    for key in path.split("."):
        if not isinstance(node, dict):
            return None
        node = node.get(key)
    return node


def put(config: Config, path: str, value: object) -> None:
    """Set the value at a dotted path, and add the sections that are missing."""
    *sections, key = path.split(".")
    node = config
    for section in sections:
        node = node.setdefault(section, {})
        if not isinstance(node, dict):
            raise ValueError(f"{section} in the DeepSpeed config must be a section, got {node!r}")
    node[key] = value


def auto_paths(config: Config, prefix: str = "") -> list[str]:
    """Return the dotted path of each "auto" in the config."""
    paths = []
    for key, value in config.items():
        if isinstance(value, dict):
            paths += auto_paths(value, f"{prefix}{key}.")
        elif isinstance(value, str) and value == AUTO:
            paths.append(f"{prefix}{key}")
    return paths


def check_config(config: Config) -> None:
    """Refuse the settings with which DeepSpeed would compute something wrong on shards."""
    for path, limit in _LIMITS.items():
        value = setting(config, path)
        is_number = isinstance(value, int) or str(value).isdigit()  # DeepSpeed takes "2" for 2
        if is_number and int(value) > limit:
            raise ValueError(
                f"DeepSpeed's {path}={value} does not work on a sharded model; remove that setting"
            )
    if setting(config, "zero_optimization.zenflow") is not None:
        raise ValueError(
            "ZenFlow picks columns within each shard; remove zero_optimization.zenflow"
        )
    _check_autocast(config)
    check_optimizer_type(setting(config, "optimizer.type"))
    for path in auto_paths(config):
        if path.startswith(_NEED_VALUES) or path == "zero_optimization.stage":
            raise ValueError(
                f'the DeepSpeed config has "auto" for {path}, which only `tp-attention train` and '
                "transformers' Trainer fill in; give it a value"
            )


def _check_autocast(config: Config) -> None:
    is_enabled = setting(config, "torch_autocast.enabled")
    is_float16 = "bf" not in str(setting(config, "torch_autocast.dtype"))
    is_stage_0 = not setting(config, "zero_optimization.stage")
    if is_enabled and is_float16 and is_stage_0:
        raise ValueError(
            "under ZeRO-0, torch_autocast in float16 skips an overflowed step on some ranks only; "
            "set torch_autocast.dtype to bfloat16, or use fp16.enabled"
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} stands twice")
    return dict(pairs)
