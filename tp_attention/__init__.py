"""Tensor-parallel attention for any head count on any number of ranks."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

_root = Path(__file__).parent.parent
if (_root / "parallel" / "startup.py").exists() and not Path(__file__).with_name(
    "parallel"
).exists():
    __path__.append(str(_root))  # a checkout keeps parallel/, launch/ and configs/ at its top level

if (
    TYPE_CHECKING
):  # the same names as below, and no `__getattr__`, so that a checker knows each and catches a typo
    from . import parallel as parallel
    from .attention.grouped_query import GroupedQueryAttention as GroupedQueryAttention
    from .attention.multi_head import MultiHeadAttention as MultiHeadAttention
    from .hf.architectures.families import Family as Family
    from .hf.architectures.families import register_family as register_family
    from .hf.parallelize import parallelize as parallelize
    from .hf.running.logprobs import token_logprobs as token_logprobs
    from .hf.training.accelerator import Accelerator as Accelerator
    from .hf.training.lora import get_peft_model as get_peft_model
    from .hf.training.lora import load_adapter as load_adapter
    from .hf.training.trainer import Trainer as Trainer
    from .hf.weights.loading import from_pretrained as from_pretrained
    from .inference.engine import Engine as Engine
    from .inference.sharded_cache import ShardedCache as ShardedCache
    from .launch.offline.llm import LLM as LLM
    from .parallel.communication.mesh import Mesh as Mesh
    from .parallel.saving.checkpoint import load_checkpoint as load_checkpoint
    from .parallel.saving.checkpoint import save_checkpoint as save_checkpoint
    from .parallel.saving.whole import full_gradients as full_gradients
    from .parallel.saving.whole import full_state_dict as full_state_dict
    from .parallel.saving.whole import load_full_state_dict as load_full_state_dict
    from .parallel.sharding.heads import plan_heads as plan_heads
    from .parallel.startup import init as init
    from .parallel.training.clipping import clip_grad_norm_ as clip_grad_norm_
    from .parallel.training.data_parallel import data_parallel as data_parallel
    from .parallel.training.optimizers.whole import whole_tensor_optimizer as whole_tensor_optimizer
    from .positions.encodings import ALiBiPE as ALiBiPE
    from .positions.encodings import LearnedPE as LearnedPE
    from .positions.encodings import PositionalEncoding as PositionalEncoding
    from .positions.encodings import RelativePE as RelativePE
    from .positions.encodings import RotaryPE as RotaryPE
    from .positions.encodings import SinusoidalPE as SinusoidalPE
    from .positions.encodings import T5RelativeBias as T5RelativeBias
    from .positions.encodings import on_local_heads as on_local_heads
    from .positions.rope import RotaryEmbedding as RotaryEmbedding
    from .zero.engine import initialize_deepspeed as initialize_deepspeed
    from .zero.marks import DeepSpeedMPU as DeepSpeedMPU
    from .zero.marks import mark_for_deepspeed as mark_for_deepspeed
else:  # imported on first use: the command starts at once, and DeepSpeed, PEFT and Trainer stay optional
    _HOMES = {
        "attention.grouped_query": "GroupedQueryAttention",
        "attention.multi_head": "MultiHeadAttention",
        "hf.training.accelerator": "Accelerator",
        "hf.architectures.families": "Family register_family",
        "hf.weights.loading": "from_pretrained",
        "hf.running.logprobs": "token_logprobs",
        "hf.training.lora": "get_peft_model load_adapter",
        "hf.parallelize": "parallelize",
        "hf.training.trainer": "Trainer",
        "inference.engine": "Engine",
        "inference.sharded_cache": "ShardedCache",
        "launch.offline.llm": "LLM",
        "parallel.training.clipping": "clip_grad_norm_",
        "parallel.training.optimizers.whole": "whole_tensor_optimizer",
        "parallel.sharding.heads": "plan_heads",
        "parallel.communication.mesh": "Mesh",
        "parallel.saving.checkpoint": "load_checkpoint save_checkpoint",
        "parallel.saving.whole": "full_gradients full_state_dict load_full_state_dict",
        "parallel.startup": "init",
        "parallel.training.data_parallel": "data_parallel",
        "positions.encodings": (
            "ALiBiPE LearnedPE PositionalEncoding RelativePE RotaryPE SinusoidalPE T5RelativeBias on_local_heads"
        ),
        "positions.rope": "RotaryEmbedding",
        "zero.engine": "initialize_deepspeed",
        "zero.marks": "DeepSpeedMPU mark_for_deepspeed",
    }
    _HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
    _NEED_EXTRAS = ("hf.training.accelerator", "hf.training.lora", "hf.training.trainer")
    __all__ = ["parallel", *(name for name, home in _HOME_OF.items() if home not in _NEED_EXTRAS)]

    def __getattr__(name: str) -> object:
        if name == "parallel":
            return import_module(".parallel", __name__)
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOME_OF[name]}", __name__), name)

    def __dir__() -> list[str]:
        return ["parallel", *_HOME_OF]
