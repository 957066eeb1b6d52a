"""A store behind transformers' `Cache` interface.

In that interface all rows have one length, and padding takes up columns like any other token.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin

from .store import Placement, Store


class StoreCache(Cache):
    """The part of `ShardedCache` that transformers and the attention modules call.

    Args:
        store: It holds K and V, and their lengths.
        attentions: The layers whose K and V those are, in the order of the store's layers.
    """

    def __init__(self, store: Store, attentions: Sequence[nn.Module]) -> None:
        super().__init__(layers=[_LayerView(store, index) for index in range(len(store.layers))])
        self.attentions = attentions
        self.store = store
        self.max_tokens = store.max_tokens

    @property
    def nbytes(self) -> int:
        """The number of bytes that are allocated for K, V and recurrent states on this rank."""
        return self.store.nbytes

    @property
    def batch_size(self) -> int:
        """The number of rows that the cache has room for."""
        return self.store.sequences

    def check_serves(self, attentions: Sequence[nn.Module]) -> None:
        """Check that the cache was made for these layers.

        Args:
            attentions: All of a model's attention layers, or a single one.

        Raises:
            ValueError: If it was made for others.
        """
        if attentions == self.attentions:
            return
        if len(attentions) == 1 and attentions[0] in self.attentions:
            return
        raise ValueError(
            "this ShardedCache was made for another model, or before the model's layers changed; "
            "make one with tpa.ShardedCache(model, ...)"
        )

    def crop(self, tokens: int) -> None:
        """Drop the last tokens of every row. Every rank must call it alike.

        Args:
            tokens: How many to keep or, if it is negative, how many to drop. As in transformers,
                0 changes nothing.

        Raises:
            ValueError: If a sliding window has already dropped tokens that would be needed again,
                or the model has a recurrent state, which cannot go back.
        """
        tokens = int(tokens)  # `generate` may pass a tensor
        length = int(self.store.lengths[:, 0].min())
        if tokens > 0:
            self.store.crop(min(tokens, length))
        else:
            self.store.crop(max(0, length + tokens))

    def reset(self) -> None:
        """Drop all tokens, and keep the memory. Every rank must call it."""
        self.store.crop(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Move, repeat or drop rows, as beam search does. Every rank must call it alike.

        Args:
            beam_idx: (rows,). Row i becomes what row `beam_idx[i]` was, and further rows empty.

        Raises:
            ValueError: If it has more rows than `batch_size`.
        """
        if len(beam_idx) > self.batch_size:
            raise ValueError(
                f"got {len(beam_idx)} rows (beams count) for a cache with "
                f"batch_size={self.batch_size}"
            )
        self.store.copy_from(self.store, torch.as_tensor(beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Raise a `TypeError`, since the cache keeps its batch size."""
        raise TypeError(
            "a ShardedCache keeps its batch size; "
            f"build it with batch_size={self.batch_size * repeats}"
        )

    def batch_select_indices(self, indices: Tensor) -> None:
        """Raise a `TypeError`, since the cache keeps its batch size. `reorder_cache` moves rows."""
        raise TypeError("a ShardedCache keeps its batch size; use reorder_cache to move rows")

    def extend(
        self,
        rows: int,
        new: int,
        layer_idx: int | None = None,
        ids: Tensor | None = None,
        tentative: int = 0,
    ) -> AbstractContextManager[Placement]:
        """Place the tokens of a forward pass. Models and modules call it, on every rank.

        Args:
            rows: The number of rows in the batch.
            new: The number of new tokens in each row.
            layer_idx: The layer, for the call of a single module. None means all layers.
            ids: (rows, new). The new tokens' ids, if they are known.
            tentative: How many of the last tokens are guesses, which a crop may take back.

        Returns:
            A context manager to run the pass in. The tokens count only if that ends normally.

        Raises:
            ValueError: If there is no such layer, or the cache holds another number of rows.
        """
        if layer_idx is None:
            layers = slice(None)
        elif 0 <= layer_idx < len(self.layers):
            layers = slice(layer_idx, layer_idx + 1)
        else:
            raise ValueError(
                f"layer_idx={layer_idx}, but this cache was built for {len(self.layers)} "
                "attention layers"
            )
        rows_in_use = self.store.rows
        # More rows than there is room for are refused by the store, in its own words.
        if rows <= self.batch_size and rows_in_use not in (0, rows):
            raise ValueError(
                f"got {rows} rows (beams count) for a cache that holds {rows_in_use}; "
                "reset it for a new batch"
            )
        return self.store.extend(rows, new, layers, ids=ids, tentative=tentative)


class _LayerView(CacheLayerMixin):
    """Answers transformers' questions about one layer of a store, and refuses its writes."""

    is_compileable = False  # or `generate` would compile on top of our CUDA graph
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Store, index: int) -> None:
        super().__init__()
        layer = store.layers[index]
        self.store = store
        self.index = index
        self.is_sliding = layer.window is not None
        self.is_initialized = True
        self.keys = layer.keys
        self.values = layer.values

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        raise TypeError(
            "a ShardedCache may hold only a part of the tokens and cannot return them; use it with "
            "GroupedQueryAttention or a model from tpa.from_pretrained or tpa.parallelize"
        )

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing, since everything is allocated already."""

    def get_seq_length(self) -> int:
        return int(self.store.lengths[self.index, 0])

    def get_max_length(self) -> int:
        return self.store.max_tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0
