"""Attention over local heads, in memory linear in length and without repeating K or V.

q is (B, H, Q, D), k is (B, KV, K, D), and v is like k or narrower. A query that sees no key gives zeros.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...kernels import trial
from ...kernels.chip import chip_of
from ...kernels.sdpa import sdpa, sdpa_backward, sdpa_forward
from ...parallel.communication.second_order import gradients_by_formula, is_recording_backward
from ...parallel.layers.sequence import computed_in
from .masks import Mask, hide
from .parts import PartialAttention, ScoreSettings, finish, fold, merge, weigh
from .routes import Call, RouteName, choose_routes
from .trials import Attend, SpansRoute, TilesRoute

BLOCK = 512  # queries at a time, where a mask or the scores have to be built


@overload
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings) -> Tensor: ...
@overload
def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, return_lse: Literal[True]
) -> PartialAttention: ...
def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, return_lse: bool = False
) -> Tensor | PartialAttention:
    """The output, or with `return_lse` a `PartialAttention` that can be merged with attention over other keys."""
    if not return_lse and scoring.sinks is None:
        return _attend(q, k, v, mask, scoring, False)[0]
    part = PartialAttention(*_attend(q, k, v, mask, scoring, True))
    return part if return_lse else finish(part, scoring, part.out.dtype)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scoring: ScoreSettings,
    with_lse: bool,
    without: RouteName | None = None,
) -> Sequence[Tensor]:
    """The output and, if asked for, the log-sum-exp, by the best route that has earned its place."""
    if (
        not q.dtype == k.dtype == v.dtype == computed_in(q)
    ):  # autocast knows neither the private ops nor our kernel
        q, k, v = (x.to(computed_in(x)) for x in (q, k, v))
    batch, heads, queries, head_size = q.shape
    _, kv_heads, keys, value_size = v.shape
    call = Call(
        dtype=q.dtype,
        batch=batch,
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        group=heads // kv_heads,
        with_lse=with_lse,
        softcap=bool(scoring.softcap),
        dropout=bool(scoring.dropout),
    )
    *fast_routes, plain = choose_routes(chip_of(q.device), call, mask, BLOCK)
    for name in fast_routes:
        if name != without and _is_admitted(name, call, mask, q, k, v):
            return _ROUTES[name](q, k, v, mask, scoring, with_lse)
    return _ROUTES[plain](q, k, v, mask, scoring, with_lse)


def _is_admitted(name: RouteName, call: Call, mask: Mask, *qkv: Tensor) -> bool:
    if trial.is_traced():
        return False
    kind: dict[str, Any] = {
        "device": qkv[0].device,
        "dtype": call.dtype,
        "head_size": call.head_size,
        "value_size": call.value_size,
        "group": call.group,
        "backward": torch.is_grad_enabled() and any(x.requires_grad for x in qkv),
        "fast": _ROUTES[name],
    }
    if name == "tiles":
        return trial.admits(TilesRoute(**kind, twin=_by_blocks))
    spans = SpansRoute(
        **kind,
        twin=partial(_attend, without=name),
        with_lse=call.with_lse,
        packed=bool(mask.documents),
        padded=mask.given is not None,
        window=bool(mask.window),
        softcap=call.softcap,
    )
    return type(qkv[0]) is Tensor and trial.admits(spans)  # Triton cannot read a subclass's data


def _by_spans(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    from ...kernels.jit.flash import attend_spans

    starts, stops, bias = mask.spans(q.shape[2], k.shape[2], q.device)
    with_graph = partial(_gradients_with_graph, mask, scoring)
    out, lse = attend_spans(
        q, k, v, starts, stops, bias, scoring.scale, scoring.softcap, with_graph
    )
    return (out, lse) if with_lse else (out,)


def _whole(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    return _block(q, k, v, mask, scoring, slice(0, q.shape[2]), with_lse)


def _by_tiles(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    run = _Tiled.apply if torch.is_grad_enabled() else _merge_tiles
    out, lse, *_ = run(q, k, v, mask, scoring.scale)
    return (out, lse) if with_lse else (out,)


def _by_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    blocks = []
    for queries, rows in zip(_cut(q.shape[2], BLOCK), q.split(BLOCK, 2), strict=True):
        arguments = (
            rows,
            k,
            v,
            mask,
            scoring,
            queries,
            with_lse,
        )  # backward builds each block's scores again
        recompute = torch.is_grad_enabled()
        blocks.append(
            checkpoint(_block, *arguments, use_reentrant=False) if recompute else _block(*arguments)
        )
    return _join(blocks, 2)


def _by_document(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    assert mask.documents
    rows, per_call = [], q.shape[0] // len(mask.documents)
    for row, (queries, keys, values) in enumerate(
        zip(*(x.split(per_call) for x in (q, k, v)), strict=True)
    ):
        sizes = list(mask.documents[row])
        paddings: Sequence[Tensor | None] = [None] * len(sizes)
        if mask.given is not None:
            paddings = mask.given[row * per_call : (row + 1) * per_call].split(sizes, 3)
        # The queries may be only those from `offset` on.
        starts = list(accumulate(sizes, initial=-(mask.offset or 0)))
        counts = [b - a for a, b in pairwise(min(max(start, 0), q.shape[2]) for start in starts)]
        documents = zip(
            queries.split(counts, 2),
            keys.split(sizes, 2),
            values.split(sizes, 2),
            paddings,
            starts,
            strict=False,
        )
        results = [
            _attend(q, k, v, Mask(max(0, -start), mask.window, given), scoring, with_lse)
            for q, k, v, given, start in documents
            if q.shape[2]
        ]
        rows.append(_join(results, 2))
    return _join(rows, 0)


_ROUTES: dict[RouteName, Attend] = {
    "spans": _by_spans,
    "documents": _by_document,
    "whole": _whole,
    "tiles": _by_tiles,
    "blocks": _by_blocks,
}


def _block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scoring: ScoreSettings,
    queries: slice,
    with_lse: bool,
) -> Sequence[Tensor]:
    """One SDPA call, or the formula where that cannot do it. `q` holds only the `queries`."""
    keys = mask.keys(queries, k.shape[2])
    k, v = _span(k, keys), _span(v, keys)
    tile, causal = mask.tile(queries, keys, q)
    if scoring.softcap is None and k.shape[2] > 0 and not with_lse:
        return (sdpa(q, k, v, tile, causal, scoring.scale, scoring.dropout),)
    scores = (fold(q, k.shape[1]) @ k.mT).view(*q.shape[:3], k.shape[2]) * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if causal:
        tile = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    return weigh(scores if tile is None else hide(scores, tile), v, scoring.dropout)[: 1 + with_lse]


def _merge_tiles(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, list[tuple]]:
    """The fused kernels on tiles of queries × keys, merged; and what backward needs to know of each tile."""
    blocks, tiles = [], []
    for queries, spans in _tiles(mask, q.shape[2], k.shape[2]):
        parts = []
        for keys in spans:
            tile = _span(q, queries), _span(k, keys), _span(v, keys), *mask.tile(queries, keys, q)
            out, lse, carried = sdpa_forward(*tile, scale)
            parts.append(PartialAttention(out, lse))
            tiles.append((queries, keys, carried))
        out, lse = reduce(merge, parts) if parts else weigh(q[:, :, queries, :0], v[:, :, :0], 0.0)
        blocks.append((out if out.dtype == q.dtype else out.to(q.dtype), lse))
    out, lse = _join(blocks, 2)
    return out, lse, tiles


class _Tiled(torch.autograd.Function):
    """`_merge_tiles`, whose backward gives each tile the merged result."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float
    ) -> tuple[Tensor, ...]:
        out, lse, ctx.tiles = _merge_tiles(q, k, v, mask, scale)
        results = out.detach(), lse.detach()
        ctx.save_for_backward(q, k, v, *results)
        ctx.mask, ctx.scale = mask, scale
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(
        ctx: Any, for_out: Tensor | None, for_lse: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        mask: Mask = ctx.mask
        if is_recording_backward():
            return (
                *_gradients_with_graph(
                    mask, ScoreSettings(ctx.scale), [q, k, v], [for_out, for_lse]
                ),
                None,
                None,
            )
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
            add(
                for_lse[..., None].to(q.dtype),
                torch.ones_like(v[..., :1]),
                torch.zeros_like(out[..., :1]),
                totals[:2],
            )
        return *(total.to(q.dtype) for total in totals), None, None


def _gradients_with_graph(
    mask: Mask, scoring: ScoreSettings, qkv: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For a kernel's backward, under `create_graph=True`. The `gradients` are the output's and the log-sum-exp's."""
    route = _by_document if mask.documents else _whole
    return gradients_by_formula(
        partial(route, mask=mask, scoring=scoring, with_lse=True), qkv, gradients
    )


def _tiles(mask: Mask, q_len: int, k_len: int) -> Iterator[tuple[slice, list[slice]]]:
    """Blocks of queries, each with its spans of keys. Cutting at the diagonal leaves little or no mask to build."""
    if not (q_len and k_len):  # no tile is empty: the CPU kernel would die
        yield slice(0, q_len), []
        return
    if mask.offset is None:
        for queries in _cut(q_len, q_len if mask.is_by_key else BLOCK):
            yield queries, [slice(0, k_len)]
        return
    for queries in _cut(
        q_len, BLOCK if mask.window or mask.given is not None or mask.offset < 0 else q_len
    ):
        keys = mask.keys(queries, k_len)
        diagonal = keys.stop if mask.window else min(max(queries.start + mask.offset, 0), keys.stop)
        spans = slice(keys.start, diagonal), slice(diagonal, keys.stop)
        yield queries, [span for span in spans if span.stop > span.start]


def _span(x: Tensor, tokens: slice) -> Tensor:
    return x if tokens.stop - tokens.start == x.shape[2] else x[:, :, tokens]


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, max(1, length), size)]


def _join(results: Sequence[Sequence[Tensor]], dim: int) -> Sequence[Tensor]:
    return (
        results[0]
        if len(results) == 1
        else [torch.cat(pieces, dim) for pieces in zip(*results, strict=True)]
    )
