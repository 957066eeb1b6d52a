"""Decode attention that splits the stored tokens over the GPU and reads each KV head once for its whole group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..cache.layer import ShardedLayer
from ..core import Part, Scoring

MAX_SPLITS = 256


def attend_stored(layer: ShardedLayer, q: Tensor, scoring: Scoring, padding: Tensor | None, cursor: Tensor) -> Part:
    """q (B, H, 1, D) over this rank's share of the tokens up to and including `cursor`."""
    (batch, heads, _, size), (_, kv_heads, slots, _) = q.shape, layer.keys.shape
    block_d = max(16, triton.next_power_of_2(size))
    block_k = max(16, min(128, 16384 // (block_d * q.itemsize)))  # tiles of K and V that pipeline in shared memory
    # The grid cannot depend on the length, so it is sized to fill the GPU, and each program finds its own span.
    units = torch.cuda.get_device_properties(q.device).multi_processor_count if q.is_cuda else 8
    splits = max(1, min(2 * units // (batch * kv_heads), triton.cdiv(slots, block_k), MAX_SPLITS))
    outs = q.new_empty(batch, heads, splits, size, dtype=torch.float32)
    lses = q.new_empty(batch, heads, splits, dtype=torch.float32)
    padding = None if padding is None else padding.contiguous().view(torch.uint8)
    split_kernel[batch * kv_heads, splits](
        q.contiguous(), layer.keys, layer.values, q if layer.exponents is None else layer.exponents,
        q if padding is None else padding, cursor, outs, lses,
        0 if padding is None else padding.stride(0), slots, layer.turn, scoring.scale,
        KV=kv_heads, GROUP=heads // kv_heads, D=size, STRIDE=layer.stride, SOFTCAP=float(scoring.softcap or 0),
        BLOCK_G=max(16, triton.next_power_of_2(heads // kv_heads)), BLOCK_K=block_k, BLOCK_D=block_d,
        FP8=layer.exponents is not None, PADDED=padding is not None, num_warps=4, num_stages=3,
    )  # fmt: skip
    out = q.new_empty(q.shape, dtype=q.dtype if layer.stride == 1 else torch.float32)
    lse = lses.new_empty(batch, heads, 1)
    merge_kernel[batch * heads, triton.cdiv(size, 32)](
        outs, lses, out, lse, splits, D=size, BLOCK_S=triton.next_power_of_2(splits), BLOCK_D=32
    )
    return Part(out, lse)


@triton.jit
def split_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, exponents: tl.tensor, padding: tl.tensor, cursor: tl.tensor,
    outs: tl.tensor, lses: tl.tensor, padding_row: int, slots: int, turn: int, scale: float,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, STRIDE: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr, FP8: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each span of slots of each KV head of each row: an online softmax over the span."""
    head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    written = (tl.load(cursor) + STRIDE - turn) // STRIDE  # more than `slots` once a window has wrapped
    filled = tl.minimum(written, slots)
    span = tl.cdiv(tl.cdiv(filled, splits), BLOCK_K) * BLOCK_K
    stop = tl.minimum(filled, (split + 1) * span)

    g, d = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    in_group = (g[:, None] < GROUP) & (d[None, :] < D)
    query = tl.load(q + (head * GROUP + g[:, None]) * D + d[None, :], in_group, 0.0)
    peak = tl.full([BLOCK_G], -1e30, tl.float32)  # finite, so that a span of nothing but padding gives no NaN
    total = tl.zeros([BLOCK_G], tl.float32)
    out = tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    for start in range(split * span, stop, BLOCK_K):
        slot = start + tl.arange(0, BLOCK_K)
        seen = slot < stop
        place = head * slots + slot
        tile, in_tile = place[:, None] * D + d[None, :], seen[:, None] & (d[None, :] < D)
        key = tl.load(keys + tile, in_tile, 0.0).to(query.dtype)
        value = tl.load(values + tile, in_tile, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if FP8:
            scores *= tl.exp2(tl.load(exponents + place, seen, 0).to(tl.float32))[None, :]
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        if PADDED:
            token = (slot + (written - 1 - slot) // slots * slots) * STRIDE + turn
            seen = seen & (tl.load(padding + head // KV * padding_row + token, seen, 0) != 0)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if FP8:  # scale the weights, not V, and relative to the tile's largest, so that float16 keeps their digits
            powers = tl.load(exponents + tl.num_programs(0).to(tl.int64) * slots + place, seen, -126).to(tl.float32)
            top = tl.max(powers, 0)
            weights *= tl.exp2(powers - top)[None, :]
            out = out * decay[:, None] + tl.dot(weights.to(query.dtype), value, input_precision="ieee") * tl.exp2(top)
        else:
            out = tl.dot(weights.to(query.dtype), value, out * decay[:, None], input_precision="ieee")

    result, divisor = (head * GROUP + g) * splits + split, tl.maximum(total, 1e-30)
    tl.store(outs + result[:, None] * D + d[None, :], out / divisor[:, None], in_group)
    tl.store(lses + result, tl.where(total > 0, peak + tl.log(divisor), float("-inf")), g < GROUP)


@triton.jit
def merge_kernel(
    outs: tl.tensor, lses: tl.tensor, out: tl.tensor, lse: tl.tensor, splits: int,
    D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of channels of each query head of each row: merge the spans by log-sum-exp."""
    head = tl.program_id(0).to(tl.int64)
    s, d = tl.arange(0, BLOCK_S), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    parts = tl.load(outs + (head * splits + s[:, None]) * D + d[None, :], (s[:, None] < splits) & (d[None, :] < D), 0.0)
    sums = tl.load(lses + head * splits + s, s < splits, float("-inf"))
    peak = tl.maximum(tl.max(sums, 0), -1e30)
    weights = tl.exp(sums - peak)
    total = tl.sum(weights, 0)
    divisor = tl.maximum(total, 1e-30)
    tl.store(out + head * D + d, (tl.sum(parts * weights[:, None], 0) / divisor).to(out.dtype.element_ty), d < D)
    tl.store(lse + head, tl.where(total > 0, peak + tl.log(divisor), float("-inf")))
