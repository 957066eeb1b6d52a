"""`enter` and the column-parallel products after it as one step of autograd, so that they multiply while data travels.

Forward, under sequence parallelism, a single row's own tokens are multiplied while the others' arrive. Backward finds
the input's gradient while the input is gathered again, and the weights' gradients while the ranks add up the input's.
The collectives are those of `enter`, in the same order, so ranks need not agree on which of the two they use.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..communication.collectives import begin_whole_sequence, sequence_parts, sum_gradient
from ..communication.group import Group, Pending
from ..communication.second_order import is_recording_backward
from .sequence import (
    Gathered,
    Regather,
    computed_in,
    enter,
    leave,
    parameter_gradients,
    whole_length,
)

Operands = tuple[Tensor, Tensor | None]  # a weight and its bias


def can_overlap(x: Tensor, group: Group) -> bool:
    return (
        group.size > 1
        and x.requires_grad
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
    )


def enter_and_multiply(
    x: Tensor, group: Group, sequence_parallel: bool, length: int | None, layers: Sequence[Operands]
) -> tuple[Tensor, Gathered | None, list[Tensor]]:
    """What `enter` returns, for further readers, and each layer's result. With any layer, `can_overlap` must hold."""
    if not layers:
        return *enter(x, group, sequence_parallel, length), []
    again = Regather(group, whole_length(x, group, length)) if sequence_parallel else None
    cast = x.to(computed_in(x))
    operands = [each for layer in layers for each in layer]
    whole, *results = _Entry.apply(cast if again else x, cast, group, again, *operands)
    return whole, Gathered(cast, whole, again) if again else None, results


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cast: Tensor, group: Group, again: Regather | None, *operands: Any
    ) -> tuple[Tensor, ...]:
        """The gradient goes to `x`. Its `cast` is an input so that it keeps its graph, for a second derivative."""
        narrow: list[Any] = [
            each if each is None else each.to(computed_in(each)) for each in operands
        ]
        layers = list(zip(narrow[::2], narrow[1::2], strict=True))
        if again is None:
            whole, results = x, [F.linear(cast, *layer) for layer in layers]
        else:
            whole, results = _gather_and_multiply(cast, group, again.length, layers)
        is_kept = any(ctx.needs_input_grad[4::2])
        ctx.save_for_backward(cast if is_kept else None, *operands[::2])
        ctx.group, ctx.again, ctx.dtype = group, again, x.dtype
        if again and is_kept:
            again.readers += 1
        ctx.set_materialize_grads(False)
        return whole, *(
            each.detach() for each in results
        )  # no views, so that callers may change them in place

    @staticmethod
    def backward(
        ctx: Any, total: Tensor | None, *gradients: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (kept, *weights), group, again = ctx.saved_tensors, ctx.group, ctx.again
        arrival = again.read(kept) if again and kept is not None else lambda: kept
        for gradient, weight in zip(gradients, weights, strict=True):
            if gradient is not None:
                term = (gradient @ weight.to(gradient.dtype)).to(ctx.dtype)
                total = term if total is None else term.add_(total)
        x = arrival()
        if total is None:
            return (None,) * len(ctx.needs_input_grad)
        if is_recording_backward():
            x = x if again or x is None else sum_gradient(x, group)
            summed: Pending = partial(leave, total, group, again is not None)
        elif again:
            summed = group.begin("reduce_scatter", sequence_parts(total, group))
        else:
            summed = group.begin(
                "all_reduce", total, any(each is not None for each in gradients)
            )  # in place, if ours
        found: list[Tensor | None] = []
        for gradient, *needs in zip(
            gradients, ctx.needs_input_grad[4::2], ctx.needs_input_grad[5::2], strict=True
        ):
            found += (None, None) if gradient is None else parameter_gradients(gradient, x, *needs)
        return summed(), None, None, None, *found


def _gather_and_multiply(
    part: Tensor, group: Group, length: int, layers: Sequence[Operands]
) -> tuple[Tensor, list[Tensor]]:
    arrival = begin_whole_sequence(part, group, length)
    if (
        len(part) != 1
    ):  # a rank's tokens are not adjacent in the results, and sorting them would cost what it saves
        whole = arrival()
        return whole, [F.linear(whole, *layer) for layer in layers]
    results = [part.new_empty(1, length, len(weight)) for weight, _ in layers]

    def multiply(rows: Tensor, start: int) -> None:
        for result, (weight, bias) in zip(results, layers, strict=True) if len(rows) else ():
            out = result[0, start : start + len(rows)]
            torch.mm(rows, weight.T, out=out) if bias is None else torch.addmm(
                bias, rows, weight.T, out=out
            )

    start, stop = (min(length, rank * part.shape[1]) for rank in (group.rank, group.rank + 1))
    multiply(part[0, : stop - start], start)
    whole = arrival()
    multiply(whole[0, :start], 0)
    multiply(whole[0, stop:], stop)
    return whole, results
