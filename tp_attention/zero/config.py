"""Read a DeepSpeed configuration, and refuse the settings that would compute something wrong on shards."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from ..optional import require
from .optimizers import check_optimizer_type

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

# For ZeRO's sizes, DeepSpeed reads "auto" as its default. For these it crashes, or trains otherwise than was meant.
SCHEDULES = {
    "WarmupLR": "constant",
    "WarmupDecayLR": "linear",
    "WarmupCosineLR": "cosine",
}  # after the warm-up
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


def read_config(config: dict[str, Any] | str | os.PathLike | None) -> dict[str, Any]:
    """A DeepSpeed configuration from a dict or a file."""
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


def setting(settings: dict[str, Any], path: str) -> Any:
    """The value at a dotted `path`, or None."""
    return reduce(
        lambda node, key: node.get(key) if isinstance(node, dict) else None,
        path.split("."),
        settings,
    )  # type: ignore[arg-type,return-value]


def check_config(settings: dict[str, Any]) -> None:
    """Refuse what DeepSpeed would compute wrongly on shards."""
    for path, most in _CONFLICTS.items():
        value = setting(settings, path)
        if (isinstance(value, int) or str(value).isdigit()) and int(
            value
        ) > most:  # DeepSpeed takes "2" for 2
            raise ValueError(
                f"DeepSpeed's {path}={value} does not work on a sharded model; remove that setting"
            )
    if setting(settings, "zero_optimization.zenflow") is not None:
        raise ValueError(
            "ZenFlow picks columns within each shard; remove zero_optimization.zenflow"
        )
    half = "bf" not in str(setting(settings, "torch_autocast.dtype"))
    if (
        setting(settings, "torch_autocast.enabled")
        and half
        and not setting(settings, "zero_optimization.stage")
    ):
        raise ValueError(
            "under ZeRO-0, torch_autocast in float16 skips an overflowed step on some ranks only; "
            "set torch_autocast.dtype to bfloat16, or use fp16.enabled"
        )
    check_optimizer_type(setting(settings, "optimizer.type"))
    for path in automatic(settings):
        if path.startswith(_NEED_VALUES) or path == "zero_optimization.stage":
            raise ValueError(
                f'the DeepSpeed config has "auto" for {path}, which only `tp-attention train` and transformers\' '
                "Trainer fill in; give it a value"
            )


def automatic(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The dotted path of each "auto"."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from automatic(value, f"{prefix}{key}.")
        elif isinstance(value, str) and value == "auto":
            yield f"{prefix}{key}"


def put(settings: dict[str, Any], path: str, value: object) -> None:
    *sections, key = path.split(".")
    for section in sections:
        if not isinstance(settings := settings.setdefault(section, {}), dict):
            raise ValueError(
                f"{section} in the DeepSpeed config must be a section, got {settings!r}"
            )
    settings[key] = value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} stands twice")
    return dict(pairs)
