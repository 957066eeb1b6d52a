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
from ..torch_private import foreach_norm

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
        parameters: A model, or any of its parameters.
        max_norm: The largest norm that the gradients may have together.
        norm_type: The order of the norm, which must be above 0. It may be `inf`.
        error_if_nonfinite: Whether to raise if the norm is infinite or NaN.
        foreach: It is accepted because torch's function takes it, and changes nothing.

    Returns:
        The norm before clipping, as a scalar in at least float32. It is the same on all ranks.

    Raises:
        ValueError: If DeepSpeed holds the model, since that clips by itself.
        RuntimeError: With `error_if_nonfinite`, if the norm is not finite.
    """
    if isinstance(parameters, nn.Module):
        if type(access_to(parameters)) is not Access:
            raise ValueError(_DEEPSPEED_CLIPS)
        parameters = [entry.tensor for entry in entries(parameters, buffers=False, ties=False)]
    elif isinstance(parameters, Tensor):
        parameters = [parameters]
    else:
        parameters = list(parameters)

    gradients = []
    places = []
    for parameter, place in zip(parameters, locate(parameters), strict=True):
        if place is not None and place.layer.is_under_deepspeed:
            raise ValueError(_DEEPSPEED_CLIPS)
        if parameter.grad is not None:
            gradients.append(parameter.grad)
            places.append(place)
    norm = whole_norm(gradients, places, norm_type, error_if_nonfinite)

    # torch scales all gradients in one operation, which cannot mix DTensors with plain tensors.
    partitioned = [parameter for parameter in parameters if isinstance(parameter, DTensor)]
    plain = [parameter for parameter in parameters if not isinstance(parameter, DTensor)]
    nn.utils.clip_grads_with_norm_(partitioned, max_norm, norm)
    nn.utils.clip_grads_with_norm_(plain, max_norm, norm)
    return norm


def whole_norm(
    tensors: Sequence[Tensor],
    places: Sequence[Place | None],
    norm_type: float,
    error_if_nonfinite: bool,
) -> Tensor:
    """Return one norm over `tensors`, in which each element of the unsharded model counts once.

    `places` is what `locate` finds for the tensors. Every rank must call it.
    """
    norm_type = float(norm_type)
    if not norm_type > 0:  # This also refuses NaN.
        raise ValueError(f"norm_type must be above 0, got {norm_type}")
    if not tensors:
        return torch.tensor(0.0)
    tp = mesh_among(places).tp
    replicas = _fsdp_group(tensors)

    # A rank may have nothing else to count, and its norm must still have the others' dtype.
    widest = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    counted = [torch.zeros(1, dtype=widest, device=tensors[0].device)]
    for tensor, place in zip(tensors, places, strict=True):
        counts_among_tp = tp.rank == 0 if place is None else place.shard.is_owner
        counts_among_replicas = isinstance(tensor, DTensor) or replicas.rank == 0
        if counts_among_tp and counts_among_replicas:
            counted.append(local_part(tensor))

    own_norms = norms_of([tensor for tensor in counted if tensor.numel()], norm_type)
    norm = torch.linalg.vector_norm(own_norms, norm_type)
    for group in (tp, replicas):
        if not group.is_local:
            norm = torch.linalg.vector_norm(group.all_gather(norm), norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of order {norm_type} of the gradients is non-finite, so it cannot clip"
        )
    return norm


def norms_of(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """Return each tensor's norm, in at least float32 and on the device of the first."""
    # `torch.nn.utils.get_total_norm` cannot serve here. It rounds each norm to its tensor's dtype,
    # so bfloat16 would clip differently at each TP size, and float16 could overflow. It also takes
    # no sparse tensors, and gives only the total, where the check before a step needs each norm.
    values = [x.coalesce().values() if x.is_sparse else x for x in tensors]
    dtype = reduce(torch.promote_types, {x.dtype for x in values}, torch.float32)
    device = values[0].device
    return torch.stack([norm.to(device) for norm in foreach_norm(values, norm_type, dtype)])


def _fsdp_group(tensors: Sequence[Tensor]) -> Group:
    """Return the ranks over which FSDP2 has partitioned `tensors`, or else just this rank."""
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            process_group = tensor.device_mesh.get_group(-1)
            ranks = tuple(dist.get_process_group_ranks(process_group))
            transport = ProcessGroupTransport(process_group)
            return Group(ranks, process_group.rank(), host=transport, device=transport)
    return Group()
