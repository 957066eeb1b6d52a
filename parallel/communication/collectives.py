"""Every differentiable collective, beside its backward.

Every rank of the group must call each of them, and must later run its backward.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .group import Group, Pending
from .second_order import is_recording_backward

LinearMap = Callable[[Tensor], Tensor]

_AT_ONCE = 1 << 23  # The most elements that `gather_columns` gathers in one collective.


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def pad_to(x: Tensor, dim: int, size: int) -> Tensor:
    """Append zeros along `dim` up to `size`, since collectives need equal sizes on all ranks."""
    missing = size - x.shape[dim]
    if not missing:
        return x
    later_dims = x.ndim - 1 - dim % x.ndim  # `F.pad` begins with the last dimension.
    return F.pad(x, (0, 0) * later_dims + (0, missing))


def concatenate(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """Join the ranks' `slices` of `dim`, which may be uneven or repeated. It has no gradient."""
    longest = max([len(part) for part in slices])
    by_rank = group.all_gather(pad_to(x, dim, longest))
    parts = []
    for rank in range(group.size):
        # Ranks with the same slice are adjacent, and the first of them supplies it.
        if rank == 0 or slices[rank].start != slices[rank - 1].start:
            parts.append(by_rank[rank].narrow(dim, 0, len(slices[rank])))
    return torch.cat(parts, dim)


class _CustomBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: LinearMap, backward: LinearMap) -> Tensor:
        ctx.back = backward
        if torch.compiler.is_compiling():
            # torch 2.11 compiles a result that aliases the input, or that was changed in place, to
            # a gradient of zero.
            return forward(x).clone()
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _with_backward(x: Tensor, forward: LinearMap, backward: LinearMap) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _CustomBackward.apply(x, forward, backward)
    return forward(x)


def _identity(x: Tensor) -> Tensor:
    return x


def paired(x: Tensor, group: Group, forward: LinearMap, backward: LinearMap) -> Tensor:
    """Return `forward(x)`, whose gradient goes through `backward`. On one rank, return `x`.

    Both functions are linear, so each is the other's backward. That gives derivatives of any order.
    """
    if group.size == 1:
        return x
    return _with_backward(x, forward, lambda gradient: paired(gradient, group, backward, forward))


def begin_paired(
    x: Tensor,
    group: Group,
    forward: Callable[[Tensor], Pending],
    backward: Callable[[Tensor], Pending],
) -> Pending:
    """Do what `paired` does in two halves: begin now, and finish when the result is called.

    Whatever is computed between the halves overlaps `forward`, and its backward overlaps
    `backward`. Each half is a node of autograd. In backward the second one begins to send the
    gradient, and the first one waits for it.
    """
    arrival = forward(x.detach())
    shape = x.shape
    gradients_under_way: list[Pending] = []

    def wait_for_gradient(_placeholder: Tensor) -> Tensor:
        return gradients_under_way.pop()()

    def send_gradient(gradient: Tensor) -> Tensor:
        if is_recording_backward():
            # Autograd must follow this collective, so it runs in one go when it is waited for.
            there = partial(_run_at_once, backward)
            back = partial(_run_at_once, forward)
            gradients_under_way.append(partial(paired, gradient, group, there, back))
        else:
            gradients_under_way.append(backward(gradient))
        return gradient.new_zeros(()).expand(shape)  # A placeholder that takes no memory.

    begun = _with_backward(x, _identity, wait_for_gradient)
    return lambda: _with_backward(begun, lambda _: arrival(), send_gradient)


def _run_at_once(begin: Callable[[Tensor], Pending], x: Tensor) -> Tensor:
    return begin(x)()


def sum_gradient(x: Tensor, group: Group) -> Tensor:
    """Return `x`, and all-reduce its gradient.

    Use it where `x` is the same on all ranks, and each rank uses it for its own share of the work.
    """
    return paired(x, group, forward=_identity, backward=lambda grad: group.all_reduce(grad))


def share_gradient(x: Tensor, group: Group) -> Tensor:
    """Return `x`, and divide its gradient by the number of ranks.

    Use it where each rank gets the whole gradient of `x`, but an earlier `sum_gradient` expects
    one term from each.
    """
    return paired(x, group, forward=_identity, backward=lambda grad: grad / group.size)


def sum_partials(x: Tensor, group: Group) -> Tensor:
    """Add up the ranks' partial results. It may overwrite `x`.

    All ranks go on alike with the sum, so the gradient passes unchanged.
    """
    in_place = not x.requires_grad
    return paired(x, group, forward=lambda x: group.all_reduce(x, in_place), backward=_identity)


