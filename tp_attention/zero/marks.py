"""Tell DeepSpeed how a model is sharded: its groups of ranks, and marks on its parameters."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import nn

from ..attention.multi_head import MultiHeadAttention
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.block import Block
from ..parallel.layers.replicas import sums_gradients
from ..parallel.sharding.inventory import entries
from ..parallel.sharding.model_state import state_of
from .access import ZeroAccess
from .adoption import adopt_engines
from .compat import import_deepspeed


@dataclass
class DeepSpeedMPU:
    """The `mpu` argument of `deepspeed.initialize`, which gives DeepSpeed the groups of a mesh.

    To DeepSpeed, the CP ranks are further replicas, so count them in `train_batch_size`. Call
    `mark_for_deepspeed` on the model too. `initialize_deepspeed` does all of this for you.

    Args:
        mesh: The mesh that the model is sharded over.
    """

    # DeepSpeed probes for other methods and acts on those that it finds, so add none.

    mesh: Mesh

    def get_model_parallel_rank(self) -> int:
        """Return this rank's index in its TP group."""
        return self.mesh.tp_rank

    def get_model_parallel_world_size(self) -> int:
        """Return the number of ranks in a TP group."""
        return self.mesh.tp_size

    def get_model_parallel_group(self) -> dist.ProcessGroup | None:
        """Return the process group of this rank's TP group."""
        return self.mesh.tp.process_group(self.mesh.device) or dist.group.WORLD

    def get_data_parallel_rank(self) -> int:
        """Return this rank's index among the DP × CP ranks, which hold the same shards."""
        return self.mesh.dp_cp.rank

    def get_data_parallel_world_size(self) -> int:
        """Return the number of ranks that hold the same shards, which is DP × CP."""
        return self.mesh.dp_cp.size

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        """Return the process group of the ranks that hold the same shards as this one."""
        return self.mesh.dp_cp.process_group(self.mesh.device) or dist.group.WORLD


def mark_for_deepspeed(model: nn.Module) -> None:
    """Prepare a sharded model for your own call of `deepspeed.initialize`.

    The engine's gradient norm then counts every element once, and the engine gets the same
    corrections, refusals and checkpoints as one from `initialize_deepspeed`. Pass it
    `mpu=DeepSpeedMPU(mesh)`. Every rank must call this.

    Args:
        model: A sharded model, which is changed in place.

    Raises:
        ImportError: If DeepSpeed is missing or too old.
    """
    deepspeed = import_deepspeed()
    for entry in entries(model, buffers=False, ties=False):
        # DeepSpeed counts all of TP rank 0's parameters, and the marked ones of the other ranks.
        parameter: Any = entry.tensor
        parameter.tensor_model_parallel = entry.shard is not None and entry.shard.is_owner
    _mark_for_stage_3(model, deepspeed)
    state_of(model).engine_access = ZeroAccess()
    adopt_engines(deepspeed.DeepSpeedEngine)


def _mark_for_stage_3(model: nn.Module, deepspeed: ModuleType) -> None:
    """Tell ZeRO-3 where gathering a module's own parameters around its call is not enough."""
    encodings = [module.pe for module in model.modules() if isinstance(module, MultiHeadAttention)]
    for module in model.modules():
        # These may read their children's parameters before they call them, or without calling them.
        is_adapted_multihead = isinstance(
            getattr(module, "base_layer", None), nn.MultiheadAttention
        )
        if sums_gradients(module) or module in encodings or is_adapted_multihead:
            for child in module.children():
                for parameter in child.parameters():
                    deepspeed.zero.register_external_parameter(module, parameter)
        # Gather it once, since replicas with rows of other lengths run other numbers of pieces.
        if isinstance(module, Block) and module.runs_in_pieces:
            deepspeed.utils.set_z3_leaf_module(module, True)
