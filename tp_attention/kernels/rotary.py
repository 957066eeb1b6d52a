"""RoPE for the queries and keys of one token a row, in one launch. Its plain twin is `Rotation`."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q (B, H, 1, D) and k (B, KV, 1, D), by contiguous tables of (B or 1, 1, 1, rotated channels)."""
    (batch, heads, _, size), kv_heads = q.shape, k.shape[1]
    q, k = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k))
    q_out, k_out = (torch.empty(x.shape, dtype=q.dtype, device=q.device) for x in (q, k))
    rotary_kernel[batch, heads + kv_heads](
        q, k, q_out, k_out, cos, sin, *q.stride()[:2], *k.stride()[:2], cos.stride(0) if len(cos) > 1 else 0,
        H=heads, KV=kv_heads, D=size, BLOCK_D=triton.next_power_of_2(size), ROTATED=cos.shape[3], num_warps=1,
    )  # fmt: skip
    return q_out, k_out


@triton.jit
def _rotate(
    x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    d = tl.arange(0, BLOCK_D)
    turns = d < ROTATED
    value = tl.load(x + d, d < D, 0.0).to(tl.float32)
    partner = tl.load(x + (d + ROTATED // 2) % ROTATED, turns, 0.0).to(tl.float32)
    value = value * tl.load(cos + d, turns, 1.0) + partner * tl.load(sin + d, turns, 0.0)
    tl.store(out + d, value.to(out.dtype.element_ty), d < D)


@triton.jit(do_not_specialize=["q_row", "k_row", "table_row"])
def rotary_kernel(
    q: tl.tensor, k: tl.tensor, q_out: tl.tensor, k_out: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_row: int, q_head: int, k_row: int, k_head: int, table_row: int,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each query head and KV head of each row."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cos, sin = cos + row * table_row, sin + row * table_row
    if head < H:
        _rotate(q + row * q_row + head * q_head, q_out + (row * H + head) * D, cos, sin, D, BLOCK_D, ROTATED)
    else:
        kv = head - H
        _rotate(k + row * k_row + kv * k_head, k_out + (row * KV + kv) * D, cos, sin, D, BLOCK_D, ROTATED)
