"""Data parallelism over a sharded model."""

from collections import Counter

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ..communication.mesh import Mesh
from ..layers.block import Block
from ..sharding.model_state import state_of
from .guards.weights import check_weights


def data_parallel(model: nn.Module, mesh: Mesh, shard: bool = False) -> nn.Module:
    """Average gradients over the DP and CP ranks with DDP, or with FSDP2 (in place) if `shard`.

    Every rank must call it. All replicas start from the first one's weights. Build the optimizer afterwards.
    """
    state_of(model).mesh = mesh
    if mesh.store is None:
        return model
    if not shard:
        replicas = mesh.dp_cp.process_group(next(model.parameters()).device)
        return DistributedDataParallel(model, process_group=replicas, gradient_as_bucket_view=True)
    check_weights(model.modules())  # while each rank still has the start of its shards
    for parameter in model.parameters():
        mesh.dp_cp.broadcast(parameter.detach())
    replicas = mesh.dp_cp.process_group(mesh.device)
    assert replicas is not None
    devices = DeviceMesh.from_group(replicas, mesh.device.type)
    for layer in _layers(model):
        fully_shard(layer, mesh=devices)
    fully_shard(model, mesh=devices)
    state_of(model).is_fully_sharded = True
    return model


def _layers(model: nn.Module) -> list[nn.Module]:
    """The repeated layers, innermost first: FSDP2's units. One that shares a parameter is left to the root."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [
        layer
        for stack in reversed(list(model.modules()))
        if isinstance(stack, nn.ModuleList | nn.Sequential)
        for layer in stack
        if type(layer).forward is not nn.Module.forward
        and any(isinstance(module, Block) for module in layer.modules())
        and all(uses[id(parameter)] == 1 for parameter in layer.parameters())
    ]
