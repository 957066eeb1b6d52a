"""Data parallelism over a sharded model, and its gradient norm."""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .block import Block
from .inventory import entries, local_part
from .mesh import Mesh
from .model_state import Access, access_to, mesh_of, state_of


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


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip gradients by the unsharded model's 2-norm, and return that norm. Every rank must call it."""
    if type(access_to(model)) is not Access:
        raise ValueError("DeepSpeed clips by itself: set gradient_clipping, and read engine.get_global_grad_norm()")
    mesh = mesh_of(model)
    found = entries(model, buffers=False, ties=False)
    like = local_part(found[0].tensor)
    cut_again = any(isinstance(entry.tensor, DTensor) for entry in found)
    gradients, counted = [], [like.new_zeros(())]
    for entry in found:
        if (gradient := entry.tensor.grad) is not None:
            gradients.append(local_part(gradient))
            if entry.is_owned(mesh) and (isinstance(gradient, DTensor) or not cut_again or mesh.dp_cp.rank == 0):
                counted.append(gradients[-1])
    norms = torch._foreach_norm(counted, 2, torch.promote_types(like.dtype, torch.float32))
    square = mesh.tp.all_reduce(torch.stack(list(norms)).square().sum())
    norm = (mesh.dp_cp.all_reduce(square) if cut_again else square).sqrt()
    if gradients:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm
