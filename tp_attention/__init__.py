"""Tensor-parallel attention for any head count on any number of ranks."""

from importlib import import_module
from pathlib import Path
from typing import Any

_root = Path(__file__).parent.parent
if (_root / "parallel" / "mesh.py").exists() and not Path(__file__).with_name("parallel").exists():
    __path__.append(str(_root))  # a checkout keeps parallel/, launch/ and configs/ at its top level

# Imported on first use: the command starts at once, and DeepSpeed, PEFT and Trainer stay optional.
_HOMES = {
    "parallel.mesh": ["Mesh", "init"],
    "parallel.heads": ["plan_heads"],
    "parallel.state": ["full_gradients", "full_state_dict", "load_full_state_dict"],
    "parallel.training": ["clip_grad_norm_", "data_parallel"],
    "parallel.checkpoint": ["load_checkpoint", "save_checkpoint"],
    "grouped_query": ["GroupedQueryAttention"],
    "multi_head": ["MultiHeadAttention"],
    "rope": ["RotaryEmbedding"],
    "encodings": [
        "ALiBiPE",
        "LearnedPE",
        "PositionalEncoding",
        "RelativePE",
        "RotaryPE",
        "SinusoidalPE",
        "T5RelativeBias",
        "on_local_heads",
    ],
    "cache": ["ShardedCache"],
    "sharding": ["parallelize"],
    "hf.families": ["Family", "register_family"],
    "hf.loading": ["from_pretrained"],
    "hf.lora": ["get_peft_model", "load_adapter"],
    "hf.trainer": ["Trainer"],
    "zero.engine": ["initialize_deepspeed"],
    "zero.marks": ["DeepSpeedMPU", "mark_for_deepspeed"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = ["parallel", *(name for name, home in _HOME_OF.items() if home not in ("hf.lora", "hf.trainer"))]


def __getattr__(name: str) -> Any:
    if name == "parallel":
        return import_module(".parallel", __name__)
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOME_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return ["parallel", *_HOME_OF]
