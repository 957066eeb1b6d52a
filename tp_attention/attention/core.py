"""Attention over local heads, in memory linear in length and without repeating K or V.

q is (B, H, Q, D), k is (B, KV, K, D), and v is like k or narrower. A query that sees no key gives zeros.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from .. import kernels
from ..kernels.sdpa import has_lse_kernel, sdpa, sdpa_backward, sdpa_forward
from ..parallel.sequence import computed_in
from .masks import Mask, hide

BLOCK = 512  # queries at a time, where a mask or the scores have to be built


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None  # (H,): each head's score for one more key, whose value is zero. Only `finish` reads it


class Part(NamedTuple):
    """Attention over some of the keys. Gradients flow through both fields."""

    out: Tensor  # (B, H, Q, V's width)
    lse: Tensor  # (B, H, Q): the log-sum-exp of the scores; -inf where no key was seen


@overload
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: Scoring) -> Tensor: ...
@overload
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: Scoring, return_lse: Literal[True]) -> Part: ...
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: Scoring, return_lse: bool = False) -> Tensor | Part:
    """The output, or with `return_lse` a `Part` that can be merged with attention over other keys."""
    if not return_lse and scoring.sinks is None:
        return _attend(q, k, v, mask, scoring, False)[0]
    part = Part(*_attend(q, k, v, mask, scoring, True))
    return part if return_lse else finish(part, scoring, part.out.dtype)


def finish(part: Part, scoring: Scoring, dtype: torch.dtype) -> Tensor:
    """The output, from attention over all keys. The sinks are the last merge, and so count once."""
    if scoring.sinks is None:
        return part.out.to(dtype)
    return (part.out * (part.lse - scoring.sinks[:, None]).sigmoid()[..., None]).to(dtype)


def merge(first: Part, second: Part) -> Part:
    """Attention over the keys of both parts, exactly, in at least float32."""
    floor = torch.finfo(first.lse.dtype).min  # where both are -inf, their difference would be NaN
    a, b = first.lse.clamp(min=floor), second.lse
    lse = torch.logaddexp(a, b)
    out = torch.lerp(first.out.to(lse.dtype), second.out.to(lse.dtype), (b - a).sigmoid()[..., None])
    return Part(out, F.threshold(lse, floor, -torch.inf))


def weigh(scores: Tensor, v: Tensor, dropout: float) -> Part:
    """From masked scores (B, H, Q, K) to the result."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    out = _fold(F.dropout(scores.softmax(-1).masked_fill(blind, 0).to(v.dtype), dropout), v.shape[1]) @ v
    return Part(out.view(*scores.shape[:3], v.shape[3]), scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: Scoring, with_lse: bool) -> Sequence[Tensor]:
    """The output and, if asked for, the log-sum-exp, by the first route that can give them."""
    everything = slice(0, q.shape[2])
    learned = mask.given is not None and mask.given.requires_grad
    # On CPU, dropout and a mask with gradients make SDPA build all the scores.
    builds_scores = scoring.softcap or (q.is_cpu and (scoring.dropout or learned))
    is_large = q.shape[2] > BLOCK and (
        with_lse or builds_scores or mask.needs_built_mask(everything, mask.keys(everything, k.shape[2]))
    )
    fits_flash = mask.has_spans and not scoring.dropout and k.shape[2] > 0
    if (is_large or mask.documents) and fits_flash and kernels.suits_flash(q, computed_in(q)):
        from ..kernels.flash import attend_spans

        q, k, v = (x.to(computed_in(q)) for x in (q, k, v))
        starts, stops, bias = mask.spans(q.shape[2], k.shape[2], q.device)
        return attend_spans(q, k, v, starts, stops, bias, scoring.scale, scoring.softcap)[: 1 + with_lse]
    if mask.documents:
        return _by_document(q, k, v, mask, scoring, with_lse)
    if not (with_lse or is_large):
        return _block(q, k, v, mask, scoring, everything, False)
    beyond_kernels = scoring.softcap or scoring.dropout or learned or mask.bias or torch.compiler.is_compiling()
    if has_lse_kernel(q) and not beyond_kernels:
        if not q.dtype == k.dtype == v.dtype == computed_in(q):  # autocast does not know the private ops
            q, k, v = (x.to(computed_in(x)) for x in (q, k, v))
        out, lse, *_ = (_Tiled.apply if torch.is_grad_enabled() else _by_tiles)(q, k, v, mask, scoring.scale)
        return (out, lse) if with_lse else (out,)
    blocks = []
    for queries, rows in zip(_cut(q.shape[2], BLOCK), q.split(BLOCK, 2), strict=True):
        arguments = (rows, k, v, mask, scoring, queries, with_lse)  # backward builds each block's scores again
        recompute = torch.is_grad_enabled()
        blocks.append(checkpoint(_block, *arguments, use_reentrant=False) if recompute else _block(*arguments))
    return _join(blocks, 2)


