"""Attention over local heads, in memory linear in length and without repeating K or V.

q is (B, H, Q, D), and k and v are (B, KV, K, D). A query that sees no key gives zeros.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .fused import has_lse_kernel, sdpa, sdpa_with_lse
from .sight import Sight, hide

BLOCK = 512  # queries at a time, where a mask or the scores have to be built
FUSED_BLOCK = 4096  # queries and keys at a time in `attend_part`, where they do not


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout: float = 0.0


class Part(NamedTuple):
    """Attention over some of the keys."""

    out: Tensor  # (B, H, Q, D)
    lse: Tensor  # (B, H, Q): the log-sum-exp of the scores; -inf where no key was seen


def attend(q: Tensor, k: Tensor, v: Tensor, sight: Sight, scoring: Scoring) -> Tensor:
    """One SDPA call where that suffices, and else blocks of queries that backward recomputes."""

    def block(q: Tensor, k: Tensor, v: Tensor, queries: slice) -> Tensor:
        keys = sight.keys(queries, k.shape[2])
        if keys.stop - keys.start < k.shape[2]:
            k, v = k[:, :, keys], v[:, :, keys]
        mask, causal = sight.tile(queries, keys, q)
        if scoring.softcap is None and k.shape[2] > 0:
            return sdpa(q, k, v, mask, causal, scoring.scale, scoring.dropout)
        return _by_formula(q, k, v, mask, causal, scoring).out

    everything = slice(0, q.shape[2])
    # On CPU, dropout and a mask with gradients make SDPA build all the scores.
    builds_scores = scoring.softcap or (q.is_cpu and (scoring.dropout or getattr(sight.mask, "requires_grad", False)))
    if q.shape[2] <= BLOCK or not (
        builds_scores or sight.needs_built_mask(everything, sight.keys(everything, k.shape[2]))
    ):
        return block(q, k, v, everything)
    outs = []
    for queries, rows in zip(_blocks(everything, BLOCK), q.split(BLOCK, 2), strict=True):
        arguments = (rows, k, v, queries)
        outs.append(
            checkpoint(block, *arguments, use_reentrant=False) if torch.is_grad_enabled() else block(*arguments)
        )
    return torch.cat(outs, 2)


def attend_documents(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[Sequence[int]], sight: Sight, scoring: Scoring
) -> Tensor:
    """Self-attention within each of the documents packed into a row. `lengths` is per row, or one for all rows."""
    rows = []
    per_call = q.shape[0] // len(lengths)
    for row, tensors in enumerate(zip(q.split(per_call), k.split(per_call), v.split(per_call), strict=True)):
        sizes = list(lengths[row])
        masks: Sequence[Tensor | None] = [None] * len(sizes)
        if sight.mask is not None:
            masks = sight.mask[row * per_call : (row + 1) * per_call].split(sizes, 3)
        documents = zip(*(x.split(sizes, 2) for x in tensors), masks, strict=True)
        rows.append(torch.cat([attend(q, k, v, Sight(0, sight.window, m), scoring) for q, k, v, m in documents], 2))
    return torch.cat(rows)


def attend_part(
    q: Tensor, read: Callable[[slice], Sequence[Tensor]], count: int, sight: Sight, scoring: Scoring
) -> Part:
    """Attention over `count` keys, to be merged with other parts. No gradient.

    `read` returns a span of K and V, so stored ones are converted a block at a time.
    """
    fused = scoring.softcap is None and has_lse_kernel(q)

    def tile(queries: slice, keys: slice) -> Part:
        (k, v), (mask, causal) = read(keys), sight.tile(queries, keys, q)
        if fused and keys.stop > keys.start:  # the CPU kernel dies on zero keys
            return Part(*sdpa_with_lse(q[:, :, queries], k, v, mask, causal, scoring.scale))
        return _by_formula(q[:, :, queries], k, v, mask, causal, scoring)

    rows = []
    for queries in _blocks(slice(0, q.shape[2]), FUSED_BLOCK if fused and not sight.window else BLOCK):
        tiles = (tile(queries, keys) for keys in _blocks(sight.keys(queries, count), FUSED_BLOCK))
        rows.append(reduce(merge, tiles))
    return rows[0] if len(rows) == 1 else Part(*(torch.cat(pieces, 2) for pieces in zip(*rows, strict=True)))


def merge(first: Part, second: Part) -> Part:
    """Attention over the keys of both parts, exactly, in at least float32."""
    lse = torch.logaddexp(first.lse, second.lse)
    share = (second.lse - lse).exp().nan_to_num(0)[..., None]
    return Part(torch.lerp(first.out.to(lse.dtype), second.out.to(lse.dtype), share), lse)


def weigh(scores: Tensor, v: Tensor, dropout: float) -> Part:
    """From masked scores (B, H, Q, K) to the result."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(v.dtype)
    out = _fold(F.dropout(weights, dropout), v.shape[1]) @ v
    return Part(out.view(*scores.shape[:3], v.shape[3]), scores.detach().logsumexp(-1))


def _by_formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scoring: Scoring) -> Part:
    scores = (_fold(q, k.shape[1]) @ k.mT).view(*q.shape[:3], k.shape[2]) * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if causal:
        mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    return weigh(scores if mask is None else hide(scores, mask), v, scoring.dropout)


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """(B, H, Q, n) -> (B, KV, group × Q, n), so that a group meets its KV head once."""
    return x.reshape(x.shape[0], kv_heads, x.shape[1] // kv_heads * x.shape[2], x.shape[3])


def _blocks(span: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size)] or [span]
