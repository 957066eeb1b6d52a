"""A decode step of attention: rotate and store one token a row, and attend over all stored tokens.

The stored tokens are split over the whole GPU (`decode_split.py`), and the splits' partial results
are then merged (`decode_merge.py`). Each KV head is read once for its whole group, and in a pool
once for all the rows that share its tokens. The plain twins are in `attention.cached` and
`attention.pooled`.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..chip import multiprocessors
from ..read_tables import NARROW, PROGRAMS_PER_MULTIPROCESSOR, ReadTables, query_groups
from . import MIN_DOT_SIZE, dot_size
from .chain import chain_options
from .decode_merge import merge_kernel
from .decode_split import split_kernel

MAX_SPLITS = 512
# Two stages of K and V then fit the 99 KiB of shared memory that the smallest chips have.
_TILE_BYTES = 1 << 14
_WIDEST_FOR_FOUR_WARPS = 256
_MERGE_TILE_ELEMENTS = 2048
_MIN_MERGE_CHANNELS = 8


class _Tile(NamedTuple):
    """How a program of `split_kernel` walks over its slots."""

    block_k: int  # the slots that it takes at a time
    warps: int
    stages: int


@dataclass
class _Plan:
    """How a step's work is split."""

    grid: tuple[int, int]  # of `split_kernel`
    block_q: int  # the queries that a program has room for
    splits: int  # a row's partial results; in a pool this is only the usual number
    partials: int  # room for those of all rows
    first_partials: Tensor | None = None  # in a pool, where those of each row begin
    tasks: Tensor | None = None  # in a pool


def append_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: tuple[Tensor, Tensor] | None,
    states: Tensor,
    exponents: Tensor | None,
    lengths: Tensor,
    turn: int,
    stride: int,
    padding: Tensor | None,
    scale: float,
    softcap: float | None,
    reads: ReadTables | None = None,
) -> tuple[Tensor, Tensor]:
    """Store k and v as token `lengths[row]` of each row, and attend q over this rank's tokens.

    Args:
        q: (B, H, 1, D).
        k: (B, KV, 1, D).
        v: (B, KV, 1, D). For a latent it has fewer channels, which are the first of k's.
        tables: The cos and sin that q and k are first rotated by, (B or 1, 1, 1, rotated channels).
        states: The stored K and V, (2, B or more, KV, slots, D). When the slots are full, a new
            token replaces the oldest. A pool has one row, which all sequences share. Latents are
            stored as K alone, so that the first dimension is 1.
        exponents: (2, rows of `states`, KV, slots), if the states are in fp8.
        lengths: How many tokens each row had before this step. They are read on the device.
        turn: The first token that this rank stores.
        stride: The distance between this rank's tokens.
        padding: (B, tokens), False for padding. A pool has none.
        scale: The factor of the scores.
        softcap: The bound that tanh squeezes the scores into.
        reads: In a pool, where each row finds its tokens.

    Returns:
        The output, (B, H, 1, v's size), and the log-sum-exp, (B, H, 1). With a `stride` above 1 the
        output is in float32, since it has yet to be merged with those of the other ranks.
    """
    _, heads, _, head_size = q.shape
    value_size = v.shape[3]
    slot_count = states.shape[3]
    kv_heads = query_groups(heads, states)
    q = _with_contiguous_rows(q)
    k = _with_contiguous_rows(k)
    v = _with_contiguous_rows(v)
    stored_k = states[0]
    stored_v = states[-1]
    softcap = float(softcap) if softcap else None

    # Without tables or exponents, q stands in for pointers that the kernel never follows.
    if tables is None:
        cos = sin = q[..., :0]
    else:
        cos, sin = tables
    if exponents is None:
        k_exponents = v_exponents = q
    else:
        k_exponents = exponents[0]
        v_exponents = exponents[-1]
    padding_stride = 0
    if padding is not None:
        padding = padding.contiguous().view(torch.uint8)
        padding_stride = padding.stride(0)

    block_d = dot_size(value_size)
    block_tail = dot_size(head_size - value_size) if len(states) == 1 else 0
    if reads is None:
        plan = _plan_for_cache(q, states, kv_heads, block_d)
        window = None
    else:
        plan = _plan_for_pool(reads, kv_heads)
        window = reads.window
    partial_out = q.new_empty(plan.partials, heads, value_size, dtype=torch.float32)
    partial_lse = q.new_empty(plan.partials, heads, dtype=torch.float32)
    chaining = chain_options(q)

    tile = _tile(plan.block_q, block_d, states.itemsize, q.itemsize)
    split_kernel[plan.grid](
        q=q,
        k=k,
        v=v,
        cos=cos,
        sin=sin,
        stored_k=stored_k,
        stored_v=stored_v,
        k_exponents=k_exponents,
        v_exponents=v_exponents,
        padding=padding,
        lengths=lengths,
        tasks=plan.tasks,
        first_partials=plan.first_partials,
        partial_out=partial_out,
        partial_lse=partial_lse,
        q_stride=_row_stride(q),
        k_stride=_row_stride(k),
        v_stride=_row_stride(v),
        table_stride=_row_stride(cos),
        padding_stride=padding_stride,
        slot_count=slot_count,
        turn=turn,
        scale=scale,
        softcap=softcap,
        window=window,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_SIZE=head_size,
        VALUE_SIZE=value_size,
        ROTATED=cos.shape[3],
        STRIDE=stride,
        BLOCK_Q=plan.block_q,
        BLOCK_K=tile.block_k,
        BLOCK_D=block_d,
        BLOCK_TAIL=block_tail,
        BLOCK_VECTOR=dot_size(head_size),
        FP8=exponents is not None,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **chaining,
    )

    out_dtype = q.dtype if stride == 1 else torch.float32
    out = q.new_empty(*q.shape[:3], value_size, dtype=out_dtype)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    block_splits, block_channels = _merge_tile(plan.splits, block_d)
    merge_grid = (len(q), heads, triton.cdiv(value_size, block_channels))
    merge_kernel[merge_grid](
        partial_out=partial_out,
        partial_lse=partial_lse,
        first_partials=plan.first_partials,
        out=out,
        lse=lse,
        splits=plan.splits,
        HEAD_SIZE=value_size,
        BLOCK_SPLITS=block_splits,
        BLOCK_D=block_channels,
        **chaining,
    )
    return out, lse


