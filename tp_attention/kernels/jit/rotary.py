"""RoPE in one pass over memory, forward and backward. Its plain twin is `Rotation.by_twin`.

Each rotated channel pairs with the one that lies half the rotated width away. The tables have an
entry for both channels of a pair, and the first half of `sin` is already negated.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import empty_by_token

_HEADS_PER_PROGRAM = 8


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float = 1.0) -> Tensor:
    """Rotate the first channels of each head, differentiably.

    Args:
        x: (B, H, Q, D).
        cos: (B or 1, 1, Q, rotated channels).
        sin: The same shape as `cos`.
        sign: With -1 this is the transposed map, which backward needs.

    Returns:
        (B, H, Q, D), with the heads of each token side by side in memory.
    """
    if torch.is_grad_enabled() and x.requires_grad:
        return _Rotate.apply(x, cos, sin, sign)
    batch, heads, length, head_size = x.shape
    if x.stride(3) != 1:
        x = x.contiguous()
    row_stride, head_stride, token_stride, _ = x.stride()
    out = empty_by_token(x, head_size)
    grid = (batch * length, triton.cdiv(heads, _HEADS_PER_PROGRAM))
    rotary_kernel[grid](
        x=x,
        out=out,
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        row_stride=row_stride,
        head_stride=head_stride,
        token_stride=token_stride,
        heads=heads,
        length=length,
        table_tokens=len(cos) * length,
        sign=sign,
        HEAD_SIZE=head_size,
        ROTATED=cos.shape[3],
        BLOCK_H=_HEADS_PER_PROGRAM,
        BLOCK_D=triton.next_power_of_2(head_size),
        num_warps=2,
    )
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        return rotate(x, cos, sin, sign)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate(grad_out, cos, sin, -ctx.sign), None, None, None


@triton.jit(do_not_specialize=["heads", "length", "table_tokens"])
def rotary_kernel(
    x: tl.tensor,  # (B, H, Q, HEAD_SIZE)
    out: tl.tensor,  # (B, Q, H, HEAD_SIZE) in memory
    cos: tl.tensor,  # (table_tokens, ROTATED)
    sin: tl.tensor,
    row_stride: tl.int64,  # of x, as are the next two
    head_stride: tl.int64,
    token_stride: tl.int64,
    heads: int,
    length: int,
    table_tokens: int,  # B × Q, or Q if all rows share their tables
    sign: float,
    HEAD_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,  # how many channels are rotated
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,  # HEAD_SIZE, rounded up to a power of two
) -> None:
    """Write the rotation of `x` to `out`.

    The grid is (B × Q, blocks of heads). One program rotates `BLOCK_H` heads of one token.
    """
    token = tl.program_id(0).to(tl.int64)  # counted through all rows
    own_heads = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)).to(tl.int64)
    row_start = x + token // length * row_stride
    token_start = row_start + token % length * token_stride
    vectors = token_start + own_heads * head_stride  # (BLOCK_H,)
    table_offset = token % table_tokens * ROTATED
    rotated = load_rotated(  # (BLOCK_H, BLOCK_D)
        vectors=vectors,
        is_vector=own_heads < heads,
        cos=cos + table_offset,
        sin=sin + table_offset,
        sign=sign,
        HEAD_SIZE=HEAD_SIZE,
        ROTATED=ROTATED,
        BLOCK_D=BLOCK_D,
    )
    channels = tl.arange(0, BLOCK_D)[None, :]
    pointers = out + (token * heads + own_heads[:, None]) * HEAD_SIZE + channels
    is_inside = (own_heads[:, None] < heads) & (channels < HEAD_SIZE)
    tl.store(pointers, rotated, mask=is_inside)


@triton.jit
def load_rotated(
    vectors: tl.tensor,  # (N,), a pointer to the start of each
    is_vector: tl.tensor,  # (N,); the others read as zeros
    cos: tl.tensor,  # a pointer to one token's row of the table, or (N, 1) such pointers
    sin: tl.tensor,
    sign: float,
    HEAD_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,  # 0 reads the vectors as they are
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Read N vectors and rotate their first `ROTATED` channels. The result is (N, BLOCK_D)."""
    channels = tl.arange(0, BLOCK_D)[None, :]
    pointers = vectors[:, None] + channels
    is_vector = is_vector[:, None]
    in_first_half = channels < ROTATED // 2
    in_second_half = (channels >= ROTATED // 2) & (channels < ROTATED)
    x = tl.load(pointers, mask=is_vector & (channels < HEAD_SIZE), other=0.0)
    if ROTATED > 0:
        # Two shifted loads stay wide, where one through an index would not.
        ahead = tl.load(pointers + ROTATED // 2, mask=is_vector & in_first_half, other=0.0)
        behind = tl.load(pointers - ROTATED // 2, mask=is_vector & in_second_half, other=0.0)
        partner = tl.where(in_first_half, ahead, behind)
        is_rotated = channels < ROTATED
        cos_term = x.to(tl.float32) * tl.load(cos + channels, mask=is_rotated, other=1.0)
        signed_partner = sign * partner.to(tl.float32)
        sin_term = signed_partner * tl.load(sin + channels, mask=is_rotated, other=0.0)
        x = (cos_term + sin_term).to(x.dtype)
    return x
