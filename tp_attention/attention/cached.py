"""Attention over a store of ours, whose tokens may be spread over the ranks that share a KV head."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from ..cache.layer import Layer
from ..cache.store import Placement
from ..parallel.communication.collectives import concatenate, pad_to
from ..positions.rotation import Rotation
from .batch import Batch
from .core.attend import attend
from .core.masks import Mask, for_heads, whole_mask
from .core.parts import PartialAttention, ScoreSettings, finish, merge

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
    """Store the new K and V where the batch places them, and attend over all tokens so far. No gradient.

    Only a batch that uses the kernels may leave the `rotation` of q and k to this call.
    """
    if scoring.dropout:
        raise ValueError("a ShardedCache is for inference and has no dropout; call model.eval()")
    if torch.is_grad_enabled():
        with torch.no_grad():
            out = attend_cached(q, k, v, batch, layer_idx, scoring, rotation)
        out.requires_grad_().register_hook(_refuse_backward)
        return out
    placement = batch.placement
    assert isinstance(placement, Placement)
    layer = placement.store.layers[layer_idx]
    if batch.uses_kernels:
        return _decode_with_kernel(q, k, v, rotation, layer, placement, batch.padding, scoring)
    outs = []
    for rows, past in placement.runs:
        if batch.mask is not None:
            given = whole_mask(batch.mask, "causal_mask", q, layer.heads.total, past + batch.length)
            mask = Mask(given=given if len(given) == 1 else given[rows])
        else:
            mask = Mask(
                past,
                layer.window,
                None if batch.padding is None else batch.padding[rows, None, None],
            )
        own = (q, k, v) if len(placement.runs) == 1 else (q[rows], k[rows], v[rows])
        if batch.length == 1:
            outs.append(decode(*own, layer, rows, past, mask.given, scoring))
        else:
            outs.append(prefill(*own, layer, rows, past, mask, scoring))
            layer.write_or_hold(*own[1:], rows, past, placement.tentative)
    return outs[0] if len(outs) == 1 else torch.cat(outs)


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
    """Several new tokens attend to each other here, and to the `past` wherever it is stored."""
    given = (
        None
        if mask.given is None
        else for_heads(mask.given[..., past : past + q.shape[2]], layer.heads.q)
    )
    among_new = Mask(None if mask.offset is None else 0, mask.window, given)
    if past == 0:
        return attend(q, k, v, among_new, scoring)
    stored = _over_stored(q, layer, rows, range(layer.first_needed(past), past), mask, scoring)
    return finish(
        merge(stored, attend(q, k, v, among_new, scoring, return_lse=True)), scoring, q.dtype
    )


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
    """One new token is stored, and attends to all that is stored. The plain twin of the decode kernel."""
    layer.write(k, v, rows, past)
    tokens = range(layer.first_needed(past), past + 1)
    if layer.stride > 1 or layer.states.dtype != q.dtype or (given is not None and tokens.start):
        return finish(
            _over_stored(q, layer, rows, tokens, Mask(given=given), scoring), scoring, q.dtype
        )
    mask = Mask(given=None if given is None else for_heads(given[..., : past + 1], layer.heads.q))
    return attend(
        q, *layer.read(rows, slice(0, len(tokens)), q.dtype), mask, scoring
    )  # their order does not matter


def _decode_with_kernel(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, layer: Layer, placement: Placement,
    padding: Tensor | None, scoring: ScoreSettings,
) -> Tensor:  # fmt: skip
    """Lengths are read on the device, so that one CUDA graph serves every step."""
    from ..kernels.jit.decode import append_and_attend

    def over_own_tokens(q: Tensor, _: range) -> PartialAttention:
        stored = (
            layer.states,
            layer.exponents,
            placement.store.device_lengths,
            layer.turn,
            layer.stride,
        )
        return PartialAttention(
            *append_and_attend(q, k, v, rotation, *stored, padding, scoring.scale, scoring.softcap)
        )

    return finish(across_ranks(q, layer, over_own_tokens), scoring, q.dtype)


def _over_stored(
    q: Tensor, layer: Layer, rows: slice, tokens: range, mask: Mask, scoring: ScoreSettings
) -> PartialAttention:
    size = (
        SPAN
        if layer.states.dtype != q.dtype or scoring.softcap or mask.given is not None
        else len(tokens)
    )

    def over_own_tokens(q: Tensor, heads: range) -> PartialAttention:
        def over(slots: slice, held: slice) -> PartialAttention:
            given = None if mask.given is None else for_heads(mask.given[..., held], heads)
            offset = mask.offset - held.start if mask.window and mask.offset is not None else None
            k, v = layer.read(rows, slots, q.dtype)
            return attend(q, k, v, Mask(offset, mask.window, given), scoring, return_lse=True)

        spans = layer.spans(tokens, size) or [
            (slice(0, 0), slice(0, 0))
        ]  # this rank may have none of them
        return reduce(merge, [over(*span) for span in spans])

    return across_ranks(q, layer, over_own_tokens)


def across_ranks(
    q: Tensor, layer: Layer, over_own_tokens: Callable[[Tensor, range], PartialAttention]
) -> PartialAttention:
    """Queries go to the tokens and results come back, in collectives whose size does not depend on the context."""
    if layer.stride == 1:
        return over_own_tokens(q, layer.heads.q)
    part = (
        _within_tp(q, layer, over_own_tokens)
        if layer.heads.kv_ranks.size > 1
        else over_own_tokens(q, layer.heads.q)
    )
    if layer.heads.cp.size == 1:
        return part
    return _merged(
        layer.heads.cp.all_gather(torch.cat([part.out, part.lse[..., None]], -1))
    )  # they have equal queries


def _within_tp(
    q: Tensor, layer: Layer, over_own_tokens: Callable[[Tensor, range], PartialAttention]
) -> PartialAttention:
    group, by_rank = layer.heads.kv_ranks, layer.heads.q_by_kv_rank
    out, lse = over_own_tokens(
        concatenate(q, group, 1, by_rank), range(by_rank[0].start, by_rank[-1].stop)
    )
    sizes = [len(heads) for heads in by_rank]
    results = torch.cat([out, lse[..., None]], -1).split_with_sizes(sizes, 1)  # in the wider dtype
    parts = group.all_to_all(torch.stack([pad_to(result, 1, max(sizes)) for result in results]))
    return _merged(parts.narrow(2, 0, sizes[group.rank]))


def _merged(parts: Tensor) -> PartialAttention:
    return reduce(merge, map(PartialAttention, parts[..., :-1].unbind(), parts[..., -1].unbind()))


def _refuse_backward(gradient: Tensor) -> None:
    raise RuntimeError(
        "gradients do not flow through a ShardedCache; train without a cache or with a DynamicCache"
    )
