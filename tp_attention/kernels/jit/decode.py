"""The decode kernel: rotate and store one token a row, and attend over all stored tokens, split over the GPU.

Each KV head is read once for its whole group, and in a pool for all the rows that share its tokens. The plain twins are
`attention.cached.decode` and `attention.pooled`.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..chip import multiprocessors
from ..read_tables import NARROW, ReadTables
from .chain import chained, wait_for_previous
from .rotary import load_rotated

MAX_SPLITS = 512
PROGRAMS_PER_UNIT = 2  # for each multiprocessor
_TILE_BYTES = (
    1 << 14
)  # two stages of K and V then fit the 99 KiB of shared memory that the smallest chips have


def append_and_attend(
    q: Tensor, k: Tensor, v: Tensor, tables: tuple[Tensor, Tensor] | None, states: Tensor, exponents: Tensor | None,
    lengths: Tensor, turn: int, stride: int, padding: Tensor | None, scale: float, softcap: float | None,
    reads: ReadTables | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and log-sum-exp of q (B, H, 1, D), after k and v (B, KV, 1, D) have become token `lengths[row]`.

    q and k are first rotated by `tables`, cos and sin of (B or 1, 1, 1, rotated channels). `states` is
    (2, B or more, KV, slots, D), and holds every `stride`-th token from `turn` on, round and round. With `reads` it has
    one row, which all share, and they say where each finds its tokens.
    """
    (batch, heads, _, size), (_, _, kv_heads, slots, _) = q.shape, states.shape
    q, k, v = (x if x[0].is_contiguous() else x.contiguous() for x in (q, k, v))
    softcap = float(softcap) if softcap else None
    cos, sin = tables or (q[..., :0], q[..., :0])
    block_d = max(16, triton.next_power_of_2(size))
    tile_for = partial(_tile, block_d=block_d, stored_size=states.itemsize, query_size=q.itemsize)
    launches: list[tuple[tuple[int, int], int, Tensor | None]]
    if (
        reads is None
    ):  # the grid cannot depend on the length, so it fills the GPU, and each program finds its own span
        width = max(NARROW, triton.next_power_of_2(heads // kv_heads))
        splits = PROGRAMS_PER_UNIT * multiprocessors(q.device) // (batch * kv_heads)
        splits = max(1, min(splits, triton.cdiv(slots, tile_for(width)["BLOCK_K"]), MAX_SPLITS))
        parts = batch * splits
        launches = [((batch * kv_heads, splits), width, None)]
    else:
        launches = [
            ((kv_heads, len(x) // 8), width, x)
            for x, width in zip(reads.pieces, reads.widths, strict=True)
        ]
        splits, parts = reads.usual_parts, reads.parts
    outs, lses = (q.new_empty(parts, heads, *rest, dtype=torch.float32) for rest in ((size,), ()))
    padding, firsts = (
        None if padding is None else padding.contiguous().view(torch.uint8),
        reads and reads.firsts,
    )
    for grid, width, pieces in launches:
        split_kernel[grid](
            q, k, v, cos, sin, *states, *((q, q) if exponents is None else exponents),
            padding, lengths, pieces, firsts, outs, lses,
            *(x.stride(0) * (len(x) > 1) for x in (q, k, v, cos)), 0 if padding is None else padding.stride(0),
            slots, turn, scale, softcap, reads.window if reads else None,
            KV=kv_heads, GROUP=heads // kv_heads, D=size, ROTATED=cos.shape[3], STRIDE=stride,
            BLOCK_G=width, BLOCK_D=block_d, FP8=exponents is not None, **tile_for(width), **chained(q),
        )  # fmt: skip
    out = q.new_empty(q.shape, dtype=q.dtype if stride == 1 else torch.float32)
    lse, block_s = lses.new_empty(batch, heads, 1), min(MAX_SPLITS, triton.next_power_of_2(splits))
    channels = min(block_d, max(8, 2048 // block_s))
    merge_kernel[batch, heads, triton.cdiv(size, channels)](
        outs,
        lses,
        firsts,
        out,
        lse,
        splits,
        D=size,
        BLOCK_S=block_s,
        BLOCK_D=channels,
        **chained(q),
    )
    return out, lse


def _tile(width: int, block_d: int, stored_size: int, query_size: int) -> dict[str, int]:
    """For `width` query heads. K and V pass through shared memory as they are stored, and in the queries' dtype."""
    is_wide = width > NARROW
    key_bytes = block_d * max(stored_size, query_size)
    keys = min(64 if is_wide else 128, _TILE_BYTES // key_bytes)
    keys = max(16, keys)  # the least that a product takes
    return {
        "BLOCK_K": keys,
        "num_warps": 8 if is_wide or query_size > 2 else 4,  # fewer would spill registers
        "num_stages": 3 if keys * key_bytes <= _TILE_BYTES else 2,
    }


@triton.jit
def _two_to(power: tl.tensor) -> tl.tensor:
    return ((127 + power) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _store(
    value: tl.tensor, target: tl.tensor, exponent: tl.tensor, D: tl.constexpr, FP8: tl.constexpr
) -> None:
    value, d = value.to(tl.float32), tl.arange(0, value.shape[1])[None, :]
    if FP8:  # as in `to_fp8`
        power = tl.maximum((tl.max(tl.abs(value)).to(tl.int32, bitcast=True) >> 23) - 134, -126)
        value = value * _two_to(-power)
        # Round to fp8's grid here, so that the cast is exact: Triton's interpreter loses the carry when it rounds.
        grid = tl.maximum((tl.abs(value).to(tl.int32, bitcast=True) >> 23), 121)
        shift = (((grid + 20) << 23) | (1 << 22)).to(tl.float32, bitcast=True)
        value = (value + shift) - shift
        tl.store(exponent, power.to(tl.int8))
    tl.store(target + d, value.to(target.dtype.element_ty), d < D)


@triton.jit(do_not_specialize=["padding_row", "slots", "turn", "window"])
def split_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_exponents: tl.tensor, value_exponents: tl.tensor, padding: tl.tensor, lengths: tl.tensor,
    pieces: tl.tensor, firsts: tl.tensor, outs: tl.tensor, lses: tl.tensor,
    q_row: int, k_row: int, v_row: int, table_row: int, padding_row: int, slots: int, turn: int, scale: float,
    softcap: float | None, window: int | None,
    KV: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr, STRIDE: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr, FP8: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each span of slots of each KV head of a row, or of several rows: an online softmax."""
    head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    g, d = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    if pieces is None:
        row, kv, splits = head // KV, head % KV, tl.num_programs(1)
        past = tl.load(lengths + row)  # set before the projections ran
        written = (past + STRIDE - turn) // STRIDE  # more than `slots` once a window has wrapped
        filled = tl.minimum(written, slots)
        span = tl.cdiv(tl.cdiv(filled, splits), BLOCK_K) * BLOCK_K
        first, stop, newest = (
            split * span,
            tl.minimum(filled, (split + 1) * span),
            past // STRIDE % slots,
        )
        rows, in_rows, part, tables = row, g < GROUP, row * splits + split, row * table_row
    else:
        line, kv = pieces + 8 * split, head
        row, count, first = tl.load(line).to(tl.int64), tl.load(line + 1), tl.load(line + 2)
        if count == 0:
            wait_for_previous(CHAINED)
            return
        rows, in_rows = row + tl.minimum(g // GROUP, count - 1), g < count * GROUP
        pasts = tl.load(lengths + rows).to(tl.int32) + tl.load(
            line + 4
        )  # where the new tokens would go in this run
        past = tl.max(pasts)
        stop, newest = (
            tl.minimum(tl.load(line + 3), (past + STRIDE - turn) // STRIDE),
            past // STRIDE,
        )
        part, tables = (
            tl.load(firsts + rows).to(tl.int64) + tl.load(line + 5),
            (rows * table_row)[:, None],
        )

    member = kv * GROUP + g % GROUP
    wait_for_previous(CHAINED)
    query = load_rotated(
        q + rows * q_row + member * D, in_rows, cos + tables, sin + tables, 1.0, D, ROTATED, BLOCK_D
    )
    cos, sin = cos + row * table_row, sin + row * table_row
    if (
        (past % STRIDE == turn) & (newest >= first) & (newest < stop)
    ):  # no other program reads that slot
        target, one = head * slots + newest, tl.arange(0, 1)
        new_key = load_rotated(
            k + row * k_row + kv * D + one, one == 0, cos, sin, 1.0, D, ROTATED, BLOCK_D
        )
        new_value = load_rotated(
            v + row * v_row + kv * D + one, one == 0, cos, sin, 1.0, D, 0, BLOCK_D
        )
        _store(new_key, keys + target * D, key_exponents + target, D, FP8)
        _store(new_value, values + target * D, value_exponents + target, D, FP8)
    tl.debug_barrier()  # this program's other threads do

    if (
        FP8 and query.dtype == tl.bfloat16
    ):  # fp8 widens to float16 in one instruction; q is scaled into its range
        power = tl.maximum(
            (tl.max(tl.abs(query.to(tl.float32))).to(tl.int32, bitcast=True) >> 23) - 141, -126
        )
        query = (query.to(tl.float32) * _two_to(-power)).to(tl.float16)
        scale *= _two_to(power)
    peak = tl.full(
        [BLOCK_G], -1e30, tl.float32
    )  # finite, so that a span of nothing but padding gives no NaN
    total = tl.zeros([BLOCK_G], tl.float32)
    out = tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    for start in range(first, stop, BLOCK_K):
        slot = start + tl.arange(0, BLOCK_K)
        seen = slot < stop
        place = head * slots + slot
        tile, in_tile = place[:, None] * D + d[None, :], seen[:, None] & (d[None, :] < D)
        key = tl.load(keys + tile, in_tile, 0.0).to(query.dtype)
        value = tl.load(values + tile, in_tile, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if FP8:
            scores *= _two_to(tl.load(key_exponents + place, seen, 0).to(tl.int32))[None, :]
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
        if padding is not None:
            token = (slot + (written - 1 - slot) // slots * slots) * STRIDE + turn
            seen = seen & (tl.load(padding + row * padding_row + token, seen, 0) != 0)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        if window is not None:
            scores = tl.where(
                (slot * STRIDE + turn)[None, :] > pasts[:, None] - window, scores, float("-inf")
            )
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if FP8:  # scale the weights, not V, and relative to the tile's largest, so that float16 keeps their digits
            powers = tl.load(value_exponents + place, seen, -126).to(tl.float32)
            top = tl.max(powers, 0)
            weights *= tl.exp2(powers - top)[None, :]
            out = out * decay[:, None] + tl.dot(
                weights.to(query.dtype), value, input_precision="ieee"
            ) * tl.exp2(top)
        else:
            out = tl.dot(
                weights.to(query.dtype), value, out * decay[:, None], input_precision="ieee"
            )

    result, divisor = part * (KV * GROUP) + member, tl.maximum(total, 1e-30)
    tl.store(
        outs + result[:, None] * D + d[None, :],
        out / divisor[:, None],
        in_rows[:, None] & (d[None, :] < D),
    )
    tl.store(lses + result, tl.where(total > 0, peak + tl.log(divisor), float("-inf")), in_rows)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    outs: tl.tensor, lses: tl.tensor, firsts: tl.tensor, out: tl.tensor, lse: tl.tensor, splits: int,
    D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of channels of each query head of each row: merge the spans by log-sum-exp."""
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    d = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    if firsts is None:
        first, stop = row * splits, (row + 1) * splits
    else:
        first, stop = tl.load(firsts + row), tl.load(firsts + row + 1)
    wait_for_previous(CHAINED)
    peak, total, result = (
        tl.full([], -1e30, tl.float32),
        tl.full([], 0.0, tl.float32),
        tl.zeros([BLOCK_D], tl.float32),
    )
    for start in range(first, stop, BLOCK_S):
        s = start + tl.arange(0, BLOCK_S)
        at = s.to(tl.int64) * heads + head
        parts = tl.load(
            outs + at[:, None] * D + d[None, :], (s[:, None] < stop) & (d[None, :] < D), 0.0
        )
        sums = tl.load(lses + at, s < stop, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(sums, 0))
        weights, decay = tl.exp(sums - new_peak), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 0)
        result = result * decay + tl.sum(parts * weights[:, None], 0)
    own, divisor = row.to(tl.int64) * heads + head, tl.maximum(total, 1e-30)
    tl.store(out + own * D + d, (result / divisor).to(out.dtype.element_ty), d < D)
    tl.store(lse + own, tl.where(total > 0, peak + tl.log(divisor), float("-inf")))
