"""Tensor-parallel attention for any head count on any number of ranks."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# A checkout keeps parallel/, launch/ and configs/ at its top level, and a wheel keeps them here.
_package = Path(__file__).parent
if not (_package / "parallel").exists() and (_package.parent / "parallel" / "startup.py").exists():
    __path__.append(str(_package.parent))

# A type checker sees these imports and no `__getattr__`, so it knows each name and catches a typo.
if TYPE_CHECKING:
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
    from .plans.describe import describe as describe
    from .plans.roles import AttentionParallel as AttentionParallel
    from .plans.roles import MLPParallel as MLPParallel
    from .plans.roles import Replicated as Replicated
    from .plans.roles import VocabParallel as VocabParallel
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
else:
    # A program imports each name at its first use. So the command starts at once, and DeepSpeed,
    # PEFT and Accelerate stay optional.
    _HOME_OF = {
        "GroupedQueryAttention": "attention.grouped_query",
        "MultiHeadAttention": "attention.multi_head",
        "Family": "hf.architectures.families",
        "register_family": "hf.architectures.families",
        "parallelize": "hf.parallelize",
        "token_logprobs": "hf.running.logprobs",
        "Accelerator": "hf.training.accelerator",
        "get_peft_model": "hf.training.lora",
        "load_adapter": "hf.training.lora",
        "Trainer": "hf.training.trainer",
        "from_pretrained": "hf.weights.loading",
        "Engine": "inference.engine",
        "ShardedCache": "inference.sharded_cache",
        "LLM": "launch.offline.llm",
        "Mesh": "parallel.communication.mesh",
        "load_checkpoint": "parallel.saving.checkpoint",
        "save_checkpoint": "parallel.saving.checkpoint",
        "full_gradients": "parallel.saving.whole",
        "full_state_dict": "parallel.saving.whole",
        "load_full_state_dict": "parallel.saving.whole",
        "plan_heads": "parallel.sharding.heads",
        "init": "parallel.startup",
        "clip_grad_norm_": "parallel.training.clipping",
        "data_parallel": "parallel.training.data_parallel",
        "whole_tensor_optimizer": "parallel.training.optimizers.whole",
        "describe": "plans.describe",
        "AttentionParallel": "plans.roles",
        "MLPParallel": "plans.roles",
        "Replicated": "plans.roles",
        "VocabParallel": "plans.roles",
        "ALiBiPE": "positions.encodings",
        "LearnedPE": "positions.encodings",
        "PositionalEncoding": "positions.encodings",
        "RelativePE": "positions.encodings",
        "RotaryPE": "positions.encodings",
        "SinusoidalPE": "positions.encodings",
        "T5RelativeBias": "positions.encodings",
        "on_local_heads": "positions.encodings",
        "RotaryEmbedding": "positions.rope",
        "initialize_deepspeed": "zero.engine",
        "DeepSpeedMPU": "zero.marks",
        "mark_for_deepspeed": "zero.marks",
    }
    _NEED_EXTRAS = ("Accelerator", "Trainer", "get_peft_model", "load_adapter")
    __all__ = ["parallel", *(name for name in _HOME_OF if name not in _NEED_EXTRAS)]

    def __getattr__(name: str) -> object:
        if name == "parallel":
            return import_module(".parallel", __name__)
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOME_OF[name]}", __name__), name)

    def __dir__() -> list[str]:
        return ["parallel", *_HOME_OF]
