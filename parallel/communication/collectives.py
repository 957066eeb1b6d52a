"""Every differentiable collective, beside its backward."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .group import Group, Pending
from .second_order import is_recording_backward

_AT_ONCE = 1 << 23  # elements


def pad_to(x: Tensor, dim: int, size: int) -> Tensor:
    """Append zeros along `dim`: collectives need equal sizes."""
    missing = size - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (0, missing)) if missing else x


def concatenate(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """Join the ranks' `slices` of `dim`, which may be uneven or repeated. No gradient."""
    parts = group.all_gather(pad_to(x, dim, max([len(part) for part in slices])))
    owners = [
        rank
        for rank in range(group.size)
        if rank == 0 or slices[rank].start != slices[rank - 1].start
    ]
    return torch.cat([parts[rank].narrow(dim, 0, len(slices[rank])) for rank in owners], dim)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        # torch 2.11 compiles a result that aliases the input, or was changed in place, to a gradient of zero.
        return there(x).clone() if torch.compiler.is_compiling() else there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _with_backward(
    x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
) -> Tensor:
    return (
        _Pair.apply(x, forward, backward)
        if x.requires_grad and torch.is_grad_enabled()
        else forward(x)
    )


def paired(
    x: Tensor,
    group: Group,
    forward: Callable[[Tensor], Tensor],
    backward: Callable[[Tensor], Tensor],
) -> Tensor:
    """`forward(x)`, whose gradient goes through `backward`. Both are linear, so each is the other's backward."""
    if group.size == 1:
        return x
    return _with_backward(x, forward, lambda gradient: paired(gradient, group, backward, forward))


def begin_paired(
    x: Tensor,
    group: Group,
    forward: Callable[[Tensor], Pending],
    backward: Callable[[Tensor], Pending],
) -> Pending:
    """`paired` in two halves. What is computed between them overlaps `forward`, and its backward `backward`."""
    arrival = forward(x.detach())
    returning: list[Pending] = []
    begun, shape = _with_backward(x, lambda x: x, lambda _: returning.pop()()), x.shape

    def send_back(gradient: Tensor) -> Tensor:
        if is_recording_backward():
            returning.append(
                partial(paired, gradient, group, lambda x: backward(x)(), lambda x: forward(x)())
            )
        else:
            returning.append(backward(gradient))
        return gradient.new_zeros(()).expand(shape)

    return lambda: _with_backward(begun, lambda _: arrival(), send_back)


def sum_gradient(x: Tensor, group: Group) -> Tensor:
    """`x` is the same on all ranks and each uses it for its own share: identity, and an all-reduce in backward."""
    return paired(x, group, lambda x: x, lambda gradient: group.all_reduce(gradient))


def share_gradient(x: Tensor, group: Group) -> Tensor:
    """Each rank will get the whole gradient of `x`, where a `sum_gradient` before it expects terms: pass on a share."""
    return paired(x, group, lambda x: x, lambda gradient: gradient / group.size)


def sum_partials(x: Tensor, group: Group) -> Tensor:
    """Add up partial results, consuming `x`. All ranks go on alike, so the gradient passes unchanged."""
    in_place = not x.requires_grad
    return paired(x, group, lambda x: group.all_reduce(x, in_place), lambda gradient: gradient)


def sum_statistic(x: Tensor, group: Group) -> Tensor:
    """Add up a statistic that each rank then applies to its own share: an all-reduce both ways."""
    return paired(
        x, group, lambda x: group.all_reduce(x), lambda gradient: group.all_reduce(gradient)
    )


def gather_slices(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """Join the ranks' slices of `dim`. All ranks go on alike, so each keeps its slice of the gradient."""
    own = slices[group.rank]
    return paired(
        x,
        group,
        lambda x: concatenate(x, group, dim, slices),
        lambda g: g.narrow(dim, own.start, len(own)),
    )


def gather_columns(x: Tensor, group: Group, slices: Sequence[range]) -> Tensor:
    """`gather_slices` of the last dimension. A few rows travel at a time, so that no second copy of them all exists."""
    own, size = slices[group.rank], max(1, _AT_ONCE // slices[-1].stop)
    if torch.compiler.is_compiling() or x.numel() <= size * len(own):
        return gather_slices(x, group, -1, slices)

    def gather(x: Tensor) -> Tensor:
        whole = x.new_empty(*x.shape[:-1], slices[-1].stop)
        for target, rows in zip(
            *(each.flatten(0, -2).split(size) for each in (whole, x)), strict=True
        ):
            target.copy_(concatenate(rows, group, 1, slices))
        return whole

    return paired(x, group, gather, lambda gradient: gradient[..., own.start : own.stop])


def keep_slice(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """The inverse of `gather_slices`: keep this rank's slice, and gather the gradient."""
    own = slices[group.rank]
    return paired(
        x,
        group,
        lambda x: x.narrow(dim, own.start, len(own)).clone(),
        lambda g: concatenate(g, group, dim, slices),
    )


# Under sequence parallelism every rank holds ceil(length / ranks) tokens of (B, length, E), zero-padded at the end.
# Equal parts mean that no rank has to ask the others for their lengths.


def sequence_parts(x: Tensor, group: Group) -> Tensor:
    padded = pad_to(x, 1, -(-x.shape[1] // group.size) * group.size)
    return padded.unflatten(1, (group.size, -1)).transpose(0, 1)


def _own_part(x: Tensor, group: Group) -> Tensor:
    return sequence_parts(x, group)[group.rank].clone(memory_format=torch.contiguous_format)


def whole_sequence(part: Tensor, group: Group, length: int) -> Tensor:
    """All parts as one sequence of `length` tokens. No gradient."""
    return _end_to_end(group.all_gather(part), length)


def begin_whole_sequence(part: Tensor, group: Group, length: int) -> Pending:
    """`whole_sequence`, which may be asked for several times."""
    arrivals = [group.begin("all_gather", part)]
    return cache(lambda: _end_to_end(arrivals.pop()(), length))  # lets go of the parts


def _end_to_end(parts: Tensor, length: int) -> Tensor:
    return parts.transpose(0, 1).flatten(1, 2)[:, :length].contiguous()  # of a single row, no copy


def split_tokens(x: Tensor, group: Group) -> Tensor:
    """From replicated to sequence-parallel: keep a part, and gather the gradient."""
    length = x.shape[1]
    return paired(
        x, group, lambda x: _own_part(x, group), lambda g: whole_sequence(g, group, length)
    )


def gather_tokens(part: Tensor, group: Group, length: int) -> Tensor:
    """From sequence-parallel to replicated: gather, and keep a part of the gradient."""
    return paired(
        part, group, lambda x: whole_sequence(x, group, length), lambda g: _own_part(g, group)
    )


def gather_for_shares(part: Tensor, group: Group, length: int) -> Tensor:
    """`sum_gradient` under sequence parallelism: all-gather, and a reduce-scatter in backward."""
    return paired(
        part,
        group,
        lambda x: whole_sequence(x, group, length),
        lambda g: group.reduce_scatter(sequence_parts(g, group)),
    )


def scatter_partials(x: Tensor, group: Group) -> Tensor:
    """`sum_partials` under sequence parallelism: reduce-scatter, and an all-gather in backward."""
    length = x.shape[1]
    return paired(
        x,
        group,
        lambda x: group.reduce_scatter(sequence_parts(x, group)),
        lambda g: whole_sequence(g, group, length),
    )
