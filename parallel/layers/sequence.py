"""The way into and out of a sharded computation, with and without sequence parallelism."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..communication.collectives import (
    begin_whole_sequence,
    ceil_div,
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
    """Keep this rank's part of the tokens, for sequence parallelism. Every rank must call it.

    Args:
        x: (B, length, E), the same on all TP ranks.
        mesh: The mesh over whose TP ranks the tokens are split.

    Returns:
        (B, ceil(length / tp_size), E). The last ranks' parts are padded with zeros.

    Raises:
        ValueError: If the ranks have different inputs.
    """
    compare_inputs(mesh, mesh.tp, "the inputs of split_sequence", {"x": x})
    return rank_local(split_tokens(x, mesh.tp), mesh.tp)


def gather_sequence(part: Tensor, mesh: Mesh, length: int) -> Tensor:
    """Join the ranks' parts of the tokens, which inverts `split_sequence`. Every rank must call it.

    Args:
        part: This rank's part, (B, ceil(length / tp_size), E).
        mesh: The mesh over whose TP ranks the tokens are split.
        length: The number of tokens in a row, without the padding of the parts.

    Returns:
        (B, length, E), the same on all TP ranks.
    """
    return gather_tokens(unmarked(part), mesh.tp, length)


class Regather:
    """Gathers an input again in backward, once for all the projections that have read it.

    Each of those adds itself to `readers` in forward, and calls `read` in backward.
    """

    def __init__(self, group: Group, length: int) -> None:
        self.group = group
        self.length = length
        self.readers = 0
        self._reads = 0
        self._arrival: Pending | None = None

    def read(self, part: Tensor) -> Pending:
        """Begin to gather the ranks' parts, unless an earlier reader has."""
        if self._arrival is None:
            self._arrival = self._begin(part)
        arrival = self._arrival
        self._reads += 1
        if self._reads == self.readers:
            # Let go of the input, and start over, since a graph may be run backward again.
            self._reads = 0
            self._arrival = None
        return arrival

    def _begin(self, part: Tensor) -> Pending:
        if is_recording_backward():
            whole = gather_for_shares(part, self.group, self.length)
            return lambda: whole
        return begin_whole_sequence(part, self.group, self.length)


class Gathered(NamedTuple):
    """An input's `whole` and this rank's `part` of it, which is all that backward has to keep."""

    part: Tensor
    whole: Tensor
    regather: Regather


def enter(
    x: Tensor, group: Group, sequence_parallel: bool, length: int | None = None
) -> tuple[Tensor, Gathered | None]:
    """Prepare `x` for column-parallel projections. Every rank must call it.

    Args:
        x: The input or, under sequence parallelism, this rank's part of its tokens.
        group: The TP group.
        sequence_parallel: Whether `x` is a part.
        length: The number of tokens in a row. Without it, the parts' padding stays.

    Returns:
        The whole input, whose gradient is summed over the ranks. And, if it was gathered and
        backward may gather it again, where it came from.
    """
    if not sequence_parallel or group.size == 1:
        return sum_gradient(x, group), None
    length = whole_length(x, group, length)
    part = x.to(computed_in(x))  # The projections would cast it anyway. Now half as much is sent.
    whole = gather_for_shares(part, group, length)
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return whole, None
    return whole, Gathered(part, whole, Regather(group, length))


def whole_length(part: Tensor, group: Group, length: int | None) -> int:
    """Return `length`, or else that of all parts together. Refuse a part that does not fit it."""
    if length is None:
        length = part.shape[1] * group.size
    expected = ceil_div(length, group.size)
    if part.shape[1] != expected:
        raise ValueError(
            f"with sequence parallelism a rank holds {expected} of {length} tokens, "
            f"got {part.shape[1]}; pass the input through tpa.parallel.split_sequence"
        )
    return length


def leave(partial: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
    """Add up the ranks' results of a row-parallel projection. Every rank must call it."""
    if sequence_parallel:
        return scatter_partials(partial, group)
    return sum_partials(partial, group)


def computed_in(x: Tensor) -> torch.dtype:
    """Return the dtype that autocast would give `x` for a product."""
    return autocast_dtype(x.dtype, x.device)


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype that autocast would give a tensor of `dtype` on `device` for a product."""
    kind = device.type
    if dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def lean_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gathered: Gathered | None = None
) -> Tensor:
    """Compute `F.linear`, but keep less for backward.

    Of a gathered input it keeps only this rank's part. It also keeps no cast of the weight:
    autocast's own would stay until backward, though FSDP2 has long freed the weight itself.
    """
    if torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    # A hook may have replaced the gathered input.
    if gathered is not None and gathered.whole is x and weight.requires_grad:
        return _LeanLinear.apply(x, weight, bias, gathered.part, gathered.regather)
    if computed_in(weight) != weight.dtype:
        x = x.to(computed_in(x))
        kept = x if weight.requires_grad else None
        return _LeanLinear.apply(x, weight, bias, kept, None)
    return F.linear(x, weight, bias)


def parameter_gradients(
    grad_output: Tensor, x: Tensor, for_weight: bool, for_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of a linear layer's weight and bias, or None for one not asked for."""
    rows = grad_output.reshape(-1, grad_output.shape[-1])  # (tokens, out)
    grad_weight = None
    grad_bias = None
    if for_weight:
        grad_weight = rows.T @ x.reshape(-1, x.shape[-1]).to(rows.dtype)
    if for_bias:
        grad_bias = rows.sum(0)
    return grad_weight, grad_bias


class _LeanLinear(torch.autograd.Function):
    """`F.linear`, which saves `kept` in place of `x`. With `regather`, that is a part of `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kept: Tensor | None,
        regather: Regather | None,
    ) -> Tensor:
        ctx.save_for_backward(kept, weight)
        ctx.regather = regather
        if regather is not None:
            regather.readers += 1
        cast_weight = weight.to(computed_in(weight))  # Autocast would cache a cast of its own.
        # A detached result is no view, so callers may change it in place.
        return F.linear(x, cast_weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]

        # The input's gradient is computed while the input is gathered again.
        arrival = None
        if ctx.regather is not None:
            arrival = ctx.regather.read(x)
        grad_x = None
        if for_x:
            grad_x = grad_output @ weight.to(grad_output.dtype)
        if arrival is not None:
            x = arrival()

        grad_weight, grad_bias = parameter_gradients(grad_output, x, for_weight, for_bias)
        return grad_x, grad_weight, grad_bias, None, None
