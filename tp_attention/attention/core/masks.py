"""Which keys each query sees, as a rule from which any tile of the mask can be made."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    """A key is seen if every field allows it. `Mask()` hides nothing, and `Mask(0)` is causal."""

    offset: int | None = None  # query i sees the keys up to i + offset
    window: int | None = None  # and only the last `window` of those
    given: Tensor | None = None  # (B or 1, H or 1, Q or 1, K): True attends, or additive
    bias: Callable[[slice, slice], Tensor] | None = (
        None  # (queries, keys) -> that tile of a term of the scores
    )
    documents: Sequence[Sequence[int]] | None = (
        None  # for each row, or for all: the lengths of the runs of keys
    )

    def keys(self, queries: slice, count: int) -> slice:
        """The span of `count` keys that `queries` can see at all."""
        if self.offset is None:
            return slice(0, count)
        stop = max(0, min(count, queries.stop + self.offset))
        return slice(
            min(stop, max(0, queries.start + self.offset - self.window + 1)) if self.window else 0,
            stop,
        )

    @property
    def is_by_key(self) -> bool:
        """Whether the `given` mask, if there is one, is the same for all heads and queries, as padding is."""
        return self.given is None or self.given.shape[1:3] == (1, 1)

    @property
    def has_spans(self) -> bool:
        """Whether `spans` can say it all."""
        return (
            self.bias is None
            and self.is_by_key
            and (self.given is None or not self.given.requires_grad)
        )

    def spans(
        self, q_len: int, k_len: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each query's first key and the one after its last, (B or 1, Q); and what is added to each key's scores."""
        queries = torch.arange(q_len, device=device)[None]
        stops = (
            torch.full_like(queries, k_len) if self.offset is None else queries + (self.offset + 1)
        )
        starts = (
            stops - self.window
            if self.window and self.offset is not None
            else torch.zeros_like(stops)
        )
        if self.documents:
            edges = (
                torch.tensor([0, *chain(*self.documents)], device="cpu")
                .cumsum(0)
                .to(device, non_blocking=True)
            )
            rows = torch.arange(0, len(self.documents) * k_len, k_len, device=device)[:, None]
            places = rows + queries + (self.offset or 0)
            starts = starts.maximum(edges[torch.searchsorted(edges, places, right=True) - 1] - rows)
        starts, stops, bias = starts.clamp(0, k_len), stops.clamp(0, k_len), None
        if self.given is not None:  # padding at either end is left out
            bias = hide(torch.zeros((), device=device), self.given[:, 0, 0])
            seen = (~bias.isneginf()).byte()
            starts = starts.maximum(seen.argmax(1, keepdim=True))
            stops = stops.minimum(k_len - seen.flip(1).argmax(1, keepdim=True))
        starts, stops = torch.broadcast_tensors(starts, stops)
        return starts, stops, bias

    def band(self, queries: slice, keys: slice) -> tuple[int | None, int | None]:
        """The lowest and highest visible diagonal of a tile; None for an edge that hides nothing."""
        if self.offset is None:
            return None, None
        high = queries.start + self.offset - keys.start
        low = high - self.window + 1 if self.window else None
        return (
            low if low is not None and low + queries.stop - queries.start > 1 else None,
            high if high < keys.stop - keys.start - 1 else None,
        )

    def needs_built_mask(self, queries: slice, keys: slice) -> bool:
        """Whether SDPA would need a queries × keys tensor that nobody has made yet."""
        low, high = self.band(queries, keys)
        if self.bias is not None or low is not None:
            return True
        return high is not None and (high != 0 or self.given is not None)

    def tile(self, queries: slice, keys: slice, like: Tensor) -> tuple[Tensor | None, bool]:
        """SDPA's `attn_mask` and `is_causal` for one tile."""
        low, high = self.band(queries, keys)
        mask = self.given
        if mask is not None:
            mask = mask[:, :, queries if mask.shape[2] > 1 else slice(None), keys]
            mask = mask.to(like.dtype) if mask.is_floating_point() else mask
        if not self.needs_built_mask(queries, keys):
            return mask, high is not None
        if self.bias is not None:
            mask = _combine(mask, self.bias(queries, keys).to(like.dtype))
        if low is not None or high is not None:
            band = like.new_ones(
                1, 1, queries.stop - queries.start, keys.stop - keys.start, dtype=torch.bool
            )
            band = band if high is None else band.tril(high)
            mask = _combine(mask, band if low is None else band.triu(low))
        return mask, False


def hide(scores: Tensor, mask: Tensor) -> Tensor:
    """Apply a boolean or additive mask."""
    return scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)


def _combine(first: Tensor | None, second: Tensor) -> Tensor:
    if first is None:
        return second
    if first.is_floating_point():
        return hide(first, second)
    return hide(second, first) if second.is_floating_point() else first & second


def whole_mask(
    mask: Tensor, name: str, q: Tensor, heads: int, keys: int, queries: int | None = None
) -> Tensor:
    """`with_four_dims`, for a mask that is additive if it is of floats, and else True or 1 to attend."""
    return with_four_dims(
        mask if mask.is_floating_point() else mask.bool(), name, q, heads, keys, queries
    )


def with_four_dims(
    mask: Tensor, name: str, q: Tensor, heads: int, keys: int, queries: int | None = None
) -> Tensor:
    """Check a user's mask, which covers all heads, and give it four dimensions. Three mean (batch, queries, keys)."""
    given, full = tuple(mask.shape), (q.shape[0], heads, queries or q.shape[2], keys)
    mask = mask[:, None] if mask.ndim == 3 else mask[(None,) * (4 - mask.ndim)]
    if mask.ndim != 4 or any(
        size not in (1, whole) for size, whole in zip(mask.shape, full, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {given}; expected one that broadcasts to (batch, heads, q, kv) = {full}"
        )
    return mask.to(q.device).expand(-1, -1, -1, keys)


def for_heads(mask: Tensor | None, heads: range) -> Tensor | None:
    return mask if mask is None or mask.shape[1] == 1 else mask[:, heads.start : heads.stop]
