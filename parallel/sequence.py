"""The way into and out of a sharded computation, with and without sequence parallelism."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import matmul
from .collectives import (
    Group,
    gather_for_shares,
    gather_tokens,
    scatter_partials,
    split_tokens,
    sum_gradient,
    sum_partials,
    whole_sequence,
)
from .mesh import Mesh


def split_sequence(x: Tensor, mesh: Mesh) -> Tensor:
    """(B, length, E), the same on all ranks -> this rank's ceil(length / TP) tokens, zero-padded at the end."""
    return split_tokens(x, mesh.tp)


def gather_sequence(part: Tensor, mesh: Mesh, length: int) -> Tensor:
    """The inverse of `split_sequence`. Every rank must call it."""
    return gather_tokens(part, mesh.tp, length)


def enter(x: Tensor, group: Group, sequence_parallel: bool, length: int | None = None) -> Tensor:
    """Prepare `x` for column-parallel projections. `length` drops a sequence-parallel input's padding."""
    if not sequence_parallel or group.size == 1:
        return sum_gradient(x, group)
    length = x.shape[1] * group.size if length is None else length
    if x.shape[1] != -(-length // group.size):
        raise ValueError(
            f"with sequence parallelism a rank holds {-(-length // group.size)} of {length} tokens, got {x.shape[1]}; "
            "pass the input through tpa.parallel.split_sequence"
        )
    if torch.is_autocast_enabled(x.device.type) and x.dtype == torch.float32:
        x = x.to(torch.get_autocast_dtype(x.device.type))  # the projections would; now half as much is sent
    whole = gather_for_shares(x, group, length)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        whole.gathered_from = (x.detach(), _Regather(group, length))  # type: ignore[attr-defined]
    return whole


def leave(partial: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
    """Add up the results of a row-parallel projection."""
    return scatter_partials(partial, group) if sequence_parallel else sum_partials(partial, group)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, which keeps only this rank's part of an input that `enter` gathered."""
    if not weight.requires_grad or torch.compiler.is_compiling() or not hasattr(x, "gathered_from"):
        return matmul.linear(x, weight, bias)
    return _LinearOnGathered.apply(x, weight, bias, *x.gathered_from)


class _Regather:
    """Gathers an input once more in backward, for all the projections that read it."""

    def __init__(self, group: Group, length: int) -> None:
        self.group, self.length, self.readers = group, length, 0
        self.whole: Tensor | None = None

    def read(self, part: Tensor) -> Tensor:
        whole = whole_sequence(part, self.group, self.length) if self.whole is None else self.whole
        self.readers -= 1
        self.whole = whole if self.readers > 0 else None
        return whole


class _LinearOnGathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, part: Tensor, regather: _Regather) -> Tensor:
        ctx.save_for_backward(part, weight)
        ctx.regather = regather
        regather.readers += 1
        return F.linear(x, weight, bias).detach()  # not a view, so that callers may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        part, weight = ctx.saved_tensors
        rows, x = gradient.flatten(0, -2), ctx.regather.read(part).flatten(0, -2)
        x_gradient = gradient @ weight.to(gradient.dtype) if ctx.needs_input_grad[0] else None
        return x_gradient, rows.T @ x.to(rows.dtype), rows.sum(0) if ctx.needs_input_grad[2] else None, None, None