def sum_statistic(x: Tensor, group: Group) -> Tensor:
    """Add up a statistic that each rank then applies to its own share: an all-reduce both ways."""
    return paired(
        x,
        group,
        forward=lambda x: group.all_reduce(x),
        backward=lambda grad: group.all_reduce(grad),
    )


def gather_slices(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """Join the ranks' slices of `dim`.

    All ranks go on alike with the whole, so each keeps its own slice of the gradient.
    """
    own = slices[group.rank]
    return paired(
        x,
        group,
        forward=lambda x: concatenate(x, group, dim, slices),
        backward=lambda grad: grad.narrow(dim, own.start, len(own)),
    )


def gather_columns(x: Tensor, group: Group, slices: Sequence[range]) -> Tensor:
    """Do `gather_slices` of the last dimension a few rows at a time, to need no second copy."""
    own = slices[group.rank]
    width = slices[-1].stop
    rows_at_once = max(1, _AT_ONCE // width)
    if torch.compiler.is_compiling() or x.numel() <= rows_at_once * len(own):
        return gather_slices(x, group, -1, slices)

    def gather(x: Tensor) -> Tensor:
        whole = x.new_empty(*x.shape[:-1], width)
        targets = whole.flatten(0, -2).split(rows_at_once)
        sources = x.flatten(0, -2).split(rows_at_once)
        for target, rows in zip(targets, sources, strict=True):
            target.copy_(concatenate(rows, group, 1, slices))
        return whole

    return paired(x, group, forward=gather, backward=lambda grad: grad[..., own.start : own.stop])


def keep_slice(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """Keep this rank's slice of `dim`, and gather the gradient. It inverts `gather_slices`."""
    own = slices[group.rank]
    return paired(
        x,
        group,
        forward=lambda x: x.narrow(dim, own.start, len(own)).clone(),
        backward=lambda grad: concatenate(grad, group, dim, slices),
    )


# Under sequence parallelism each rank holds a part of (B, length, E) with ceil(length / ranks)
# tokens, padded with zeros at the end. Equal parts mean that no rank has to ask the others for
# their lengths.


def sequence_parts(x: Tensor, group: Group) -> Tensor:
    """Split (B, length, E) into every rank's part: (ranks, B, ceil(length / ranks), E)."""
    padded = pad_to(x, 1, ceil_div(x.shape[1], group.size) * group.size)
    return padded.unflatten(1, (group.size, -1)).transpose(0, 1)


def _join_parts(parts: Tensor, length: int) -> Tensor:
    """Invert `sequence_parts`. A batch of one row needs no copy."""
    return parts.transpose(0, 1).flatten(1, 2)[:, :length].contiguous()


def _own_part(x: Tensor, group: Group) -> Tensor:
    return sequence_parts(x, group)[group.rank].clone(memory_format=torch.contiguous_format)


def whole_sequence(part: Tensor, group: Group, length: int) -> Tensor:
    """Join the ranks' parts into one sequence of `length` tokens. It has no gradient."""
    return _join_parts(group.all_gather(part), length)


def begin_whole_sequence(part: Tensor, group: Group, length: int) -> Pending:
    """Begin `whole_sequence`. The result may be asked for several times."""
    arrivals = [group.begin("all_gather", part)]
    # Popping lets go of the gathered parts once they are joined.
    return cache(lambda: _join_parts(arrivals.pop()(), length))


def split_tokens(x: Tensor, group: Group) -> Tensor:
    """Go from replicated to sequence-parallel: keep a part, and gather the gradient."""
    length = x.shape[1]
    return paired(
        x,
        group,
        forward=lambda x: _own_part(x, group),
        backward=lambda grad: whole_sequence(grad, group, length),
    )


def gather_tokens(part: Tensor, group: Group, length: int) -> Tensor:
    """Go from sequence-parallel to replicated: gather, and keep a part of the gradient."""
    return paired(
        part,
        group,
        forward=lambda x: whole_sequence(x, group, length),
        backward=lambda grad: _own_part(grad, group),
    )


def gather_for_shares(part: Tensor, group: Group, length: int) -> Tensor:
    """All-gather, and reduce-scatter the gradient: `sum_gradient` under sequence parallelism."""
    return paired(
        part,
        group,
        forward=lambda x: whole_sequence(x, group, length),
        backward=lambda grad: group.reduce_scatter(sequence_parts(grad, group)),
    )


def scatter_partials(x: Tensor, group: Group) -> Tensor:
    """Reduce-scatter, and all-gather the gradient: `sum_partials` under sequence parallelism."""
    length = x.shape[1]
    return paired(
        x,
        group,
        forward=lambda x: group.reduce_scatter(sequence_parts(x, group)),
        backward=lambda grad: whole_sequence(grad, group, length),
    )
