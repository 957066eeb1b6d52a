"""What lies between the products of a decode step with several rows, in one kernel each."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .. import trial
from ..route import Case, Route, Scratch

_GATE_BLOCK = 1024
_COLUMNS_FOR_WARP = 512
_MAX_WARPS = 16
_TRIAL_ROWS = 8


def add_and_norm(
    x: Tensor, term: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return `x + term` and its RMS norm, for contiguous tensors of (rows, 1, E)."""
    if trial.passes(NormRoute(x.device, x.dtype, x.shape[-1], term is not None)):
        return _add_and_norm_by_kernel(x, term, weight, epsilon)
    return _add_and_norm_by_twin(x, term, weight, epsilon)


def gate(x: Tensor) -> Tensor:
    """Return silu of the first half of x, (rows, 1, 2 × width), times its second half."""
    if trial.passes(GateRoute(x.device, x.dtype, x.shape[-1] // 2)):
        return _gate_by_kernel(x)
    return _gate_by_twin(x)


def _add_and_norm_by_kernel(
    x: Tensor, term: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x if term is None else torch.empty_like(x)
    normed = torch.empty_like(x)
    block = triton.next_power_of_2(len(weight))
    norm_kernel[(len(x),)](
        x=x,
        term=term,
        weight=weight,
        total=total,
        normed=normed,
        epsilon=epsilon,
        WIDTH=len(weight),
        BLOCK=block,
        num_warps=min(_MAX_WARPS, triton.cdiv(block, _COLUMNS_FOR_WARP)),
    )
    return total, normed


def _add_and_norm_by_twin(
    x: Tensor, term: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x if term is None else x + term
    return total, F.rms_norm(total, weight.shape, weight, epsilon)


def _gate_by_kernel(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty(len(x), 1, width)
    grid = (len(x), triton.cdiv(width, _GATE_BLOCK))
    gate_kernel[grid](x=x, out=out, WIDTH=width, BLOCK=_GATE_BLOCK)
    return out


def _gate_by_twin(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return F.silu(first) * second


@dataclass(frozen=True)
class NormRoute(Route):
    name = "the norm's kernel"

    width: int
    adds: bool

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        x, term = scratch.normal(2, _TRIAL_ROWS, 1, self.width)
        arguments = x, term if self.adds else None, scratch.normal(self.width), 0.5
        yield Case(
            fast=lambda: _add_and_norm_by_kernel(*arguments),
            twin=lambda: _add_and_norm_by_twin(*arguments),
        )


@dataclass(frozen=True)
class GateRoute(Route):
    name = "the gate's kernel"

    width: int

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        x = scratch.normal(_TRIAL_ROWS, 1, 2 * self.width)
        yield Case(lambda: [_gate_by_kernel(x)], lambda: [_gate_by_twin(x)])


@triton.jit
def norm_kernel(
    x: tl.tensor,  # (rows, WIDTH), as are `term`, `total` and `normed`
    term: tl.tensor,  # or None
    weight: tl.tensor,  # (WIDTH,)
    total: tl.tensor,
    normed: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write `total`, if there is a term, and `normed`. One program takes one row."""
    columns = tl.arange(0, BLOCK)
    is_column = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, mask=is_column, other=0.0)
    if term is not None:
        row += tl.load(term + offsets, mask=is_column, other=0.0)
        tl.store(total + offsets, row, mask=is_column)
    wide = row.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide) / WIDTH + epsilon)
    result = wide * factor * tl.load(weight + columns, mask=is_column, other=0.0).to(tl.float32)
    tl.store(normed + offsets, result.to(normed.dtype.element_ty), mask=is_column)


@triton.jit
def gate_kernel(
    x: tl.tensor,  # (rows, 2 × WIDTH)
    out: tl.tensor,  # (rows, WIDTH)
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write `out`. The grid is (rows, blocks of columns), and one program takes one block."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_column = columns < WIDTH
    first = tl.load(x + 2 * row * WIDTH + columns, mask=is_column, other=0.0).to(tl.float32)
    second = tl.load(x + (2 * row + 1) * WIDTH + columns, mask=is_column, other=0.0).to(tl.float32)
    result = first * tl.sigmoid(first) * second
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=is_column)
