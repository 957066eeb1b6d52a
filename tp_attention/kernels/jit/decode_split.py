"""The first kernel of a decode step: store the new token, and attend over one split of the slots.

It serves two kinds of store. In a cache, each row of the batch has its own slots, and a program
works out its split from the row's length. In a pool, all rows share one run of slots, and a
program reads its `Task` from a table, so that it can serve several rows that share tokens.

Under latent attention one vector is stored for all heads. Its first channels are the value, and
all of it is the key. So a tile of values serves as keys too, and only a short *tail* is read apart.
"""

import triton
import triton.language as tl

from ..read_tables import Task
from .chain import wait_for_previous
from .fp8 import (
    FLOAT16_TOP_EXPONENT,
    FP8_TOP_EXPONENT,
    MIN_EXPONENT,
    round_to_fp8,
    scaling_exponent,
    two_to,
)
from .rotary import load_rotated

# The columns of a table of tasks.
_TASK_SIZE = tl.constexpr(len(Task._fields))
_FIRST_ROW = tl.constexpr(Task._fields.index("first_row"))
_ROW_COUNT = tl.constexpr(Task._fields.index("row_count"))
_FIRST_SLOT = tl.constexpr(Task._fields.index("first_slot"))
_STOP_SLOT = tl.constexpr(Task._fields.index("stop_slot"))
_SHIFT = tl.constexpr(Task._fields.index("shift"))
_SPLIT = tl.constexpr(Task._fields.index("split"))


