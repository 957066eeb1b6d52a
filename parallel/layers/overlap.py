"""Run `enter` and the column-parallel products after it so that they multiply while data travels.

For that they are one step of autograd:

- Forward, under sequence parallelism, multiplies a single row's own tokens while the others arrive.
- Backward finds the input's gradient while the input is gathered again.
- Backward then finds the weights' gradients while the ranks add up the input's.

The collectives are those of `enter`, in the same order, so the ranks need not agree on which of
the two they use.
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

Operands = tuple[Tensor, Tensor | None]  # A weight and its bias.


def can_overlap(x: Tensor, group: Group) -> bool:
    """Return whether `x` will need a collective in backward that is ours to schedule."""
    return (
        group.size > 1
        and x.requires_grad
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
    )


def enter_and_multiply(
    x: Tensor, group: Group, sequence_parallel: bool, length: int | None, layers: Sequence[Operands]
) -> tuple[Tensor, Gathered | None, list[Tensor]]:
    """Do what `enter` does, and apply `layers` to the result. Every rank must call it.

    Unless `layers` is empty, `can_overlap` must hold.

    Returns:
        The two results of `enter`, for further readers of the input, and each layer's output.
    """
    if not layers:
        whole, gathered = enter(x, group, sequence_parallel, length)
        return whole, gathered, []

    cast = x.to(computed_in(x))
    parameters = [parameter for layer in layers for parameter in layer]
    if not sequence_parallel:
        whole, *outputs = _EnterAndMultiply.apply(x, cast, group, None, *parameters)
        return whole, None, outputs

    regather = Regather(group, whole_length(x, group, length))
    whole, *outputs = _EnterAndMultiply.apply(cast, cast, group, regather, *parameters)
    return whole, Gathered(cast, whole, regather), outputs


class _EnterAndMultiply(torch.autograd.Function):
    """Returns the whole input, and then each layer's output.

    The input's gradient goes to `x`. `cast` is `x` in the dtype of the products, and is an argument
    so that it keeps its graph for a second derivative. `regather` is None without sequence
    parallelism. `parameters` are each layer's weight and bias in turn.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cast: Tensor, group: Group, regather: Regather | None, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights = parameters[0::2]
        biases = parameters[1::2]
        layers = []
        for weight, bias in zip(weights, biases, strict=True):
            cast_bias = None if bias is None else bias.to(computed_in(bias))
            layers.append((weight.to(computed_in(weight)), cast_bias))

        if regather is None:
            whole = x
            outputs = [F.linear(cast, weight, bias) for weight, bias in layers]
        else:
            whole, outputs = _gather_and_multiply(cast, group, regather.length, layers)

        parameters_need_grad = ctx.needs_input_grad[4:]
        ctx.weights_need_grad = parameters_need_grad[0::2]
        ctx.biases_need_grad = parameters_need_grad[1::2]
        keeps_input = any(ctx.weights_need_grad)
        ctx.save_for_backward(cast if keeps_input else None, *weights)
        if regather is not None and keeps_input:
            regather.readers += 1
        ctx.group = group
        ctx.regather = regather
        ctx.dtype = x.dtype
        ctx.set_materialize_grads(False)
        # Detached outputs are no views, so callers may change them in place.
        return whole, *[output.detach() for output in outputs]

    @staticmethod
    def backward(
        ctx: Any, grad_whole: Tensor | None, *grad_outputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        group = ctx.group
        sequence_parallel = ctx.regather is not None

        # While the input is gathered again, find this rank's term of its gradient.
        arrival = None
        if sequence_parallel and x is not None:
            arrival = ctx.regather.read(x)
        grad_x = grad_whole
        for grad_output, weight in zip(grad_outputs, weights, strict=True):
            if grad_output is not None:
                term = (grad_output @ weight.to(grad_output.dtype)).to(ctx.dtype)
                grad_x = term if grad_x is None else term.add_(grad_x)
        if arrival is not None:
            x = arrival()
        if grad_x is None:
            return (None,) * len(ctx.needs_input_grad)

        # Begin to add up the ranks' terms.
        wait_for_sum: Pending
        if is_recording_backward():
            if not sequence_parallel and x is not None:
                x = sum_gradient(x, group)
            wait_for_sum = partial(leave, grad_x, group, sequence_parallel)
        elif sequence_parallel:
            wait_for_sum = group.begin("reduce_scatter", sequence_parts(grad_x, group))
        else:
            # A tensor that autograd gave us must not be overwritten.
            wait_for_sum = group.begin("all_reduce", grad_x, in_place=grad_x is not grad_whole)

        # Meanwhile, find the parameters' gradients.
        grad_parameters: list[Tensor | None] = []
        layers = zip(grad_outputs, ctx.weights_need_grad, ctx.biases_need_grad, strict=True)
        for grad_output, for_weight, for_bias in layers:
            if grad_output is None:
                grad_parameters += [None, None]
            else:
                grad_parameters += parameter_gradients(grad_output, x, for_weight, for_bias)
        return wait_for_sum(), None, None, None, *grad_parameters


def _gather_and_multiply(
    part: Tensor, group: Group, length: int, layers: Sequence[Operands]
) -> tuple[Tensor, list[Tensor]]:
    """From this rank's `part` (B, tokens, E), return the whole input and each layer's output."""
    arrival = begin_whole_sequence(part, group, length)
    batch_size, part_length = part.shape[:2]
    if batch_size != 1:
        # A rank's tokens are not adjacent in the outputs, and sorting them would cost what the
        # overlap saves.
        whole = arrival()
        return whole, [F.linear(whole, weight, bias) for weight, bias in layers]

    outputs = [part.new_empty(1, length, len(weight)) for weight, _ in layers]

    def multiply(tokens: Tensor, start: int) -> None:
        if not len(tokens):
            return
        for output, (weight, bias) in zip(outputs, layers, strict=True):
            out = output[0, start : start + len(tokens)]
            if bias is None:
                torch.mm(tokens, weight.T, out=out)
            else:
                torch.addmm(bias, tokens, weight.T, out=out)

    own_start = min(length, group.rank * part_length)
    own_stop = min(length, own_start + part_length)
    multiply(part[0, : own_stop - own_start], own_start)
    whole = arrival()
    multiply(whole[0, :own_start], 0)
    multiply(whole[0, own_stop:], own_stop)
    return whole, outputs
