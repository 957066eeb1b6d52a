"""Attention over the store of a `ShardedCache`, in which each row of the batch is one sequence."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from ..cache.layer import Layer
from ..cache.store import Placement
from ..positions.rotation import Rotation
from .batch import Batch
from .core.attend import attend
from .core.masks import Mask, for_heads
from .core.parts import PartialAttention, ScoreSettings, finish, merge
from .given_mask import expand_causal_mask
from .spread import across_ranks

SPAN = 4096  # stored tokens at a time, where they have to be converted or their scores built


def attend_cached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    layer_idx: int,
    scoring: ScoreSettings,
    rotation: Rotation | None = None,
) -> Tensor:
    """Store the new K and V where the batch places them, and attend over all tokens so far.

    q is (B, H, Q, D), and k and v are (B, KV, Q, D). No gradient flows through the result. Only a
    batch that uses the kernels may leave the `rotation` of q and k to this call.
    """
    if scoring.dropout:
        raise ValueError("a ShardedCache is for inference and has no dropout; call model.eval()")
    if torch.is_grad_enabled():
        return without_gradient(
            partial(attend_cached, q, k, v, batch, layer_idx, scoring, rotation)
        )

    placement = batch.placement
    assert isinstance(placement, Placement)
    layer = placement.store.layers[layer_idx]
    if batch.uses_kernels:
        return _decode_with_kernel(
            q,
            k,
            v,
            rotation=rotation,
            layer=layer,
            lengths=placement.store.device_lengths,
            padding=batch.padding,
            scoring=scoring,
        )

    # Adjacent rows that have equally many stored tokens are served together.
    outs = []
    for rows, past in placement.runs:
        mask = _mask_for_rows(batch, layer, q, rows=rows, past=past)
        qkv = (q, k, v)
        if len(placement.runs) > 1:
            qkv = (q[rows], k[rows], v[rows])
        if batch.length == 1:
            outs.append(decode(*qkv, layer, rows, past, mask.given, scoring))
        else:
            outs.append(prefill(*qkv, layer, rows, past, mask, scoring))
            _, new_k, new_v = qkv
            layer.write_or_defer(new_k, new_v, rows, start=past, tentative=placement.tentative)
    if len(outs) == 1:
        return outs[0]
    return torch.cat(outs)


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Layer,
    rows: slice,
    past: int,
    mask: Mask,
    scoring: ScoreSettings,
) -> Tensor:
    """Attend from several new tokens to each other, and to the `past` tokens that are stored.

    The new tokens are not stored here, since in a window they take the slots of ones that they see.
    """
    offset = None if mask.offset is None else 0
    given = None
    if mask.given is not None:
        given = for_heads(mask.given[..., past : past + q.shape[2]], layer.heads.q)
    among_new = Mask(offset, mask.window, given)
    if past == 0:
        return attend(q, k, v, among_new, scoring)

    tokens = range(layer.first_needed(past), past)
    over_stored = _attend_stored(q, layer, rows, tokens=tokens, mask=mask, scoring=scoring)
    over_new = attend(q, k, v, among_new, scoring, return_lse=True)
    return finish(merge(over_stored, over_new), scoring, q.dtype)


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Layer,
    rows: slice,
    past: int,
    given: Tensor | None,
    scoring: ScoreSettings,
) -> Tensor:
    """Store one new token, and attend to all that is stored: the decode kernel's plain twin."""
    layer.write(k, v, rows, past)
    tokens = range(layer.first_needed(past), past + 1)
    is_spread = layer.stride > 1
    needs_conversion = layer.states.dtype != q.dtype
    # Once a window has wrapped around, its slots are no longer in the order of the mask's columns.
    needs_order = given is not None and tokens.start > 0
    if is_spread or needs_conversion or needs_order:
        mask = Mask(given=given)
        part = _attend_stored(q, layer, rows, tokens=tokens, mask=mask, scoring=scoring)
        return finish(part, scoring, q.dtype)

    if given is not None:
        given = for_heads(given[..., : past + 1], layer.heads.q)
    k, v = layer.read(rows, slice(0, len(tokens)), q.dtype)
    return attend(q, k, v, Mask(given=given), scoring)


def _mask_for_rows(batch: Batch, layer: Layer, q: Tensor, rows: slice, past: int) -> Mask:
    """Return the mask of those `rows`, for all heads and for the `past` and the new tokens."""
    if batch.mask is not None:
        given = expand_causal_mask(batch.mask, q, heads=layer.heads.total, keys=past + batch.length)
        if len(given) != 1:
            given = given[rows]
        return Mask(given=given)
    if batch.padding is None:
        return Mask(past, layer.window)
    return Mask(past, layer.window, batch.padding[rows, None, None])


def _decode_with_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    rotation: Rotation | None,
    layer: Layer,
    lengths: Tensor,
    padding: Tensor | None,
    scoring: ScoreSettings,
) -> Tensor:
    """Run the decode kernel. It reads `lengths` on the device, so one graph serves every step."""
    from ..kernels.jit.decode import append_and_attend

    def over_own_tokens(q: Tensor, _heads: range) -> PartialAttention:
        out, lse = append_and_attend(
            q,
            k,
            v,
            rotation,
            layer.states,
            layer.exponents,
            lengths,
            layer.turn,
            layer.stride,
            padding,
            scoring.scale,
            scoring.softcap,
        )
        return PartialAttention(out, lse)

    return finish(across_ranks(q, layer, over_own_tokens), scoring, q.dtype)


def _attend_stored(
    q: Tensor, layer: Layer, rows: slice, *, tokens: range, mask: Mask, scoring: ScoreSettings
) -> PartialAttention:
    """Attend to those stored `tokens`, on whichever ranks they are. No query comes before them."""
    span_size = len(tokens)
    if layer.states.dtype != q.dtype or scoring.softcap or mask.given is not None:
        span_size = SPAN

    def over_own_tokens(q: Tensor, heads: range) -> PartialAttention:
        def over_span(slots: slice, span_tokens: slice) -> PartialAttention:
            given = None
            if mask.given is not None:
                given = for_heads(mask.given[..., span_tokens], heads)
            offset = None  # only a window can hide a stored token by its position
            if mask.window and mask.offset is not None:
                offset = mask.offset - span_tokens.start
            k, v = layer.read(rows, slots, q.dtype)
            return attend(q, k, v, Mask(offset, mask.window, given), scoring, return_lse=True)

        spans = layer.spans(tokens, span_size)
        if not spans:  # this rank has none of the tokens
            spans = [(slice(0, 0), slice(0, 0))]
        return reduce(merge, [over_span(*span) for span in spans])

    return across_ranks(q, layer, over_own_tokens)


def without_gradient(compute: Callable[[], Tensor]) -> Tensor:
    """Return the result of work on a store, through which backward refuses to go."""
    if not torch.is_grad_enabled():
        return compute()
    with torch.no_grad():
        out = compute()
    out.requires_grad_().register_hook(_refuse_backward)
    return out


def _refuse_backward(gradient: Tensor) -> None:
    raise RuntimeError(
        "gradients do not flow through a ShardedCache; train without a cache or with a DynamicCache"
    )
