"""RoPE in one pass over memory, forward and backward. Its plain twin is `Rotation.by_twin`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import by_token


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float = 1.0) -> Tensor:
    """x (B, H, Q, D), by tables of (B or 1, 1, Q, rotated channels). With a `sign` of -1, the transposed map."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Rotate.apply(x, cos, sin, sign)
    (batch, heads, length, size), width = x.shape, cos.shape[3]
    x = x if x.stride(3) == 1 else x.contiguous()
    out = by_token(x, size)
    rotary_kernel[batch * length, triton.cdiv(heads, 8)](
        x, out, cos.contiguous(), sin.contiguous(), *x.stride()[:3], heads, length, len(cos) * length, sign,
        D=size, ROTATED=width, BLOCK_H=8, BLOCK_D=triton.next_power_of_2(size), num_warps=2,
    )  # fmt: skip
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        return rotate(x, cos, sin, sign)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(gradient, cos, sin, -ctx.sign), None, None, None


@triton.jit
def load_rotated(
    x: tl.tensor, in_rows: tl.tensor, cos: tl.tensor, sin: tl.tensor, sign: float,
    D: tl.constexpr, ROTATED: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The vectors at the pointers `x`, all turned by one row of the tables, as (len(x), BLOCK_D)."""
    d = tl.arange(0, BLOCK_D)[None, :]
    x, in_rows, low, high = (
        x[:, None] + d,
        in_rows[:, None],
        d < ROTATED // 2,
        (d >= ROTATED // 2) & (d < ROTATED),
    )
    value = tl.load(x, in_rows & (d < D), 0.0)
    if ROTATED > 0:  # two shifted loads stay wide, where one through an index would not
        partner = tl.where(
            low,
            tl.load(x + ROTATED // 2, in_rows & low, 0.0),
            tl.load(x - ROTATED // 2, in_rows & high, 0.0),
        )
        turned = value.to(tl.float32) * tl.load(cos + d, d < ROTATED, 1.0)
        value = (turned + sign * partner.to(tl.float32) * tl.load(sin + d, d < ROTATED, 0.0)).to(
            value.dtype
        )
    return value


@triton.jit(do_not_specialize=["heads", "length", "table_rows"])
def rotary_kernel(
    x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    x_row: tl.int64, x_head: tl.int64, x_token: tl.int64, heads: int, length: int, table_rows: int, sign: float,
    D: tl.constexpr, ROTATED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of heads of each token."""
    token, h = (
        tl.program_id(0).to(tl.int64),
        (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)).to(tl.int64),
    )
    vectors, table = (
        x + token // length * x_row + token % length * x_token + h * x_head,
        token % table_rows * ROTATED,
    )
    value = load_rotated(vectors, h < heads, cos + table, sin + table, sign, D, ROTATED, BLOCK_D)
    d = tl.arange(0, BLOCK_D)[None, :]
    tl.store(out + (token * heads + h[:, None]) * D + d, value, (h[:, None] < heads) & (d < D))
