"""`parallelize`: shard a model that was built whole."""

from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from ..kernels.cpu import linear
from ..parallel.communication.agreement import agree, raise_on_all_ranks
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.block import Block
from ..parallel.layers.linear import ParallelLinear
from ..parallel.sharding.inventory import entries
from ..parallel.sharding.model_state import mesh_of
from ..parallel.sharding.shards import Sharded
from .architectures.edits import check_edits
from .architectures.multimodal import WRAPPERS, keep_text_model
from .architectures.probe import prove_architecture
from .model import check_model, is_sharded, shard_model

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, mesh: Mesh, sequence_parallel: bool = False) -> Model:
    """Shard, in place, a transformers model or any module that holds our attention modules and parallel layers.

    Every rank must call it, with the same weights. With `sequence_parallel`, a model of your own must pass its
    layers the parts that `tpa.parallel.split_sequence` makes.
    """
    if mesh_of(model).tp_size > 1:
        raise ValueError(f"this {type(model).__name__} is sharded already")
    weights = {entry.name: entry.tensor for entry in entries(model, ties=False)}
    facts = {"the model": type(model).__name__, "sequence_parallel": sequence_parallel}
    agree(mesh.cp_tp, "parallelize (seed all ranks alike, or load the same file)", facts | weights)
    if not _shard(model, mesh, sequence_parallel):
        raise ValueError(
            f"{type(model).__name__} has nothing to shard: it is no transformers model, and holds no "
            "GroupedQueryAttention, MultiHeadAttention or layer from tpa.parallel"
        )
    entries(model)  # refuses a tie between a sharded and a replicated weight
    return model


def _shard(module: nn.Module, mesh: Mesh, sequence_parallel: bool) -> int:
    """Returns how many parts were sharded."""
    if isinstance(module, PreTrainedModel) and not _holds_only_our_attention(module):
        if module.config.model_type in WRAPPERS:
            keep_text_model(module)
        with raise_on_all_ranks(mesh.cp_tp):
            check_model(module)
            check_edits(module)
        prove_architecture(module, mesh, sequence_parallel)
        shard_model(module, mesh, sequence_parallel)
    elif isinstance(module, Sharded):
        module.sequence_parallel |= sequence_parallel
        module.shard(mesh)
        if isinstance(module, ParallelLinear):
            module.matmul = linear
    else:
        return sum(_shard(child, mesh, sequence_parallel) for child in module.children())
    return 1


def _holds_only_our_attention(model: nn.Module) -> bool:
    """Whether this is a user's own architecture, which merely inherits from `PreTrainedModel`."""
    return not is_sharded(model) and any(isinstance(module, Block) for module in model.modules())
