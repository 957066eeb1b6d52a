"""Refuse wrappers and optimizers that would take one rank's shards for a whole model, before they do harm."""

import sys
from functools import cache

import torch.distributed as dist
from torch import nn

from .mesh import Mesh

ADVICE = (
    "In place of DDP, FSDP or accelerator.prepare use tpa.data_parallel; of deepspeed.initialize, "
    "tpa.initialize_deepspeed; and of transformers' Trainer, tpa.Trainer"
)
_NOT_ELEMENTWISE = "lamb lars muon onebit zeroone adafactor muadam musgd shampoo soap galore apollo novograd lbfgs"


def check_replicas(wrapper: str, replicas: dist.ProcessGroup | None, mesh: Mesh) -> None:
    """`wrapper` takes the ranks of `replicas`, or else all ranks, to hold the same weights."""
    if mesh.cp_tp.is_silent:
        return
    ranks = set(dist.get_process_group_ranks(replicas or dist.group.WORLD))
    if not ranks >= set(mesh.cp.ranks):
        raise ValueError(f"{wrapper} would not average gradients over the CP ranks {list(mesh.cp.ranks)}. {ADVICE}")
    if len(ranks & set(mesh.tp.ranks)) > 1:
        raise ValueError(f"{wrapper} would mix up the shards of ranks {list(mesh.tp.ranks)}, which differ. {ADVICE}")


def check_deepspeed(mesh: Mesh) -> None:
    """For an engine that is being built. It is here because this user has not called our adapter."""
    mpu = sys.modules["deepspeed.utils.groups"].mpu
    check_replicas("deepspeed.initialize without our mpu", mpu and mpu.get_data_parallel_group(), mesh)


@cache
def watch_for_wrappers() -> None:
    """torch's wrappers adopt a model before they broadcast it, and a hook for all modules is the only way to see it."""
    nn.modules.module.register_module_module_registration_hook(_on_adoption)


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    kinds = {cls.__name__ for cls in type(parent).__mro__} & {"DistributedDataParallel", "FullyShardedDataParallel"}
    for module in child.modules() if kinds and child is not None else ():
        if isinstance(mesh := vars(module).get("mesh"), Mesh):
            check_replicas(type(parent).__name__, vars(parent).get("process_group"), mesh)


def check_elementwise(optimizer: object) -> None:
    """Takes an optimizer, its class or its name."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    for name in [optimizer] if isinstance(optimizer, str) else [cls.__name__ for cls in kind.__mro__]:
        if any(word in name.lower() for word in _NOT_ELEMENTWISE.split()):
            raise ValueError(
                f"{name} works on whole tensors and would see only shards; use an element-wise optimizer, such as "
                "AdamW or Lion"
            )