def _plan_for_cache(q: Tensor, states: Tensor, kv_heads: int, block_d: int) -> _Plan:
    """Make as many splits as fill the GPU.

    A CUDA graph's grid cannot depend on the length, so each program finds its own slots.
    """
    batch, heads, _, _ = q.shape
    slot_count = states.shape[3]
    block_q = max(NARROW, triton.next_power_of_2(heads // kv_heads))
    tile = _tile(block_q, block_d, states.itemsize, q.itemsize)
    programs = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(q.device)
    splits_to_fill_gpu = programs // (batch * kv_heads)
    tile_count = triton.cdiv(slot_count, tile.block_k)
    splits = max(1, min(splits_to_fill_gpu, tile_count, MAX_SPLITS))
    grid = batch * kv_heads, splits
    return _Plan(grid=grid, block_q=block_q, splits=splits, partials=batch * splits)


def _plan_for_pool(reads: ReadTables, kv_heads: int) -> _Plan:
    """Make a program for each task and KV head."""
    return _Plan(
        grid=(kv_heads, reads.capacity),
        block_q=reads.block_q,
        tasks=reads.tasks,
        splits=reads.usual_splits,
        partials=reads.max_partials,
        first_partials=reads.first_partials,
    )


@cache
def _tile(block_q: int, block_d: int, stored_itemsize: int, query_itemsize: int) -> _Tile:
    """Choose the tile of `split_kernel`, so that it fits shared memory and the registers."""
    # K and V pass through shared memory as they are stored, and in the queries' dtype.
    key_bytes = block_d * max(stored_itemsize, query_itemsize)
    is_wide = block_q > NARROW
    most_keys = 64 if is_wide else 128
    block_k = max(MIN_DOT_SIZE, min(most_keys, _TILE_BYTES // key_bytes))
    needs_registers = is_wide or query_itemsize > 2 or block_d > _WIDEST_FOR_FOUR_WARPS
    warps = 8 if needs_registers else 4
    stages = 3 if block_k * key_bytes <= _TILE_BYTES else 2
    return _Tile(block_k, warps, stages)


@cache
def _merge_tile(splits: int, block_d: int) -> tuple[int, int]:
    """Choose how many partial results and channels a program of `merge_kernel` takes at a time."""
    block_splits = min(MAX_SPLITS, triton.next_power_of_2(splits))
    channels = max(_MIN_MERGE_CHANNELS, _MERGE_TILE_ELEMENTS // block_splits)
    return block_splits, min(block_d, channels)


def _with_contiguous_rows(x: Tensor) -> Tensor:
    """The rows may lie apart, as they do in the output of a fused projection."""
    if x[0].is_contiguous():
        return x
    return x.contiguous()


def _row_stride(x: Tensor) -> int:
    """A single row serves the whole batch."""
    if len(x) == 1:
        return 0
    return x.stride(0)
