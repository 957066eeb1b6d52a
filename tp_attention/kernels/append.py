"""RoPE, fp8 scaling and the cache write of one new token, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..cache.layer import ShardedLayer
from ..rope import Rotation


def rotate_and_append(
    layer: ShardedLayer, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, cursor: Tensor
) -> Tensor:
    """Store k and v as token `cursor`, if that is this rank's, and return the rotated q."""
    (batch, heads, _, size), kv_heads = q.shape, k.shape[1]
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    cos, sin = rotation or (q, q)
    append_kernel[batch, heads + kv_heads](
        q, k, v, out, cos, sin, layer.keys, layer.values, q if layer.exponents is None else layer.exponents, cursor,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], cos.stride(0) if len(cos) > 1 else 0,
        layer.keys.shape[2], layer.turn,
        H=heads, KV=kv_heads, D=size, BLOCK_D=triton.next_power_of_2(size), ROTATED=cos.shape[3] if rotation else 0,
        STRIDE=layer.stride, FP8=layer.exponents is not None, num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _rotated(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, d: tl.tensor, D: tl.constexpr, ROTATED: tl.constexpr
) -> tl.tensor:
    value = tl.load(x + d, d < D, 0.0).to(tl.float32)
    if ROTATED > 0:
        turns = d < ROTATED
        partner = tl.load(x + (d + ROTATED // 2) % ROTATED, turns, 0.0).to(tl.float32)
        value = value * tl.load(cos + d, turns, 1.0) + partner * tl.load(sin + d, turns, 0.0)
    return value


@triton.jit
def _store(
    target: tl.tensor, exponent: tl.tensor, value: tl.tensor, d: tl.tensor, D: tl.constexpr, FP8: tl.constexpr
) -> None:
    if FP8:  # as in `to_fp8`
        power = tl.maximum((tl.max(tl.abs(value), 0).to(tl.int32, bitcast=True) >> 23) - 134, -126)
        value = value * ((127 - power) << 23).to(tl.float32, bitcast=True)
        # Round to fp8's grid here, so that the cast is exact: Triton's interpreter loses the carry when it rounds.
        grid = tl.maximum((tl.abs(value).to(tl.int32, bitcast=True) >> 23), 121)
        shift = (((grid + 20) << 23) | (1 << 22)).to(tl.float32, bitcast=True)
        value = (value + shift) - shift
        tl.store(exponent, power.to(tl.int8))
    tl.store(target + d, value.to(target.dtype.element_ty), d < D)


@triton.jit
def append_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    keys: tl.tensor, values: tl.tensor, exponents: tl.tensor, cursor: tl.tensor,
    q_row: int, q_head: int, k_row: int, k_head: int, v_row: int, v_head: int, table_row: int,
    slots: int, turn: int,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, ROTATED: tl.constexpr,
    STRIDE: tl.constexpr, FP8: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each query head and KV head of each row."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d = tl.arange(0, BLOCK_D)
    cos, sin = cos + row * table_row, sin + row * table_row
    token = tl.load(cursor)
    if head < H:
        query = _rotated(q + row * q_row + head * q_head, cos, sin, d, D, ROTATED)
        tl.store(out + (row * H + head) * D + d, query.to(out.dtype.element_ty), d < D)
    elif token % STRIDE == turn:
        kv = head - H
        place = (row * KV + kv) * slots + (token // STRIDE) % slots  # only a window ever wraps
        key = _rotated(k + row * k_row + kv * k_head, cos, sin, d, D, ROTATED)
        value = tl.load(v + row * v_row + kv * v_head + d, d < D, 0.0).to(tl.float32)
        _store(keys + place * D, exponents + place, key, d, D, FP8)
        _store(values + place * D, exponents + tl.num_programs(0).to(tl.int64) * KV * slots + place, value, d, D, FP8)
