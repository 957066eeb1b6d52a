"""Which keys each query sees, as a rule from which any tile of the mask can be made."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    """A key is seen if every field allows it. `Mask()` hides nothing, and `Mask(0)` is causal.

    Attributes:
        offset: If set, query i sees only the keys up to i + offset.
        window: If set, it sees only the last `window` of those.
        given: (B or 1, H or 1, Q or 1, K). True attends, and floats are added to the scores.
        bias: A function from slices of the queries and of the keys to that tile of a term that is
            added to the scores.
        documents: The lengths of the documents that the keys consist of, for each row or once for
            all rows. A query sees only its own document.
    """

    offset: int | None = None
    window: int | None = None
    given: Tensor | None = None
    bias: Callable[[slice, slice], Tensor] | None = None
    documents: Sequence[Sequence[int]] | None = None

    @property
    def is_by_key(self) -> bool:
        """Whether any `given` mask is the same for all heads and queries, as padding is."""
        return self.given is None or self.given.shape[1:3] == (1, 1)

    @property
    def is_learned(self) -> bool:
        """Whether the `given` mask needs a gradient."""
        return self.given is not None and self.given.requires_grad

    @property
    def has_spans(self) -> bool:
        """Whether the result of `spans` describes the whole of this mask."""
        return self.bias is None and self.is_by_key and not self.is_learned

    def keys(self, queries: slice, count: int) -> slice:
        """Return the span of the `count` keys outside which the `queries` see nothing."""
        if self.offset is None:
            return slice(0, count)
        stop = max(0, min(count, queries.stop + self.offset))
        if not self.window:
            return slice(0, stop)
        start = max(0, queries.start + self.offset - self.window + 1)
        return slice(min(start, stop), stop)

    def spans(
        self, q_len: int, k_len: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Describe the mask as one span of keys for each query, as the flash kernel takes it.

        Returns:
            Each query's first key, (B or 1, Q); the key after its last, of the same shape; and
            what is added to each key's scores, (B or 1, K) or None.
        """
        queries = torch.arange(q_len, device=device)[None]
        if self.offset is None:
            stops = torch.full_like(queries, k_len)
        else:
            stops = queries + (self.offset + 1)
        if self.window and self.offset is not None:
            starts = stops - self.window
        else:
            starts = torch.zeros_like(stops)
        if self.documents:
            own_keys = queries + (self.offset or 0)
            starts = starts.maximum(_document_starts(self.documents, own_keys, k_len))
        starts = starts.clamp(0, k_len)
        stops = stops.clamp(0, k_len)

        bias = None
        if self.given is not None:
            bias = apply_mask(torch.zeros((), device=device), self.given[:, 0, 0])
            # The spans leave out the padding at either end of a row.
            is_seen = (~bias.isneginf()).byte()
            starts = starts.maximum(is_seen.argmax(1, keepdim=True))
            stops = stops.minimum(k_len - is_seen.flip(1).argmax(1, keepdim=True))
        starts, stops = torch.broadcast_tensors(starts, stops)
        return starts, stops, bias

    def band(self, queries: slice, keys: slice) -> tuple[int | None, int | None]:
        """Return the lowest and the highest visible diagonal of a tile, as `tril` counts them.

        An edge of the band that hides nothing of the tile is None.
        """
        if self.offset is None:
            return None, None
        diagonal = queries.start + self.offset - keys.start
        low = None
        high = None
        if diagonal < keys.stop - keys.start - 1:  # the first query does not see the last key
            high = diagonal
        if self.window:
            oldest = diagonal - self.window + 1
            if oldest + queries.stop - queries.start > 1:  # nor the last query the first key
                low = oldest
        return low, high

    def needs_built_mask(self, queries: slice, keys: slice) -> bool:
        """Whether SDPA would need a queries × keys tensor that nobody has made yet."""
        low, high = self.band(queries, keys)
        if self.bias is not None or low is not None:
            return True
        # SDPA's `is_causal` knows only the main diagonal, and does not go with a mask.
        return high is not None and (high != 0 or self.given is not None)

    def tile(self, queries: slice, keys: slice, like: Tensor) -> tuple[Tensor | None, bool]:
        """Return SDPA's `attn_mask` and `is_causal` for one tile. Floats get `like`'s dtype."""
        low, high = self.band(queries, keys)
        mask = self.given
        if mask is not None:
            rows = queries if mask.shape[2] > 1 else slice(None)
            mask = mask[:, :, rows, keys]
            if mask.is_floating_point():
                mask = mask.to(like.dtype)
        if not self.needs_built_mask(queries, keys):
            is_causal = high is not None
            return mask, is_causal

        if self.bias is not None:
            mask = _combine(mask, self.bias(queries, keys).to(like.dtype))
        if low is not None or high is not None:
            shape = (1, 1, queries.stop - queries.start, keys.stop - keys.start)
            band = like.new_ones(shape, dtype=torch.bool)
            if high is not None:
                band = band.tril(high)
            if low is not None:
                band = band.triu(low)
            mask = _combine(mask, band)
        return mask, False


def apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """Add a mask of floats to the scores, or set them to -inf where a boolean one is False."""
    if mask.is_floating_point():
        return scores + mask
    return scores.where(mask, -torch.inf)


def for_heads(mask: Tensor | None, heads: range) -> Tensor | None:
    """Return the share of those `heads` in a mask of (B or 1, all heads or 1, Q or 1, K)."""
    if mask is None or mask.shape[1] == 1:
        return mask
    return mask[:, heads.start : heads.stop]


def _combine(first: Tensor | None, second: Tensor) -> Tensor:
    """Return one mask that does what both do. Either may be boolean or additive."""
    if first is None:
        return second
    if first.is_floating_point():
        return apply_mask(first, second)
    if second.is_floating_point():
        return apply_mask(second, first)
    return first & second


def _document_starts(documents: Sequence[Sequence[int]], keys: Tensor, k_len: int) -> Tensor:
    """For `keys` (1, Q), return the first key of each one's document in each row, (rows, Q)."""
    # The rows are laid end to end, so that one search serves them all.
    lengths = torch.tensor([0, *chain(*documents)], device="cpu")
    edges = lengths.cumsum(0).to(keys.device, non_blocking=True)
    row_starts = torch.arange(0, len(documents) * k_len, k_len, device=keys.device)[:, None]
    document = torch.searchsorted(edges, row_starts + keys, right=True) - 1
    return edges[document] - row_starts
