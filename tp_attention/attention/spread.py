"""Attention over stored tokens that are spread over the ranks that share a KV head."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from ..cache.layer import Layer
from ..parallel.communication.collectives import concatenate, pad_to
from .core.parts import PartialAttention, merge

# From queries, and the numbers of their heads, to attention over the tokens that this rank stores.
OverOwnTokens = Callable[[Tensor, range], PartialAttention]


def across_ranks(q: Tensor, layer: Layer, over_own_tokens: OverOwnTokens) -> PartialAttention:
    """Return the attention of q over the tokens that all ranks store. All of them must call it.

    The queries go to the tokens and the results come back, so the size of the collectives does not
    depend on the length of the context.
    """
    heads = layer.heads
    if layer.stride == 1:
        return over_own_tokens(q, heads.q)
    if heads.kv_ranks.size > 1:
        part = _across_kv_ranks(q, layer, over_own_tokens)
    else:
        part = over_own_tokens(q, heads.q)
    if heads.cp.size == 1:
        return part
    # The ranks of a CP group have equal queries, so only the results travel.
    return _merge_packed(heads.cp.all_gather(_pack(part)))


def _across_kv_ranks(q: Tensor, layer: Layer, over_own_tokens: OverOwnTokens) -> PartialAttention:
    """Attend over the tokens of this TP group, whose ranks each have other query heads."""
    group = layer.heads.kv_ranks
    heads_by_rank = layer.heads.q_by_kv_rank
    all_q = concatenate(q, group, 1, heads_by_rank)
    part = over_own_tokens(all_q, range(heads_by_rank[0].start, heads_by_rank[-1].stop))

    head_counts = [len(heads) for heads in heads_by_rank]
    for_each_rank = _pack(part).split_with_sizes(head_counts, 1)
    sent = torch.stack([pad_to(result, 1, max(head_counts)) for result in for_each_rank])
    received = group.all_to_all(sent)  # (ranks, B, the largest head count, Q, D + 1)
    return _merge_packed(received.narrow(2, 0, head_counts[group.rank]))


def _pack(part: PartialAttention) -> Tensor:
    """Append the log-sum-exp to the output as one more channel, in the wider of their dtypes."""
    return torch.cat([part.out, part.lse[..., None]], -1)


def _merge_packed(packed: Tensor) -> PartialAttention:
    """Merge the packed results of several ranks, (ranks, B, H, Q, D + 1)."""
    outs = packed[..., :-1].unbind()
    lses = packed[..., -1].unbind()
    return reduce(merge, map(PartialAttention, outs, lses))
