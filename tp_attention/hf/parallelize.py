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
from .architectures.checks import checked_plan
from .architectures.edits import check_edits
from .architectures.multimodal import WRAPPERS, keep_text_model
from .architectures.probe import prove_architecture
from .sharding import is_sharded, refuse_sharded, shard_model

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, mesh: Mesh, sequence_parallel: bool = False) -> Model:
    """Shard a whole model in place. Every rank must call it, with the same weights.

    Args:
        model: A transformers model, or any module that holds our attention modules or the layers
            from `tpa.parallel`.
        mesh: The mesh from `tpa.init`.
        sequence_parallel: Whether each rank keeps only a part of the tokens between the blocks. A
            model of your own must then pass its layers what `tpa.parallel.split_sequence` makes.

    Returns:
        The same `model`.

    Raises:
        ValueError: If the ranks' weights differ, or if the model cannot be sharded exactly.
    """
    name = type(model).__name__
    if mesh_of(model).tp_size > 1:
        raise ValueError(f"this {name} is sharded already")
    must_be_equal: dict[str, object] = {"the model": name, "sequence_parallel": sequence_parallel}
    for entry in entries(model, ties=False):
        must_be_equal[entry.name] = entry.tensor
    agree(mesh.cp_tp, "parallelize (seed all ranks alike, or load the same file)", must_be_equal)

    if _shard_parts(model, mesh, sequence_parallel) == 0:
        raise ValueError(
            f"{name} has nothing to shard: it is no transformers model, and holds no "
            "GroupedQueryAttention, MultiHeadAttention or layer from tpa.parallel"
        )
    entries(model)  # refuses a tie between a sharded and a replicated weight
    return model


def _shard_parts(module: nn.Module, mesh: Mesh, sequence_parallel: bool) -> int:
    """Shard the outermost parts of `module` that we know how to, and return their number."""
    if isinstance(module, PreTrainedModel) and not _is_built_from_our_modules(module):
        _shard_transformers_model(module, mesh, sequence_parallel)
        return 1
    if isinstance(module, Sharded):
        module.sequence_parallel |= sequence_parallel
        module.shard(mesh)
        if isinstance(module, ParallelLinear):
            module.matmul = linear
        return 1
    return sum(_shard_parts(child, mesh, sequence_parallel) for child in module.children())


def _shard_transformers_model(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    if model.config.model_type in WRAPPERS:
        keep_text_model(model)
    with raise_on_all_ranks(mesh.cp_tp):
        refuse_sharded(model)
        check_edits(model, checked_plan(model))
    prove_architecture(model, mesh, sequence_parallel)
    shard_model(model, mesh, sequence_parallel)


def _is_built_from_our_modules(model: nn.Module) -> bool:
    """Whether this is a user's own architecture, which merely inherits from `PreTrainedModel`."""
    has_our_attention = any(isinstance(module, Block) for module in model.modules())
    return has_our_attention and not is_sharded(model)
