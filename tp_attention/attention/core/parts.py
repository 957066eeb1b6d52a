"""Attention over some of the keys, and how such results merge into attention over all of them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ScoreSettings(NamedTuple):
    """How the products of queries and keys become attention weights.

    Attributes:
        scale: The factor of the products.
        softcap: If set, the scores become `softcap * tanh(scores / softcap)`.
        dropout: The probability with which each weight is dropped.
        sinks: (H,). Each head's score for one more key, whose value is zero. Only `finish` reads
            it.
    """

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None


class PartialAttention(NamedTuple):
    """Attention over some of the keys. Gradients flow through both fields."""

    out: Tensor  # (B, H, Q, V's width)
    lse: Tensor  # (B, H, Q): the log-sum-exp of the scores; -inf where no key was seen


def finish(part: PartialAttention, scoring: ScoreSettings, dtype: torch.dtype) -> Tensor:
    """Return the output, given attention over all keys.

    The sinks are merged here, after everything else, so that they count only once.
    """
    if scoring.sinks is None:
        return part.out.to(dtype)
    share_of_real_keys = (part.lse - scoring.sinks[:, None]).sigmoid()
    return (part.out * share_of_real_keys[..., None]).to(dtype)


def merge(first: PartialAttention, second: PartialAttention) -> PartialAttention:
    """Return the exact attention over the keys of both arguments, in at least float32."""
    # Where both log-sum-exps are -inf their difference would be NaN, so one gets a finite floor.
    floor = torch.finfo(first.lse.dtype).min
    first_lse = first.lse.clamp(min=floor)
    lse = torch.logaddexp(first_lse, second.lse)
    share_of_second = (second.lse - first_lse).sigmoid()
    out = torch.lerp(first.out.to(lse.dtype), second.out.to(lse.dtype), share_of_second[..., None])
    return PartialAttention(out, F.threshold(lse, floor, -torch.inf))


def attend_from_scores(scores: Tensor, v: Tensor, dropout: float) -> PartialAttention:
    """Weigh v (B, KV, K, D) by the softmax of `scores` (B, H, Q, K), which are already masked."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    fully_masked = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(fully_masked, 0)  # their softmax would be NaN

    weights = scores.softmax(-1).masked_fill(fully_masked, 0).to(v.dtype)
    weights = F.dropout(weights, dropout)
    out = fold_groups(weights, kv_heads=v.shape[1]) @ v
    del weights  # the log-sum-exp needs as much memory again

    lse = scores.logsumexp(-1).masked_fill(fully_masked[..., 0], -torch.inf)
    return PartialAttention(out.view(*scores.shape[:3], v.shape[3]), lse)


def fold_groups(x: Tensor, kv_heads: int) -> Tensor:
    """Reshape (B, H, Q, n) to (B, KV, group × Q, n), so that a group meets its KV head once."""
    batch, heads, queries, width = x.shape
    return x.reshape(batch, kv_heads, heads // kv_heads * queries, width)
