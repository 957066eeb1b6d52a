"""The norm of a sharded model's gradients, and clipping by it."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..communication.group import Group
from ..communication.transports.process_group import ProcessGroupTransport
from ..sharding.inventory import Place, entries, local_part, locate, mesh_among
from ..sharding.model_state import Access, access_to

_DEEPSPEED_CLIPS = (
    "DeepSpeed clips by itself: set gradient_clipping, and read engine.get_global_grad_norm()"
)


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip gradients by the norm that they have in the unsharded model. Every rank must call it.

    Args:
        parameters: A model, or any of its parameters. The other arguments are those of torch's function, but `foreach`
            changes nothing.

    Returns:
        The norm before clipping, in at least float32.
    """
    if isinstance(parameters, nn.Module):
        if type(access_to(parameters)) is not Access:
            raise ValueError(_DEEPSPEED_CLIPS)
        parameters = [entry.tensor for entry in entries(parameters, buffers=False, ties=False)]
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    places = locate(parameters)
    if any(place.layer.is_under_deepspeed for place in places if place):
        raise ValueError(_DEEPSPEED_CLIPS)

    gradients = [each.grad for each in parameters if each.grad is not None]
    places = [
        place for each, place in zip(parameters, places, strict=True) if each.grad is not None
    ]
    norm = whole_norm(gradients, places, norm_type, error_if_nonfinite)
    if gradients:
        torch._foreach_mul_(
            list(map(local_part, gradients)), (max_norm / (norm + 1e-6)).clamp(max=1.0)
        )
    return norm


def whole_norm(
    tensors: Sequence[Tensor],
    places: Sequence[Place | None],
    norm_type: float,
    error_if_nonfinite: bool,
) -> Tensor:
    """One norm over `tensors`, in which every element of the unsharded model counts once. Every rank must call it."""
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"norm_type must be above 0, got {norm_type}")
    if not tensors:
        return torch.tensor(0.0)
    tp, replicas = mesh_among(places).tp, _fsdp_group(tensors)
    widest = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    counted = [
        torch.zeros(1, dtype=widest, device=tensors[0].device)
    ]  # a rank may have nothing else to count
    for tensor, place in zip(tensors, places, strict=True):
        is_owned = place.shard.is_owner if place else tp.rank == 0
        if is_owned and (isinstance(tensor, DTensor) or replicas.rank == 0):
            counted.append(local_part(tensor))

    norm = torch.linalg.vector_norm(
        norms_of([x for x in counted if x.numel()], norm_type), norm_type
    )
    for group in (tp, replicas):
        if not group.is_local:
            norm = torch.linalg.vector_norm(group.all_gather(norm), norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of order {norm_type} of the gradients is non-finite, so it cannot clip"
        )
    return norm


def norms_of(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """The norm of each, in at least float32, on the device of the first."""
    values = [x.coalesce().values() if x.is_sparse else x for x in tensors]
    dtype = reduce(torch.promote_types, {x.dtype for x in values}, torch.float32)
    return torch.stack(
        [norm.to(values[0].device) for norm in torch._foreach_norm(values, norm_type, dtype)]
    )


def _fsdp_group(tensors: Sequence[Tensor]) -> Group:
    """The ranks over which FSDP2 has cut these again, if it has."""
    cut = next((x for x in tensors if isinstance(x, DTensor)), None)
    if cut is None:
        return Group()
    group = cut.device_mesh.get_group(-1)
    transport = ProcessGroupTransport(group)
    return Group(
        tuple(dist.get_process_group_ranks(group)), group.rank(), host=transport, device=transport
    )
