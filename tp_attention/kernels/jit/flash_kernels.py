"""The three flash kernels: forward, the gradient of q, and the gradients of k and v.

Their arguments have these shapes:

    q, out and their gradients    (B, H, Q, D), as tiles (see `flash_io.py`)
    k, v and their gradients      (B, KV, K, D), as tiles; `group` is H / KV
    key_spans                     (2, B, Q), the start and stop of the keys that each query sees
    query_spans                   (2, B, K), the start and stop of the queries that see each key
    bias                          (B, K), added to the scores, in base 2; or None
    lse, shift                    (B, H, Q), in float32

v and out may be narrower than q and k. In backward, `lse` is in base 2, and a score's gradient is
weight × (grad_out · value + shift), where shift = grad_lse - grad_out · out.

Each kernel's loop is compiled twice: for the inner steps, and for the edge steps, which need a
mask (see `flash_steps.py`).
"""

import triton
import triton.language as tl

from .flash_io import load_tile, store_tile
from .flash_steps import (
    LOG2_E,
    head_offset,
    load_bias,
    load_spans,
    mask_outside_spans,
    plan_steps,
    score_tile,
    step_start,
)


@triton.jit(do_not_specialize=["q_len", "k_len", "group"])
def forward_kernel(
    q: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_spans: tl.tensor,
    bias: tl.tensor,
    lse: tl.tensor,
    q_len: int,
    k_len: int,
    group: int,
    scale: float,
    softcap: float | None,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write `out` and `lse`.

    The grid is (blocks of queries, H, B). One program attends `BLOCK` queries of one head over the
    keys that they see, `STEP` keys at a time, with an online softmax.
    """
    # The last queries see the most keys, so they go first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK
    head = tl.program_id(1)
    queries = first_query + tl.arange(0, BLOCK)
    q_tile = load_tile(q, head, first_query, q_len)  # (BLOCK, D)
    starts, stops = load_spans(key_spans, queries, q_len)
    steps = plan_steps(starts, stops, STEP)

    V_WIDTH: tl.constexpr = v.block_shape[3] if isinstance(v, tl.tensor_descriptor) else v.width
    # The maximum starts finite, so that a fully masked query gives no NaN.
    max_score = tl.full([BLOCK], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK], tl.float32)
    weighted_values = tl.zeros([BLOCK, V_WIDTH], tl.float32)

    for IS_EDGE in tl.static_range(2):
        for index in range(steps.edge_count if IS_EDGE else steps.inner_count):
            first_key = step_start(steps, index, IS_EDGE, STEP)
            kv_head = head // group
            k_tile = load_tile(k, kv_head, first_key, k_len)  # (STEP, D)
            scores, _ = score_tile(q_tile, k_tile, scale, softcap)  # (BLOCK, STEP)
            keys = first_key + tl.arange(0, STEP)
            if bias is not None:
                scores += load_bias(bias, keys, k_len)[None, :]
            if IS_EDGE:
                scores = mask_outside_spans(scores, keys, starts, stops)

            # The sums so far are relative to the old maximum, so they decay as it grows.
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            decay = tl.exp2(max_score - new_max)
            max_score = new_max
            weight_sum = weight_sum * decay + tl.sum(weights, 1)
            weights = weights.to(q_tile.dtype)
            v_tile = load_tile(v, kv_head, first_key, k_len)  # (STEP, V_WIDTH)
            weighted_values = tl.dot(weights, v_tile, acc=weighted_values * decay[:, None])

    fully_masked = weight_sum == 0
    divisor = tl.where(fully_masked, 1.0, weight_sum)
    store_tile(out, first_query, q_len, weighted_values / divisor[:, None])
    natural_lse = (max_score + tl.log2(divisor)) / LOG2_E
    natural_lse = tl.where(fully_masked, float("-inf"), natural_lse)
    head_lse = lse + head_offset(head, tl.num_programs(1), q_len)
    tl.store(head_lse + queries, natural_lse, mask=queries < q_len)


@triton.jit(do_not_specialize=["q_len", "k_len", "group"])
def grad_q_kernel(
    q: tl.tensor,
    out: tl.tensor,
    grad_out: tl.tensor,
    grad_q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_spans: tl.tensor,
    bias: tl.tensor,
    lse: tl.tensor,
    shift: tl.tensor,
    q_len: int,
    k_len: int,
    group: int,
    scale: float,
    softcap: float | None,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write `grad_q`, and complete `shift`, which holds only grad_lse when the kernel starts.

    The grid is (blocks of queries, H, B). One program sums the gradient of `BLOCK` queries of one
    head over the keys that they see, `STEP` keys at a time.
    """
    # The last queries see the most keys, so they go first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK
    head = tl.program_id(1)
    queries = first_query + tl.arange(0, BLOCK)
    q_tile = load_tile(q, head, first_query, q_len)  # (BLOCK, D)
    grad_out_tile = load_tile(grad_out, head, first_query, q_len)  # (BLOCK, D)

    offsets = head_offset(head, tl.num_programs(1), q_len) + queries
    is_query = queries < q_len
    query_lse = tl.load(lse + offsets, mask=is_query, other=float("inf"))  # (BLOCK,)
    query_shift = tl.load(shift + offsets, mask=is_query, other=0.0)  # (BLOCK,)
    wide_grad_out = grad_out_tile.to(tl.float32)
    wide_out = load_tile(out, head, first_query, q_len).to(tl.float32)
    query_shift -= tl.sum(wide_grad_out * wide_out, 1)
    tl.debug_barrier()  # several threads read each entry, and all must have done so
    tl.store(shift + offsets, query_shift, mask=is_query)

    starts, stops = load_spans(key_spans, queries, q_len)
    steps = plan_steps(starts, stops, STEP)
    grad_q_tile = tl.zeros(q_tile.shape, tl.float32)
    for IS_EDGE in tl.static_range(2):
        for index in range(steps.edge_count if IS_EDGE else steps.inner_count):
            first_key = step_start(steps, index, IS_EDGE, STEP)
            kv_head = head // group
            k_tile = load_tile(k, kv_head, first_key, k_len)  # (STEP, D)
            v_tile = load_tile(v, kv_head, first_key, k_len)  # (STEP, D)
            scores, slope = score_tile(q_tile, k_tile, scale, softcap)  # (BLOCK, STEP)
            keys = first_key + tl.arange(0, STEP)
            if bias is not None:
                scores += load_bias(bias, keys, k_len)[None, :]
            if IS_EDGE:
                scores = mask_outside_spans(scores, keys, starts, stops)

            weights = tl.exp2(scores - query_lse[:, None])
            grad_weights = tl.dot(grad_out_tile, v_tile.T)
            grad_scores = weights * (grad_weights + query_shift[:, None]) * slope
            grad_q_tile = tl.dot(grad_scores.to(k_tile.dtype), k_tile, acc=grad_q_tile)

    store_tile(grad_q, first_query, q_len, grad_q_tile * scale)


@triton.jit(do_not_specialize=["k_len", "q_len", "group"])
def grad_kv_kernel(
    k: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    q: tl.tensor,
    grad_out: tl.tensor,
    query_spans: tl.tensor,
    bias: tl.tensor,
    lse: tl.tensor,
    shift: tl.tensor,
    k_len: int,
    q_len: int,
    group: int,
    scale: float,
    softcap: float | None,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write `grad_k` and `grad_v`, after `grad_q_kernel` has completed `shift`.

    The grid is (blocks of keys, KV, B). One program sums the gradients of `BLOCK` keys and values
    of one KV head over the queries that see them, `STEP` queries at a time, in every head of the
    group. Nothing is added atomically, so runs repeat bit for bit.
    """
    first_key = tl.program_id(0) * BLOCK
    kv_head = tl.program_id(1)
    keys = first_key + tl.arange(0, BLOCK)
    k_tile = load_tile(k, kv_head, first_key, k_len)  # (BLOCK, D)
    v_tile = load_tile(v, kv_head, first_key, k_len)  # (BLOCK, D)
    if bias is not None:
        key_bias = load_bias(bias, keys, k_len)  # (BLOCK,)

    starts, stops = load_spans(query_spans, keys, k_len)
    steps = plan_steps(starts, stops, STEP)
    grad_k_tile = tl.zeros(k_tile.shape, tl.float32)
    grad_v_tile = tl.zeros(v_tile.shape, tl.float32)
    for IS_EDGE in tl.static_range(2):
        step_count = steps.edge_count if IS_EDGE else steps.inner_count
        for index in range(step_count * group):  # each step, once for each head of the group
            first_query = step_start(steps, index // group, IS_EDGE, STEP)
            head = kv_head * group + index % group
            queries = first_query + tl.arange(0, STEP)
            q_tile = load_tile(q, head, first_query, q_len)  # (STEP, D)
            grad_out_tile = load_tile(grad_out, head, first_query, q_len)  # (STEP, D)
            offsets = head_offset(head, tl.num_programs(1) * group, q_len) + queries
            is_query = queries < q_len
            query_lse = tl.load(lse + offsets, mask=is_query, other=0.0)  # (STEP,)
            query_shift = tl.load(shift + offsets, mask=is_query, other=0.0)  # (STEP,)

            scores, slope = score_tile(k_tile, q_tile, scale, softcap)  # (BLOCK, STEP)
            if bias is not None:
                scores += key_bias[:, None]
            if IS_EDGE:
                scores = mask_outside_spans(scores, queries, starts, stops)

            weights = tl.exp2(scores - query_lse[None, :])
            grad_weights = tl.dot(v_tile, grad_out_tile.T)
            grad_scores = weights * (grad_weights + query_shift[None, :]) * slope
            grad_v_tile = tl.dot(weights.to(k_tile.dtype), grad_out_tile, acc=grad_v_tile)
            grad_k_tile = tl.dot(grad_scores.to(k_tile.dtype), q_tile, acc=grad_k_tile)

    store_tile(grad_k, first_key, k_len, grad_k_tile * scale)
    store_tile(grad_v, first_key, k_len, grad_v_tile)
