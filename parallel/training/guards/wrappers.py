"""Refuse a wrapper that takes the ranks of a TP group for replicas, before it overwrites shards."""

import sys

import torch.distributed as dist
from torch import nn

from ...communication.mesh import Mesh

ADVICE = (
    "In place of DDP or FSDP use tpa.data_parallel; of Accelerator, tpa.Accelerator; "
    "of deepspeed.initialize, tpa.initialize_deepspeed; and of transformers' Trainer, tpa.Trainer"
)
_TORCH_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel"}


def check_replicas(wrapper: str, replicas: dist.ProcessGroup | None, mesh: Mesh) -> None:
    """Raise a ValueError unless the wrapper has the right ranks for its replicas.

    Args:
        wrapper: The wrapper's name, for the error message.
        replicas: The ranks that it takes to hold the same weights. None stands for all ranks.
        mesh: The model's mesh.
    """
    if mesh.cp_tp.is_local:
        return
    ranks = set(dist.get_process_group_ranks(replicas or dist.group.WORLD))
    if not ranks.issuperset(mesh.cp.ranks):
        raise ValueError(
            f"{wrapper} would not average gradients over the CP ranks {list(mesh.cp.ranks)}. "
            f"{ADVICE}"
        )
    if len(ranks.intersection(mesh.tp.ranks)) > 1:
        raise ValueError(
            f"{wrapper} would mix up the shards of ranks {list(mesh.tp.ranks)}, which differ. "
            f"{ADVICE}"
        )


def check_deepspeed(mesh: Mesh) -> None:
    """Check the replicas of a DeepSpeed engine that is being built.

    It is here and not in our adapter, because it is for the user who has not called that adapter.
    """
    mpu = sys.modules["deepspeed.utils.groups"].mpu
    replicas = None if mpu is None else mpu.get_data_parallel_group()
    check_replicas("deepspeed.initialize without our mpu", replicas, mesh)


def check_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Run as a hook whenever any module gets a child.

    torch's wrappers make a model their child before they broadcast it, and show in no other way.
    """
    is_wrapper = any(cls.__name__ in _TORCH_WRAPPERS for cls in type(parent).__mro__)
    if not is_wrapper or child is None:
        return
    for module in child.modules():
        mesh = vars(module).get("mesh")
        if isinstance(mesh, Mesh):
            check_replicas(type(parent).__name__, vars(parent).get("process_group"), mesh)
