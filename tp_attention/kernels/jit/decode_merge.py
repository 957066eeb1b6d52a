"""The second kernel of a decode step: merge each query's partial results by their log-sum-exp."""

import triton
import triton.language as tl

from .chain import wait_for_previous


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    partial_out: tl.tensor,  # (partial results, H, HEAD_SIZE)
    partial_lse: tl.tensor,  # (partial results, H)
    first_partials: tl.tensor,  # (B + 1,), where each row's partial results begin; only in a pool
    out: tl.tensor,  # (B, H, HEAD_SIZE)
    lse: tl.tensor,  # (B, H)
    splits: int,  # in a cache, how many partial results each row has
    HEAD_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Write `out` and `lse` from the results of `split_kernel`.

    The grid is (B, H, blocks of channels). One program merges `BLOCK_D` channels of one head of one
    row, `BLOCK_SPLITS` partial results at a time. That is an online softmax whose scores are the
    partial log-sum-exps.
    """
    row = tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    channels = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    if first_partials is None:
        first_partial = row * splits
        stop_partial = (row + 1) * splits
    else:
        first_partial = tl.load(first_partials + row)
        stop_partial = tl.load(first_partials + row + 1)
    wait_for_previous(CHAINED)

    # The maximum starts finite, so that a fully masked query gives no NaN.
    max_lse = tl.full([], -1e30, tl.float32)
    weight_sum = tl.full([], 0.0, tl.float32)
    weighted_outs = tl.zeros([BLOCK_D], tl.float32)
    for tile_start in range(first_partial, stop_partial, BLOCK_SPLITS):
        partials = tile_start + tl.arange(0, BLOCK_SPLITS)
        results = partials.to(tl.int64) * heads + head
        pointers = partial_out + results[:, None] * HEAD_SIZE + channels[None, :]
        is_inside = (partials[:, None] < stop_partial) & (channels[None, :] < HEAD_SIZE)
        outs = tl.load(pointers, mask=is_inside, other=0.0)  # (BLOCK_SPLITS, BLOCK_D)
        lses = tl.load(partial_lse + results, mask=partials < stop_partial, other=float("-inf"))

        new_max = tl.maximum(max_lse, tl.max(lses, 0))
        weights = tl.exp(lses - new_max)  # (BLOCK_SPLITS,)
        decay = tl.exp(max_lse - new_max)
        max_lse = new_max
        weight_sum = weight_sum * decay + tl.sum(weights, 0)
        weighted_outs = weighted_outs * decay + tl.sum(outs * weights[:, None], 0)

    query = row.to(tl.int64) * heads + head
    divisor = tl.maximum(weight_sum, 1e-30)
    out_pointers = out + query * HEAD_SIZE + channels
    merged_out = (weighted_outs / divisor).to(out.dtype.element_ty)
    tl.store(out_pointers, merged_out, mask=channels < HEAD_SIZE)
    merged_lse = tl.where(weight_sum > 0, max_lse + tl.log(divisor), float("-inf"))
    tl.store(lse + query, merged_lse)
