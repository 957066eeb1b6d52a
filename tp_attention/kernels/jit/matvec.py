"""A projection of one token, with what comes before and after it in the same kernel.

Its time is that of reading the weight, which begins while the previous kernel still runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .. import trial
from ..route import Case, Route, Scratch
from .chain import chain_options, wait_for_previous

# The limits of the tile of weights that a program holds at a time.
_MAX_TILE_COLUMNS = 2048
_MAX_TILE_ROWS = 64
_MAX_TILE_ELEMENTS = 8192


class Projection(NamedTuple):
    """The function `residual + linear(rms_norm(x))`, for x of (1, 1, in_features).

    Calling it runs the kernel if that has passed its trial, and otherwise the plain twin.
    """

    weight: Tensor
    bias: Tensor | None = None
    norm: Tensor | None = None  # the norm's weight
    epsilon: float = 0.0
    gated: bool = False  # whether the product's halves become silu(first) × second
    residual: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        route = MatvecRoute(
            device=x.device,
            dtype=x.dtype,
            width=self.weight.shape[1],
            bias=self.bias is not None,
            norm=self.norm is not None,
            gated=self.gated,
            residual=self.residual is not None,
        )
        if trial.passes(route):
            return self.by_kernel(x)
        return self.by_twin(x)

    def by_kernel(self, x: Tensor) -> Tensor:
        out_features, in_features = self.weight.shape
        if self.gated:
            out_features //= 2
        out = x.new_empty(1, 1, out_features)
        block_n, block_k = _tile(in_features, self.gated)
        grid = (triton.cdiv(out_features, block_n),)
        matvec_kernel[grid](
            x=x.contiguous(),
            weight=self.weight.contiguous(),
            bias=self.bias,
            norm=self.norm,
            residual=self.residual,
            out=out,
            epsilon=self.epsilon,
            out_features=out_features,
            IN_FEATURES=in_features,
            GATED=self.gated,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            num_warps=4,
            **chain_options(x),
        )
        return out

    def by_twin(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            x = F.rms_norm(x, self.norm.shape, self.norm, self.epsilon)
        out = F.linear(x, self.weight, self.bias)
        if self.gated:
            gate, up = out.chunk(2, -1)
            out = F.silu(gate) * up
        if self.residual is not None:
            out = self.residual + out
        return out


@dataclass(frozen=True)
class MatvecRoute(Route):
    """A `Projection` from `width` features, and which of the optional parts it has."""

    name = "the matvec kernel"

    width: int
    bias: bool
    norm: bool
    gated: bool
    residual: bool

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        # The timed case has a usual number of outputs, since cuBLAS is slow at an odd one.
        yield self._case(scratch, out_features=2 * (scratch.tokens - 1))
        yield self._case(scratch, out_features=67)  # it ends inside a tile

    def _case(self, scratch: Scratch, out_features: int) -> Case:
        rows = 2 * out_features if self.gated else out_features
        weight = scratch.normal(rows, self.width).mul_(self.width**-0.5)
        projection = Projection(weight, epsilon=0.5, gated=self.gated)
        if self.bias:
            projection = projection._replace(bias=scratch.normal(rows))
        if self.norm:
            projection = projection._replace(norm=scratch.normal(self.width))
        if self.residual:
            projection = projection._replace(residual=scratch.normal(1, 1, out_features))
        x = scratch.normal(1, 1, self.width)
        # Transposed, each output counts as a vector of its own, so that a single wrong one shows.
        return Case(
            fast=lambda: [projection.by_kernel(x).mT],
            twin=lambda: [projection.by_twin(x).mT],
        )


def _tile(in_features: int, gated: bool) -> tuple[int, int]:
    """Choose how many outputs a program computes, and how many inputs it takes at a time."""
    columns = min(_MAX_TILE_COLUMNS, triton.next_power_of_2(in_features))
    rows = min(_MAX_TILE_ROWS, _MAX_TILE_ELEMENTS // columns)
    if gated:  # each output has two rows
        return rows // 2, columns
    return rows, columns


@triton.jit(do_not_specialize=["out_features"])
def matvec_kernel(
    x: tl.tensor,  # (IN_FEATURES,)
    weight: tl.tensor,  # (out_features, IN_FEATURES); if GATED, the gate's rows and then as many
    bias: tl.tensor,  # one entry for each row of the weight, or None
    norm: tl.tensor,  # (IN_FEATURES,), the RMS norm's weight, or None
    residual: tl.tensor,  # (out_features,), or None
    out: tl.tensor,  # (out_features,)
    epsilon: float,
    out_features: int,
    IN_FEATURES: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Write `residual + linear(rms_norm(x))` to `out`.

    The grid is (blocks of outputs,). One program computes `BLOCK_N` outputs from their rows of the
    weight, `BLOCK_K` columns at a time. If `GATED`, it reads each output's two rows side by side.
    """
    first_output = tl.program_id(0) * BLOCK_N
    outputs = first_output + tl.arange(0, BLOCK_N)
    tile_columns = tl.arange(0, BLOCK_K)
    if GATED:
        tile_rows = tl.arange(0, 2 * BLOCK_N)  # gate, up, gate, up, ...
        row_outputs = first_output + tile_rows // 2
        rows = row_outputs + tile_rows % 2 * out_features
        is_row = row_outputs < out_features
    else:
        rows = outputs
        is_row = outputs < out_features
    row_starts = weight + rows.to(tl.int64) * IN_FEATURES
    # No kernel of a step writes the weight, so its first tile need not wait.
    next_tile = _load_weights(row_starts, is_row, tile_columns, IN_FEATURES)  # (rows, BLOCK_K)
    wait_for_previous(CHAINED)

    products = tl.zeros(next_tile.shape, tl.float32)
    squares = tl.zeros([1, BLOCK_K], tl.float32)
    for first_column in tl.static_range(0, IN_FEATURES, BLOCK_K):
        columns = first_column + tile_columns[None, :]
        tile = next_tile
        if first_column + BLOCK_K < IN_FEATURES:
            next_columns = first_column + BLOCK_K + tile_columns
            next_tile = _load_weights(row_starts, is_row, next_columns, IN_FEATURES)
        is_column = columns < IN_FEATURES
        inputs = tl.load(x + columns, mask=is_column, other=0.0).to(tl.float32)  # (1, BLOCK_K)
        if norm is not None:
            squares += inputs * inputs
            inputs *= tl.load(norm + columns, mask=is_column, other=0.0).to(tl.float32)
        products += tile.to(tl.float32) * inputs
    result = tl.sum(products, 1)  # (rows,)

    if norm is not None:  # the norm's factor passes through the product
        mean_square = tl.sum(squares) / IN_FEATURES
        result *= tl.rsqrt(mean_square + epsilon)
    if bias is not None:
        result += tl.load(bias + rows, mask=is_row, other=0.0).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_N, 2]))
        result = gate * tl.sigmoid(gate) * up  # (BLOCK_N,)
    is_output = outputs < out_features
    if residual is not None:
        result += tl.load(residual + outputs, mask=is_output, other=0.0).to(tl.float32)
    tl.store(out + outputs, result.to(out.dtype.element_ty), mask=is_output)


@triton.jit
def _load_weights(
    row_starts: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    IN_FEATURES: tl.constexpr,
) -> tl.tensor:
    """Read a tile of the weight. It is needed only once, so it should not stay in the cache."""
    pointers = row_starts[:, None] + columns[None, :]
    is_inside = is_row[:, None] & (columns[None, :] < IN_FEATURES)
    return tl.load(pointers, mask=is_inside, other=0.0, eviction_policy="evict_first")
