"""Attention for one block of queries by PyTorch's public operations: the plain twin of all else."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.sdpa import sdpa
from .masks import Mask, apply_mask
from .parts import ScoreSettings, attend_from_scores, fold_groups
from .splitting import slice_tokens


def attend_block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scoring: ScoreSettings,
    queries: slice,
    with_lse: bool,
) -> Sequence[Tensor]:
    """Attend in one call of SDPA, or by the formula where SDPA cannot do it.

    `q` holds only the block, and `queries` says where that lies among the queries of the `mask`.
    The result is the output and, if `with_lse`, the log-sum-exp.
    """
    keys = mask.keys(queries, k.shape[2])
    k = slice_tokens(k, keys)
    v = slice_tokens(v, keys)
    tile, is_causal = mask.tile(queries, keys, q)
    if scoring.softcap is None and k.shape[2] > 0 and not with_lse:
        return (sdpa(q, k, v, tile, is_causal, scoring.scale, scoring.dropout),)

    scores = fold_groups(q, kv_heads=k.shape[1]) @ k.mT  # (B, KV, group × Q, K)
    scores = scores.view(*q.shape[:3], k.shape[2]) * scoring.scale  # (B, H, Q, K)
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if is_causal:
        tile = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if tile is not None:
        scores = apply_mask(scores, tile)
    out, lse = attend_from_scores(scores, v, scoring.dropout)
    return (out, lse) if with_lse else (out,)
