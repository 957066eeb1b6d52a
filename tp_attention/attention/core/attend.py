"""Attention over local heads, in memory linear in length and without repeating K or V.

q is (B, H, Q, D), k is (B, KV, K, D), and v is like k or narrower. A query that sees no key gives
zeros. `routes.py` says which routes suit a call, and this file runs them. Every route returns the
output and, if `with_lse`, the log-sum-exp.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...kernels import trial
from ...kernels.chip import chip_of
from ...kernels.sdpa import sdpa_backward, sdpa_forward
from ...parallel.communication.second_order import gradients_by_formula, is_recording_backward
from ...parallel.layers.sequence import computed_in
from .blocks import attend_block
from .masks import Mask
from .parts import PartialAttention, ScoreSettings, attend_from_scores, finish, merge
from .routes import Call, RouteName, choose_routes
from .splitting import (
    join_results,
    slice_tokens,
    split_into_blocks,
    split_into_documents,
    split_into_tiles,
)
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
    """Return the output of attention, (B, H, Q, V's width).

    With `return_lse`, return a `PartialAttention`, which can be merged with attention over other
    keys. The caller then applies the sinks, with `finish`.
    """
    if not return_lse and scoring.sinks is None:
        return _by_best_route(q, k, v, mask, scoring, with_lse=False)[0]
    part = PartialAttention(*_by_best_route(q, k, v, mask, scoring, with_lse=True))
    if return_lse:
        return part
    return finish(part, scoring, part.out.dtype)


def _by_best_route(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scoring: ScoreSettings,
    with_lse: bool,
    excluded: RouteName | None = None,
) -> Sequence[Tensor]:
    """Run the first route that suits the call and has passed its trial."""
    # Autocast knows neither the private ops nor our kernel, so its casts are done here.
    if not q.dtype == k.dtype == v.dtype == computed_in(q):
        q = q.to(computed_in(q))
        k = k.to(computed_in(k))
        v = v.to(computed_in(v))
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
    *fast_routes, plain_route = choose_routes(chip_of(q.device), call, mask, BLOCK)
    for name in fast_routes:
        if name != excluded and _passes_trial(name, call, mask, (q, k, v)):
            return _ROUTES[name](q, k, v, mask, scoring, with_lse)
    return _ROUTES[plain_route](q, k, v, mask, scoring, with_lse)


def _passes_trial(name: RouteName, call: Call, mask: Mask, qkv: Sequence[Tensor]) -> bool:
    """Whether the fast route `name` may take this kind of call. A new kind is tried now."""
    if trial.is_traced():
        return False
    q = qkv[0]
    common: dict[str, Any] = {
        "device": q.device,
        "dtype": call.dtype,
        "head_size": call.head_size,
        "value_size": call.value_size,
        "group": call.group,
        "backward": torch.is_grad_enabled() and any(x.requires_grad for x in qkv),
        "fast": _ROUTES[name],
    }
    if name == "tiles":
        return trial.passes(TilesRoute(**common, twin=_by_blocks))
    if type(q) is not Tensor:  # Triton cannot read a subclass's data
        return False
    route = SpansRoute(
        **common,
        twin=partial(_by_best_route, excluded=name),
        with_lse=call.with_lse,
        packed=bool(mask.documents),
        padded=mask.given is not None,
        window=bool(mask.window),
        softcap=call.softcap,
    )
    return trial.passes(route)


def _by_one_call(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    """Take all the queries as one block."""
    return attend_block(q, k, v, mask, scoring, queries=slice(0, q.shape[2]), with_lse=with_lse)


def _by_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    """Take `BLOCK` queries at a time. Backward builds each block's scores again."""
    blocks = split_into_blocks(q.shape[2], BLOCK)
    results = []
    for queries, q_block in zip(blocks, q.split(BLOCK, 2), strict=True):
        arguments = (q_block, k, v, mask, scoring, queries, with_lse)
        if torch.is_grad_enabled():
            results.append(checkpoint(attend_block, *arguments, use_reentrant=False))
        else:
            results.append(attend_block(*arguments))
    return join_results(results, 2)


def _by_documents(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    """Take each packed document by itself, by whichever route suits it."""
    rows = []
    for documents in split_into_documents(q, k, v, mask):
        results = [
            _by_best_route(each.q, each.k, each.v, each.mask, scoring, with_lse=with_lse)
            for each in documents
        ]
        rows.append(join_results(results, 2))
    return join_results(rows, 0)


def _by_spans(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    """Run our Triton kernel, which takes the mask as one span of keys for each query."""
    from ...kernels.jit.flash import attend_spans

    starts, stops, bias = mask.spans(q.shape[2], k.shape[2], q.device)
    with_graph = partial(_gradients_with_graph, mask, scoring)
    out, lse = attend_spans(
        q, k, v, starts, stops, bias, scoring.scale, scoring.softcap, with_graph
    )
    return (out, lse) if with_lse else (out,)


def _by_tiles(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scoring: ScoreSettings, with_lse: bool
) -> Sequence[Tensor]:
    """Run PyTorch's fused kernels on tiles of queries × keys, and merge their results."""
    if torch.is_grad_enabled():
        out, lse = _TiledAttention.apply(q, k, v, mask, scoring.scale)
    else:
        out, lse, _ = _merge_tiles(q, k, v, mask, scale=scoring.scale)
    return (out, lse) if with_lse else (out,)


_ROUTES: dict[RouteName, Attend] = {
    "spans": _by_spans,
    "documents": _by_documents,
    "whole": _by_one_call,
    "tiles": _by_tiles,
    "blocks": _by_blocks,
}


class _Tile(NamedTuple):
    """What backward needs to know of one call of a fused kernel."""

    queries: slice
    keys: slice
    carried: tuple  # from `sdpa_forward` to `sdpa_backward`


def _merge_tiles(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, list[_Tile]]:
    """Return the output, the log-sum-exp and the tiles that they were merged from."""
    results = []
    tiles = []
    for queries, key_spans in split_into_tiles(mask, q.shape[2], k.shape[2], BLOCK):
        q_block = slice_tokens(q, queries)
        parts = []
        for keys in key_spans:
            tile_mask, is_causal = mask.tile(queries, keys, q)
            out, lse, carried = sdpa_forward(
                q_block, slice_tokens(k, keys), slice_tokens(v, keys), tile_mask, is_causal, scale
            )
            parts.append(PartialAttention(out, lse))
            tiles.append(_Tile(queries, keys, carried))
        if parts:
            out, lse = reduce(merge, parts)
        else:  # these queries see no key
            no_scores = q_block[..., :0]
            out, lse = attend_from_scores(no_scores, v[:, :, :0], dropout=0.0)
        if out.dtype != q.dtype:
            out = out.to(q.dtype)
        results.append((out, lse))
    out, lse = join_results(results, 2)
    return out, lse, tiles


class _TiledAttention(torch.autograd.Function):
    """`_merge_tiles` with a backward.

    Given the merged output and log-sum-exp, a fused kernel's backward finds its own tile's exact
    term of the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse, tiles = _merge_tiles(q, k, v, mask, scale=scale)
        out = out.detach()
        lse = lse.detach()
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.tiles = tiles
        ctx.mask = mask
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(
        ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        mask: Mask = ctx.mask
        if is_recording_backward():
            scoring = ScoreSettings(ctx.scale)
            gradients = _gradients_with_graph(mask, scoring, [q, k, v], [grad_out, grad_lse])
            return *gradients, None, None

        grad_q = torch.zeros_like(q, dtype=lse.dtype)
        grad_k = torch.zeros_like(k, dtype=lse.dtype)
        grad_v = torch.zeros_like(v, dtype=lse.dtype)

        def accumulate(gradient: Tensor, values: Tensor, output: Tensor, for_v: bool) -> None:
            for queries, keys, carried in ctx.tiles:
                tile_mask, is_causal = mask.tile(queries, keys, q)
                q_term, k_term, v_term = sdpa_backward(
                    gradient[:, :, queries],
                    output[:, :, queries],
                    lse[:, :, queries],
                    carried,
                    q[:, :, queries],
                    k[:, :, keys],
                    values[:, :, keys],
                    tile_mask,
                    is_causal,
                    ctx.scale,
                )
                grad_q[:, :, queries] += q_term
                grad_k[:, :, keys] += k_term
                if for_v:
                    grad_v[:, :, keys] += v_term

        if grad_out is not None:
            accumulate(grad_out, v, out, for_v=True)
        if grad_lse is not None:
            # The kernels give a score the gradient weight × (gradient · (value - out)). From the
            # log-sum-exp it must get weight × gradient, which is the same with values of 1 and an
            # output of 0.
            ones = torch.ones_like(v[..., :1])
            zeros = torch.zeros_like(out[..., :1])
            accumulate(grad_lse[..., None].to(q.dtype), ones, zeros, for_v=False)
        return grad_q.to(q.dtype), grad_k.to(q.dtype), grad_v.to(q.dtype), None, None


def _gradients_with_graph(
    mask: Mask, scoring: ScoreSettings, qkv: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Stand in for a kernel's backward under `create_graph=True`, since autograd cannot follow it.

    The `gradients` are those of the output and of the log-sum-exp.
    """
    route = _by_documents if mask.documents else _by_one_call
    formula = partial(route, mask=mask, scoring=scoring, with_lse=True)
    return gradients_by_formula(formula, qkv, gradients)
