"""Data parallelism over a sharded model."""

from collections import Counter
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ..communication.mesh import Mesh
from ..sharding.model_state import state_of
from ..sharding.shards import Sharded
from .guards.weights import check_weights


def data_parallel(model: nn.Module, mesh: Mesh, shard: bool = False) -> nn.Module:
    """Average the model's gradients over the DP and CP ranks. Every rank must call it.

    All replicas start from the first one's weights. Build the optimizer afterwards.

    Args:
        model: The model, after `parallelize`.
        mesh: The mesh that it is sharded over.
        shard: Whether to use FSDP2 in place of DDP. FSDP2 also partitions the weights, the
            gradients and the optimizer's state over those ranks.

    Returns:
        The model inside `DistributedDataParallel`. With `shard` it is the model itself, changed in
        place. In a program that was started without a launcher, it is the model unchanged.
    """
    state_of(model).mesh = mesh
    if mesh.store is None:
        return model
    if shard:
        _apply_fsdp(model, mesh)
        return model
    return with_ddp(model, mesh, gradient_as_bucket_view=True)


def with_ddp(model: nn.Module, mesh: Mesh, **options: Any) -> DistributedDataParallel:
    """Put DDP, with these options of its own, over the ranks that hold the same shards."""
    if state_of(model).text_model is not None:  # a batch without images leaves the towers out
        options["find_unused_parameters"] = True
    replicas = mesh.dp_cp.process_group(next(model.parameters()).device)
    return DistributedDataParallel(model, process_group=replicas, **options)


def _apply_fsdp(model: nn.Module, mesh: Mesh) -> None:
    check_weights(model.modules())  # Now, while each rank still has the start of its shards.
    for parameter in model.parameters():
        mesh.dp_cp.broadcast(parameter.detach())

    replicas = mesh.dp_cp.process_group(mesh.device)
    assert replicas is not None
    device_mesh = DeviceMesh.from_group(replicas, mesh.device.type)
    for layer in _fsdp_units(model):
        fully_shard(layer, mesh=device_mesh)
    fully_shard(model, mesh=device_mesh)
    state_of(model).is_fully_sharded = True


def _fsdp_units(model: nn.Module) -> list[nn.Module]:
    """Return the repeated layers, innermost first. One with a tied weight is left to the root."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    units = []
    for container in reversed(list(model.modules())):
        if not isinstance(container, nn.ModuleList | nn.Sequential):
            continue
        for layer in container:
            has_forward = type(layer).forward is not nn.Module.forward
            has_shards = any(isinstance(module, Sharded) for module in layer.modules())
            has_tie = any(uses[id(parameter)] != 1 for parameter in layer.parameters())
            if has_forward and has_shards and not has_tie:
                units.append(layer)
    return units
