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
from .chain import chained, wait_for_previous


class Projection(NamedTuple):
    """Called on x of (1, 1, K), it gives `residual + linear(rms_norm(x))`, by the kernel or by its plain twin."""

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
        return self.by_kernel(x) if trial.admits(route) else self.by_twin(x)

    def by_kernel(self, x: Tensor) -> Tensor:
        rows, width = self.weight.shape
        outputs = rows // 2 if self.gated else rows
        out = x.new_empty(1, 1, outputs)
        tile = _tile(width, self.gated)
        tensors = x.contiguous(), self.weight.contiguous(), self.bias, self.norm, self.residual, out
        matvec_kernel[triton.cdiv(outputs, tile["BLOCK_N"]),](
            *tensors, self.epsilon, outputs, K=width, GATED=self.gated, **tile, **chained(x)
        )
        return out

    def by_twin(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            x = F.rms_norm(x, self.norm.shape, self.norm, self.epsilon)
        out = F.linear(x, self.weight, self.bias)
        if self.gated:
            gate, up = out.chunk(2, -1)
            out = F.silu(gate) * up
        return out if self.residual is None else self.residual + out


@dataclass(frozen=True)
class MatvecRoute(Route):
    name = "the matvec kernel"

    width: int
    bias: bool
    norm: bool
    gated: bool
    residual: bool

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        # A usual number of outputs, since cuBLAS is slow at an odd one; and then one that ends inside a tile.
        for outputs in (2 * (scratch.tokens - 1), 67):
            yield self._case(scratch, outputs)

    def _case(self, scratch: Scratch, outputs: int) -> Case:
        rows = 2 * outputs if self.gated else outputs
        projection = Projection(
            weight=scratch.normal(rows, self.width).mul_(self.width**-0.5),
            bias=scratch.normal(rows) if self.bias else None,
            norm=scratch.normal(self.width) if self.norm else None,
            epsilon=0.5,
            gated=self.gated,
            residual=scratch.normal(1, 1, outputs) if self.residual else None,
        )
        x = scratch.normal(1, 1, self.width)
        # Each output counts as a vector of its own, so that a single wrong one shows.
        return Case(lambda: [projection.by_kernel(x).mT], lambda: [projection.by_twin(x).mT])


def _tile(width: int, gated: bool) -> dict[str, int]:
    block_k = min(2048, triton.next_power_of_2(width))
    return {"BLOCK_N": min(64, 8192 // block_k) // (1 + gated), "BLOCK_K": block_k, "num_warps": 4}


@triton.jit
def _weights(rows: tl.tensor, in_rows: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(
        rows[:, None] + k[None, :],
        in_rows[:, None] & (k[None, :] < K),
        0.0,
        eviction_policy="evict_first",
    )


@triton.jit(do_not_specialize=["N"])
def matvec_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, norm: tl.tensor, residual: tl.tensor, out: tl.tensor,
    epsilon: float, N: int, K: tl.constexpr, GATED: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of outputs. Gated, it reads each output's two rows side by side."""
    n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    if GATED:
        pairs = tl.arange(0, 2 * BLOCK_N)
        first = tl.program_id(0) * BLOCK_N + pairs // 2
        row, in_rows = first + pairs % 2 * N, first < N
    else:
        row, in_rows = n, n < N
    rows = weight + row.to(tl.int64) * K
    tile = _weights(rows, in_rows, k, K)
    wait_for_previous(CHAINED)

    products, squares = tl.zeros(tile.shape, tl.float32), tl.zeros([1, BLOCK_K], tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        columns, current = start + k[None, :], tile
        if start + BLOCK_K < K:
            tile = _weights(rows, in_rows, start + BLOCK_K + k, K)
        value = tl.load(x + columns, columns < K, 0.0).to(tl.float32)
        if norm is not None:
            squares += value * value
            value *= tl.load(norm + columns, columns < K, 0.0).to(tl.float32)
        products += current.to(tl.float32) * value
    result = tl.sum(products, 1)

    if norm is not None:  # the norm's factor passes through the product
        result *= tl.rsqrt(tl.sum(squares) / K + epsilon)
    if bias is not None:
        result += tl.load(bias + row, in_rows, 0.0).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, [BLOCK_N, 2]))
        result = gate * tl.sigmoid(gate) * up
    if residual is not None:
        result += tl.load(residual + n, n < N, 0.0).to(tl.float32)
    tl.store(out + n, result.to(out.dtype.element_ty), n < N)
