"""Refuse wrappers that would take the ranks of a TP group for replicas, before they overwrite a shard."""

import sys

import torch.distributed as dist
from torch import nn

from ...communication.mesh import Mesh

ADVICE = (
    "In place of DDP or FSDP use tpa.data_parallel; of Accelerator, tpa.Accelerator; of deepspeed.initialize, "
    "tpa.initialize_deepspeed; and of transformers' Trainer, tpa.Trainer"
)


def check_replicas(wrapper: str, replicas: dist.ProcessGroup | None, mesh: Mesh) -> None:
    """`wrapper` takes the ranks of `replicas`, or else all ranks, to hold the same weights."""
    if mesh.cp_tp.is_local:
        return
    ranks = set(dist.get_process_group_ranks(replicas or dist.group.WORLD))
    if not ranks >= set(mesh.cp.ranks):
        raise ValueError(
            f"{wrapper} would not average gradients over the CP ranks {list(mesh.cp.ranks)}. {ADVICE}"
        )
    if len(ranks & set(mesh.tp.ranks)) > 1:
        raise ValueError(
            f"{wrapper} would mix up the shards of ranks {list(mesh.tp.ranks)}, which differ. {ADVICE}"
        )


def check_deepspeed(mesh: Mesh) -> None:
    """For an engine that is being built. It is here because this user has not called our adapter."""
    mpu = sys.modules["deepspeed.utils.groups"].mpu
    check_replicas(
        "deepspeed.initialize without our mpu", mpu and mpu.get_data_parallel_group(), mesh
    )


def check_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A hook for all modules. torch's wrappers adopt a model before they broadcast it, and show in no other way."""
    kinds = {cls.__name__ for cls in type(parent).__mro__} & {
        "DistributedDataParallel",
        "FullyShardedDataParallel",
    }
    for module in child.modules() if kinds and child is not None else ():
        if isinstance(mesh := vars(module).get("mesh"), Mesh):
            check_replicas(type(parent).__name__, vars(parent).get("process_group"), mesh)
