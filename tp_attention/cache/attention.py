"""Attention over a `ShardedLayer`, whose tokens may be dealt among the ranks that share a KV head."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from ..core import Part, Scoring, attend, attend_part, merge
from ..parallel.collectives import concatenate, pad_to
from ..rope import Rotation
from ..sight import Sight, for_heads
from .layer import ShardedLayer


def prefill(layer: ShardedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, sight: Sight) -> Tensor:
    """Several new tokens: they attend to the stored past, and locally to each other. `sight` covers all tokens."""
    past = layer.length
    new_mask = None if sight.mask is None else for_heads(sight.mask[..., past:], layer.heads)
    among_new = Sight(None if sight.offset is None else 0, sight.window, new_mask)
    if past == 0:
        out = attend(q, k, v, among_new, scoring)
    else:
        first = layer.first_needed(past)
        tokens = slice(first + layer.turn, past, layer.stride)
        count = len(range(past)[tokens])

        def over_past(q: Tensor, heads: range) -> Part:
            mask = None if sight.mask is None else for_heads(sight.mask[..., tokens], heads)
            behind = Sight(count if sight.window else None, sight.window, mask)
            return attend_part(q, layer.reader(q.dtype, first), count, behind, scoring)

        own = attend_part(q, lambda keys: (k[:, :, keys], v[:, :, keys]), k.shape[2], among_new, scoring)
        out = merge(_across_dealers(layer, q, over_past), own).out.to(q.dtype)
    layer.write(k, v, past)
    return out


def decode(layer: ShardedLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, mask: Tensor | None) -> Tensor:
    """One new token: store it, then attend to all that is stored. The plain twin of `decode_with_kernels`."""
    layer.write(k, v, layer.length)
    count = layer.filled(layer.length + 1)
    if mask is not None:
        mask = mask[..., layer.tokens(layer.length + 1)]
    if layer.stride == 1 and layer.states.dtype == q.dtype:
        keys, values = layer.keys.narrow(2, 0, count), layer.values.narrow(2, 0, count)
        return attend(q, keys, values, Sight(mask=for_heads(mask, layer.heads)), scoring)

    def over_stored(q: Tensor, heads: range) -> Part:
        return attend_part(q, layer.reader(q.dtype), count, Sight(mask=for_heads(mask, heads)), scoring)

    return _across_dealers(layer, q, over_stored).out.to(q.dtype)


def decode_with_kernels(
    layer: ShardedLayer,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation | None,
    scoring: Scoring,
    padding: Tensor | None,
    cursor: Tensor,
) -> Tensor:
    """`decode` with the length read from `cursor` on the device, so that one CUDA graph serves every step."""
    from ..kernels.append import rotate_and_append
    from ..kernels.split_kv import attend_stored

    q = rotate_and_append(layer, q, k, v, rotation, cursor)
    return _across_dealers(layer, q, lambda q, _: attend_stored(layer, q, scoring, padding, cursor)).out.to(q.dtype)


def _across_dealers(layer: ShardedLayer, q: Tensor, over_own_tokens: Callable[[Tensor, range], Part]) -> Part:
    """Queries go to the tokens and results come back: two collectives, whose size does not depend on the context."""
    if layer.stride == 1:
        return over_own_tokens(q, layer.heads)
    by_rank = layer.dealers_heads
    out, lse = over_own_tokens(concatenate(q, layer.dealers, 1, by_rank), range(by_rank[0].start, by_rank[-1].stop))
    sizes = [len(heads) for heads in by_rank]
    results = torch.cat([out.to(lse.dtype), lse[..., None]], -1).split(sizes, 1)
    parts = layer.dealers.all_to_all(torch.stack([pad_to(result, 1, max(sizes)) for result in results]))
    parts = parts[:, :, : len(layer.heads)]
    return reduce(merge, (Part(part[..., :-1], part[..., -1]) for part in parts))
