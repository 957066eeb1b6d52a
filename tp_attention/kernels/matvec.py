"""A projection of one token, with what comes before and after it in the same kernel.

Its time is that of reading the weight, which begins while the previous kernel still runs. The plain twin is
transformers' decoder layer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chain import chained, wait_for_previous


def matvec(
    x: Tensor, weight: Tensor, bias: Tensor | None, *,
    norm: Tensor | None = None, epsilon: float = 0.0, gated: bool = False, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`residual + linear(rms_norm(x))` for x of (1, 1, K). `gated` gives silu(first half) × second half of it."""
    rows, width = len(weight) // (1 + gated), weight.shape[1]
    out, tile = x.new_empty(1, 1, rows), _tile(rows, width, gated)
    matvec_kernel[triton.cdiv(rows, tile["BLOCK_N"]),](
        x.contiguous(), weight.contiguous(), bias, norm, residual, out, epsilon, N=rows, K=width, GATED=gated,
        **tile, **chained(x),
    )  # fmt: skip
    return out


def add(x: Tensor, y: Tensor) -> Tensor:
    """`x + y`, both contiguous, without breaking the chain."""
    out = torch.empty_like(x)
    add_kernel[triton.cdiv(x.numel(), 1024),](x, y, out, x.numel(), BLOCK=1024, **chained(x))
    return out


def _tile(rows: int, width: int, gated: bool) -> dict[str, int]:
    block_k = min(2048, triton.next_power_of_2(width))
    return {"BLOCK_N": min(64, 8192 // block_k) // (1 + gated), "BLOCK_K": block_k, "num_warps": 4}


@triton.jit
def _weights(rows: tl.tensor, in_rows: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(rows[:, None] + k[None, :], in_rows[:, None] & (k[None, :] < K), 0.0, eviction_policy="evict_first")


@triton.jit
def matvec_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, norm: tl.tensor, residual: tl.tensor, out: tl.tensor,
    epsilon: float, N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr,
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


@triton.jit
def add_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, size: int, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(CHAINED)
    tl.store(out + n, tl.load(x + n, n < size) + tl.load(y + n, n < size), n < size)
