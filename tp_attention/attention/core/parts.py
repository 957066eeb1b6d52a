"""Attention over some of the keys, and how such parts merge into attention over all of them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ScoreSettings(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = (
        None  # (H,): each head's score for one more key, whose value is zero. Only `finish` reads it
    )


class PartialAttention(NamedTuple):
    """Attention over some of the keys. Gradients flow through both fields."""

    out: Tensor  # (B, H, Q, V's width)
    lse: Tensor  # (B, H, Q): the log-sum-exp of the scores; -inf where no key was seen


def finish(part: PartialAttention, scoring: ScoreSettings, dtype: torch.dtype) -> Tensor:
    """The output, from attention over all keys. The sinks are the last merge, and so count once."""
    if scoring.sinks is None:
        return part.out.to(dtype)
    return (part.out * (part.lse - scoring.sinks[:, None]).sigmoid()[..., None]).to(dtype)


def merge(first: PartialAttention, second: PartialAttention) -> PartialAttention:
    """Attention over the keys of both parts, exactly, in at least float32."""
    floor = torch.finfo(first.lse.dtype).min  # where both are -inf, their difference would be NaN
    a, b = first.lse.clamp(min=floor), second.lse
    lse = torch.logaddexp(a, b)
    out = torch.lerp(
        first.out.to(lse.dtype), second.out.to(lse.dtype), (b - a).sigmoid()[..., None]
    )
    return PartialAttention(out, F.threshold(lse, floor, -torch.inf))


def weigh(scores: Tensor, v: Tensor, dropout: float) -> PartialAttention:
    """From masked scores (B, H, Q, K) to the result."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    fully_masked = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(fully_masked, 0)
    out = (
        fold(
            F.dropout(scores.softmax(-1).masked_fill(fully_masked, 0).to(v.dtype), dropout),
            v.shape[1],
        )
        @ v
    )
    lse = scores.logsumexp(-1).masked_fill(fully_masked[..., 0], -torch.inf)
    return PartialAttention(out.view(*scores.shape[:3], v.shape[3]), lse)


def fold(x: Tensor, kv_heads: int) -> Tensor:
    """(B, H, Q, n) -> (B, KV, group × Q, n), so that a group meets its KV head once."""
    return x.reshape(x.shape[0], kv_heads, x.shape[1] // kv_heads * x.shape[2], x.shape[3])
