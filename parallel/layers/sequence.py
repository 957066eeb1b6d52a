"""The way into and out of a sharded computation, with and without sequence parallelism."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..communication.collectives import (
    begin_whole_sequence,
    gather_for_shares,
    gather_tokens,
    scatter_partials,
    split_tokens,
    sum_gradient,
    sum_partials,
)
from ..communication.group import Group, Pending
from ..communication.mesh import Mesh
from ..communication.second_order import is_recording_backward
from ..training.guards.inputs import compare_inputs
from .randomness import rank_local, unmarked


def split_sequence(x: Tensor, mesh: Mesh) -> Tensor:
    """(B, length, E), the same on all ranks -> this rank's ceil(length / TP) tokens, zero-padded at the end.

    Every rank must call it.
    """
    compare_inputs(mesh, mesh.tp, "the inputs of split_sequence", {"x": x})
    return rank_local(split_tokens(x, mesh.tp), mesh.tp)


def gather_sequence(part: Tensor, mesh: Mesh, length: int) -> Tensor:
    """The inverse of `split_sequence`. Every rank must call it."""
    return gather_tokens(unmarked(part), mesh.tp, length)


class Regather:
    """Gathers an input again in backward, once for all the projections that have read it."""

    def __init__(self, group: Group, length: int) -> None:
        self.group, self.length, self.readers = group, length, 0
        self._reads = 0
        self._arrival: Pending | None = None

    def read(self, part: Tensor) -> Pending:
        arrival = self._arrival or self._begin(part)
        self._reads = (self._reads + 1) % self.readers  # a graph may be run backward several times
        self._arrival = arrival if self._reads else None
        return arrival

    def _begin(self, part: Tensor) -> Pending:
        if is_recording_backward():
            whole = gather_for_shares(part, self.group, self.length)
            return lambda: whole
        return begin_whole_sequence(part, self.group, self.length)


class Gathered(NamedTuple):
    """Where an input came from, so that only this rank's part is kept for backward."""

    part: Tensor
    whole: Tensor
    again: Regather


def enter(
    x: Tensor, group: Group, sequence_parallel: bool, length: int | None = None
) -> tuple[Tensor, Gathered | None]:
    """Prepare `x` for column-parallel projections. `length` drops a sequence-parallel input's padding."""
    if not sequence_parallel or group.size == 1:
        return sum_gradient(x, group), None
    length = whole_length(x, group, length)
    x = x.to(computed_in(x))  # the projections would; now half as much is sent
    whole = gather_for_shares(x, group, length)
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return whole, Gathered(x, whole, Regather(group, length)) if is_recorded else None


def whole_length(part: Tensor, group: Group, length: int | None) -> int:
    length = part.shape[1] * group.size if length is None else length
    if part.shape[1] != (own := -(-length // group.size)):
        raise ValueError(
            f"with sequence parallelism a rank holds {own} of {length} tokens, got {part.shape[1]}; "
            "pass the input through tpa.parallel.split_sequence"
        )
    return length


def leave(partial: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
    """Add up the results of a row-parallel projection."""
    return scatter_partials(partial, group) if sequence_parallel else sum_partials(partial, group)


def lean_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gathered: Gathered | None = None
) -> Tensor:
    """`F.linear` that keeps less for backward: only this rank's part of a gathered input, and no cast of the weight.

    Autocast's own cast would stay until backward, though FSDP2 has long freed the weight that it came from.
    """
    if torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    if (
        gathered is not None and gathered.whole is x and weight.requires_grad
    ):  # a hook may have replaced it
        return _LeanLinear.apply(x, weight, bias, gathered.part, gathered.again)
    if computed_in(weight) != weight.dtype:
        x = x.to(computed_in(x))
        return _LeanLinear.apply(x, weight, bias, x if weight.requires_grad else None, None)
    return F.linear(x, weight, bias)


def computed_in(x: Tensor) -> torch.dtype:
    """The dtype that autocast would give `x` for a product."""
    return autocast_dtype(x.dtype, x.device)


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    kind = device.type
    narrowed = dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if narrowed else dtype


def parameter_gradients(
    gradient: Tensor, x: Tensor, for_weight: bool, for_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Of a linear layer, from its output's gradient and its input."""
    rows = gradient.reshape(-1, gradient.shape[-1])
    return rows.T @ x.reshape(-1, x.shape[-1]).to(rows.dtype) if for_weight else None, rows.sum(
        0
    ) if for_bias else None


class _LeanLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kept: Tensor | None,
        again: Regather | None,
    ) -> Tensor:
        ctx.save_for_backward(kept, weight)
        ctx.again = again
        if again is not None:
            again.readers += 1
        # Cast here, or autocast would cache the cast. The result is no view, so that callers may change it in place.
        return F.linear(x, weight.to(computed_in(weight)), bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (kept, weight), (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        arrival = ctx.again.read(kept) if ctx.again else lambda: kept
        of_x = gradient @ weight.to(gradient.dtype) if for_x else None
        return of_x, *parameter_gradients(gradient, arrival(), for_weight, for_bias), None, None