@triton.jit(do_not_specialize=["padding_stride", "slot_count", "turn", "window"])
def split_kernel(
    q: tl.tensor,  # (B, H, HEAD_SIZE), not yet rotated
    k: tl.tensor,  # (B, KV_HEADS, HEAD_SIZE), of the new tokens, not yet rotated
    v: tl.tensor,
    cos: tl.tensor,  # (B, ROTATED)
    sin: tl.tensor,
    stored_k: tl.tensor,  # (B, or 1 in a pool; KV_HEADS, slot_count, HEAD_SIZE)
    stored_v: tl.tensor,
    k_exponents: tl.tensor,  # if FP8, one for each vector of stored_k
    v_exponents: tl.tensor,
    padding: tl.tensor,  # (B, tokens), 0 for padding, or None; only in a cache
    lengths: tl.tensor,  # (B,), the tokens before the new one
    tasks: tl.tensor,  # (tasks, _TASK_SIZE) in a pool, and None in a cache
    first_partials: tl.tensor,  # (B + 1,), where each row's partial results begin; only in a pool
    partial_out: tl.tensor,  # (partial results, H, VALUE_SIZE)
    partial_lse: tl.tensor,  # (partial results, H)
    q_stride: int,  # between rows, as are the next four
    k_stride: int,
    v_stride: int,
    table_stride: int,
    padding_stride: int,
    slot_count: int,
    turn: int,  # this rank stores the tokens turn, turn + STRIDE, ...
    scale: float,
    softcap: float | None,
    window: int | None,  # only in a pool: a cache stores no more than its window
    KV_HEADS: tl.constexpr,  # with a latent, the groups of queries that each read it
    GROUP: tl.constexpr,  # H / KV_HEADS
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,  # less than HEAD_SIZE only for a latent
    ROTATED: tl.constexpr,  # how many channels are rotated
    STRIDE: tl.constexpr,  # over how many ranks the tokens are spread
    BLOCK_Q: tl.constexpr,  # room for the queries: GROUP of them for each row
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,  # VALUE_SIZE, rounded up to a power of two
    BLOCK_TAIL: tl.constexpr,  # likewise for a latent's other channels, and else 0
    BLOCK_VECTOR: tl.constexpr,  # likewise for HEAD_SIZE
    FP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Write the new token to the store, and one partial result for each query and split.

    The grid is (B × KV_HEADS, splits) for a cache, and (KV_HEADS, tasks) for a pool. One program
    attends all queries of one KV head over one split of its slots, `BLOCK_K` slots at a time, with
    an online softmax. If the new token's slot lies in the split, the program stores it first.
    """
    stored_head = tl.program_id(0).to(tl.int64)  # counted through all rows of the store
    split = tl.program_id(1)
    queries = tl.arange(0, BLOCK_Q)
    channels = tl.arange(0, BLOCK_D)

    # 1. Find this program's rows and slots. The lengths were set before the projections ran, so
    # this need not wait for the previous kernel.
    if tasks is None:
        row = stored_head // KV_HEADS
        kv_head = stored_head % KV_HEADS
        splits = tl.num_programs(1)
        new_token = tl.load(lengths + row)
        written = (new_token + STRIDE - turn) // STRIDE  # this rank's tokens, with the new one
        filled = tl.minimum(written, slot_count)  # fewer, once a window has wrapped
        split_size = tl.cdiv(tl.cdiv(filled, splits), BLOCK_K) * BLOCK_K
        first_slot = split * split_size
        stop_slot = tl.minimum(filled, (split + 1) * split_size)
        new_slot = new_token // STRIDE % slot_count
        query_rows = row
        is_query = queries < GROUP
        partials = row * splits + split
        table_offsets = row * table_stride
    else:
        task = tasks + split * _TASK_SIZE
        kv_head = stored_head
        row = tl.load(task + _FIRST_ROW).to(tl.int64)
        row_count = tl.load(task + _ROW_COUNT)
        first_slot = tl.load(task + _FIRST_SLOT)
        if row_count == 0:  # the table has room for more tasks than this step has
            wait_for_previous(CHAINED)
            return
        query_rows = row + tl.minimum(queries // GROUP, row_count - 1)  # (BLOCK_Q,)
        is_query = queries < row_count * GROUP
        # Where each row's new token would go, if this run of the pool went on that far.
        query_places = tl.load(lengths + query_rows).to(tl.int32) + tl.load(task + _SHIFT)
        new_token = tl.max(query_places)
        stop_slot = tl.load(task + _STOP_SLOT)
        stop_slot = tl.minimum(stop_slot, (new_token + STRIDE - turn) // STRIDE)
        new_slot = new_token // STRIDE
        partials = tl.load(first_partials + query_rows).to(tl.int64) + tl.load(task + _SPLIT)
        table_offsets = (query_rows * table_stride)[:, None]
    query_heads = kv_head * GROUP + queries % GROUP  # (BLOCK_Q,)
    if BLOCK_TAIL > 0:
        stored_head //= KV_HEADS

    # 2. Read and rotate the queries.
    wait_for_previous(CHAINED)
    query_starts = q + query_rows * q_stride + query_heads * HEAD_SIZE
    q_tile = load_rotated(  # (BLOCK_Q, BLOCK_D)
        vectors=query_starts,
        is_vector=is_query,
        cos=cos + table_offsets,
        sin=sin + table_offsets,
        sign=1.0,
        HEAD_SIZE=VALUE_SIZE,
        ROTATED=ROTATED,
        BLOCK_D=BLOCK_D,
    )
    if BLOCK_TAIL > 0:
        tail = VALUE_SIZE + tl.arange(0, BLOCK_TAIL)[None, :]
        is_tail = tail < HEAD_SIZE
        q_tail = tl.load(query_starts[:, None] + tail, mask=is_query[:, None] & is_tail, other=0.0)
        tail_scale = scale

    # 3. Store the new token, if it is this rank's and this program's.
    row_cos = cos + row * table_stride
    row_sin = sin + row * table_stride
    if (new_token % STRIDE == turn) & (new_slot >= first_slot) & (new_slot < stop_slot):
        new_vector = stored_head * slot_count + new_slot
        if BLOCK_TAIL > 0:
            whole = tl.arange(0, BLOCK_VECTOR)[None, :]
            latent = tl.load(k + row * k_stride + whole, mask=whole < HEAD_SIZE, other=0.0)
            _store(latent, stored_k, k_exponents, new_vector, HEAD_SIZE=HEAD_SIZE, FP8=FP8)
        else:
            single = tl.arange(0, 1)  # `load_rotated` takes a block of vectors
            new_k = load_rotated(  # (1, BLOCK_D)
                vectors=k + row * k_stride + kv_head * HEAD_SIZE + single,
                is_vector=single == 0,
                cos=row_cos,
                sin=row_sin,
                sign=1.0,
                HEAD_SIZE=HEAD_SIZE,
                ROTATED=ROTATED,
                BLOCK_D=BLOCK_D,
            )
            new_v = load_rotated(
                vectors=v + row * v_stride + kv_head * HEAD_SIZE + single,
                is_vector=single == 0,
                cos=row_cos,
                sin=row_sin,
                sign=1.0,
                HEAD_SIZE=HEAD_SIZE,
                ROTATED=0,
                BLOCK_D=BLOCK_D,
            )
            _store(new_k, stored_k, k_exponents, new_vector, HEAD_SIZE=HEAD_SIZE, FP8=FP8)
            _store(new_v, stored_v, v_exponents, new_vector, HEAD_SIZE=HEAD_SIZE, FP8=FP8)
    # This program's other threads read that slot. Another program does so only for a latent, and
    # has then stored the same values itself.
    tl.debug_barrier()

    # 4. Attend over the split.
    if FP8 and q_tile.dtype == tl.bfloat16:
        # fp8 widens to float16 in one instruction, so q is scaled into float16's range.
        wide_q = q_tile.to(tl.float32)
        q_exponent = scaling_exponent(wide_q, FLOAT16_TOP_EXPONENT)
        q_tile = (wide_q * two_to(-q_exponent)).to(tl.float16)
        scale *= two_to(q_exponent)
    # The maximum starts finite, so that a split of nothing but padding gives no NaN.
    max_score = tl.full([BLOCK_Q], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_Q], tl.float32)
    weighted_values = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for tile_start in range(first_slot, stop_slot, BLOCK_K):
        slots = tile_start + tl.arange(0, BLOCK_K)
        is_seen = slots < stop_slot
        vectors = stored_head * slot_count + slots
        offsets = vectors[:, None] * HEAD_SIZE + channels[None, :]  # (BLOCK_K, BLOCK_D)
        is_inside = is_seen[:, None] & (channels[None, :] < VALUE_SIZE)
        k_tile = tl.load(stored_k + offsets, mask=is_inside, other=0.0).to(q_tile.dtype)
        if BLOCK_TAIL > 0:
            v_tile = k_tile
        else:
            v_tile = tl.load(stored_v + offsets, mask=is_inside, other=0.0).to(q_tile.dtype)

        scores = tl.dot(q_tile, k_tile.T, input_precision="ieee") * scale  # (BLOCK_Q, BLOCK_K)
        if BLOCK_TAIL > 0:
            tails = stored_k + vectors[:, None] * HEAD_SIZE + tail  # (BLOCK_K, BLOCK_TAIL)
            k_tail = tl.load(tails, mask=is_seen[:, None] & is_tail, other=0.0).to(q_tail.dtype)
            scores += tl.dot(q_tail, k_tail.T, input_precision="ieee") * tail_scale
        if FP8:
            key_exponents = tl.load(k_exponents + vectors, mask=is_seen, other=0)
            scores *= two_to(key_exponents.to(tl.int32))[None, :]
        if softcap is not None:  # tanh(x) = 2 × sigmoid(2x) - 1
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
        if padding is not None:
            laps = (written - 1 - slots) // slot_count  # how often each slot was overwritten
            tokens = (slots + laps * slot_count) * STRIDE + turn
            is_real = tl.load(padding + row * padding_stride + tokens, mask=is_seen, other=0) != 0
            is_seen = is_seen & is_real
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        if window is not None:
            key_places = slots * STRIDE + turn
            in_window = key_places[None, :] > query_places[:, None] - window
            scores = tl.where(in_window, scores, float("-inf"))

        # The sums so far are relative to the old maximum, so they decay as it grows.
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        decay = tl.exp(max_score - new_max)
        max_score = new_max
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        if FP8:
            # V's scales go onto the weights. They are taken relative to the tile's largest, so
            # that float16 keeps the weights' digits.
            value_exponents = tl.load(v_exponents + vectors, mask=is_seen, other=MIN_EXPONENT)
            value_exponents = value_exponents.to(tl.float32)
            top_exponent = tl.max(value_exponents, 0)
            weights *= tl.exp2(value_exponents - top_exponent)[None, :]
            decayed = weighted_values * decay[:, None]
            tile_values = tl.dot(weights.to(q_tile.dtype), v_tile, input_precision="ieee")
            weighted_values = decayed + tile_values * tl.exp2(top_exponent)
        else:
            weights = weights.to(q_tile.dtype)
            decayed = weighted_values * decay[:, None]
            weighted_values = tl.dot(weights, v_tile, acc=decayed, input_precision="ieee")

    # 5. Write the partial results. Those of a fully masked query are zeros and -inf.
    results = partials * (KV_HEADS * GROUP) + query_heads  # (BLOCK_Q,)
    divisor = tl.maximum(weight_sum, 1e-30)
    tl.store(
        partial_out + results[:, None] * VALUE_SIZE + channels[None, :],
        weighted_values / divisor[:, None],
        mask=is_query[:, None] & (channels[None, :] < VALUE_SIZE),
    )
    lse = tl.where(weight_sum > 0, max_score + tl.log(divisor), float("-inf"))
    tl.store(partial_lse + results, lse, mask=is_query)


@triton.jit
def _store(
    vector: tl.tensor,  # (1, BLOCK_D)
    stored: tl.tensor,
    exponents: tl.tensor,
    index: tl.tensor,  # of the vector in both
    HEAD_SIZE: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """Write one key or value in the store's dtype, and for fp8 also its exponent."""
    vector = vector.to(tl.float32)
    channels = tl.arange(0, vector.shape[1])[None, :]
    if FP8:
        exponent = scaling_exponent(vector, FP8_TOP_EXPONENT)
        vector = round_to_fp8(vector * two_to(-exponent))
        tl.store(exponents + index, exponent.to(tl.int8))
    pointers = stored + index * HEAD_SIZE + channels
    tl.store(pointers, vector.to(stored.dtype.element_ty), mask=channels < HEAD_SIZE)