def _by_document(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: Scoring, with_lse: bool) -> Sequence[Tensor]:
    assert mask.documents
    rows, per_call = [], q.shape[0] // len(mask.documents)
    for row, (queries, keys, values) in enumerate(zip(*(x.split(per_call) for x in (q, k, v)), strict=True)):
        sizes = list(mask.documents[row])
        paddings: Sequence[Tensor | None] = [None] * len(sizes)
        if mask.given is not None:
            paddings = mask.given[row * per_call : (row + 1) * per_call].split(sizes, 3)
        # The queries may be only those from `offset` on.
        starts = list(accumulate(sizes, initial=-(mask.offset or 0)))
        counts = [b - a for a, b in pairwise(min(max(start, 0), q.shape[2]) for start in starts)]
        documents = zip(
            queries.split(counts, 2), keys.split(sizes, 2), values.split(sizes, 2), paddings, starts, strict=False
        )
        results = [
            _attend(q, k, v, Mask(max(0, -start), mask.window, given), scoring, with_lse)
            for q, k, v, given, start in documents
            if q.shape[2]
        ]
        rows.append(_join(results, 2))
    return _join(rows, 0)


def _block(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: Scoring, queries: slice, with_lse: bool
) -> Sequence[Tensor]:
    """One SDPA call, or the formula where that cannot do it. `q` holds only the `queries`."""
    keys = mask.keys(queries, k.shape[2])
    k, v = _span(k, keys), _span(v, keys)
    tile, causal = mask.tile(queries, keys, q)
    if scoring.softcap is None and k.shape[2] > 0 and not with_lse:
        return (sdpa(q, k, v, tile, causal, scoring.scale, scoring.dropout),)
    scores = (_fold(q, k.shape[1]) @ k.mT).view(*q.shape[:3], k.shape[2]) * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if causal:
        tile = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    return weigh(scores if tile is None else hide(scores, tile), v, scoring.dropout)[: 1 + with_lse]


def _by_tiles(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor, list[tuple]]:
    """The fused kernels on tiles of queries × keys, merged; and what backward needs to know of each tile."""
    blocks, tiles = [], []
    for queries, spans in _tiles(mask, q.shape[2], k.shape[2]):
        parts = []
        for keys in spans:
            tile = _span(q, queries), _span(k, keys), _span(v, keys), *mask.tile(queries, keys, q)
            out, lse, carried = sdpa_forward(*tile, scale)
            parts.append(Part(out, lse))
            tiles.append((queries, keys, carried))
        out, lse = reduce(merge, parts) if parts else weigh(q[:, :, queries, :0], v[:, :, :0], 0.0)
        blocks.append((out if out.dtype == q.dtype else out.to(q.dtype), lse))
    out, lse = _join(blocks, 2)
    return out, lse, tiles


class _Tiled(torch.autograd.Function):
    """`_by_tiles`, whose backward gives each tile the merged result."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, ...]:
        out, lse, ctx.tiles = _by_tiles(q, k, v, mask, scale)
        results = out.detach(), lse.detach()
        ctx.save_for_backward(q, k, v, *results)
        ctx.mask, ctx.scale = mask, scale
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, for_out: Tensor | None, for_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        mask: Mask = ctx.mask
        totals = [torch.zeros_like(x, dtype=lse.dtype) for x in (q, k, v)]

        def add(gradient: Tensor, v: Tensor, out: Tensor, totals: list[Tensor]) -> None:
            for queries, keys, carried in ctx.tiles:
                merged = gradient[:, :, queries], out[:, :, queries], lse[:, :, queries], carried
                tile = q[:, :, queries], k[:, :, keys], v[:, :, keys], *mask.tile(queries, keys, q)
                found = sdpa_backward(*merged + tile, ctx.scale)
                for total, span, part in zip(totals, (queries, keys, keys), found, strict=False):
                    total[:, :, span] += part

        if for_out is not None:
            add(for_out, v, out, totals)
        if for_lse is not None:
            # The kernels give a score the gradient weight × (gradient · (value - out)), and the log-sum-exp's is
            # weight × its own gradient: the same, with values of 1 and an output of 0.
            add(for_lse[..., None].to(q.dtype), torch.ones_like(v[..., :1]), torch.zeros_like(out[..., :1]), totals[:2])
        return *(total.to(q.dtype) for total in totals), None, None


def _tiles(mask: Mask, q_len: int, k_len: int) -> Iterator[tuple[slice, list[slice]]]:
    """Blocks of queries, each with its spans of keys. Cutting at the diagonal leaves little or no mask to build."""
    if mask.offset is None or not q_len:  # no tile is empty: the CPU kernel would die
        yield slice(0, q_len), [slice(0, k_len)] if q_len and k_len else []
        return
    for queries in _cut(q_len, BLOCK if mask.window or mask.given is not None or mask.offset < 0 else q_len):
        keys = mask.keys(queries, k_len)
        diagonal = keys.stop if mask.window else min(max(queries.start + mask.offset, 0), keys.stop)
        spans = slice(keys.start, diagonal), slice(diagonal, keys.stop)
        yield queries, [span for span in spans if span.stop > span.start]


def _span(x: Tensor, tokens: slice) -> Tensor:
    return x if tokens.stop - tokens.start == x.shape[2] else x[:, :, tokens]


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """(B, H, Q, n) -> (B, KV, group × Q, n), so that a group meets its KV head once."""
    return x.reshape(x.shape[0], kv_heads, x.shape[1] // kv_heads * x.shape[2], x.shape[3])


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, max(1, length), size)]


def _join(results: Sequence[Sequence[Tensor]], dim: int) -> Sequence[Tensor]:
    return results[0] if len(results) == 1 else [torch.cat(pieces, dim) for pieces in zip(*results, strict=True)]
