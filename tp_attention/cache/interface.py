"""A store behind transformers' `Cache` interface, in which all rows have one length and padding takes up columns."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin

from .store import Placement, Store


class StoreCache(Cache):
    def __init__(self, store: Store, attentions: Sequence[nn.Module]) -> None:
        super().__init__(layers=[_LayerView(store, index) for index in range(len(store.layers))])
        self.attentions = attentions  # whose K and V it stores
        self.store, self.max_tokens = store, store.max_tokens

    @property
    def nbytes(self) -> int:
        """What is allocated for K and V on this rank."""
        return self.store.nbytes

    @property
    def batch_size(self) -> int:
        return self.store.sequences

    def check_serves(self, attentions: Sequence[nn.Module]) -> None:
        """Given all of a model's attention layers, or a single one."""
        if attentions != self.attentions and not (
            len(attentions) == 1 and attentions[0] in self.attentions
        ):
            raise ValueError(
                "this ShardedCache was made for another model, or before the model's layers changed; make one with "
                "tpa.ShardedCache(model, ...)"
            )

    def crop(self, tokens: int) -> None:
        """Keep the first `tokens`, or drop the last `-tokens`. As in transformers, `crop(0)` changes nothing."""
        length, tokens = (
            int(self.store.lengths[:, 0].min()),
            int(tokens),
        )  # `generate` may pass a tensor
        self.store.crop(min(tokens, length) if tokens > 0 else max(0, length + tokens))

    def reset(self) -> None:
        self.store.crop(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row i becomes what row `beam_idx[i]` was."""
        if len(beam_idx) > self.batch_size:
            raise ValueError(
                f"got {len(beam_idx)} rows (beams count) for a cache with batch_size={self.batch_size}"
            )
        self.store.copy_from(self.store, torch.as_tensor(beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        raise TypeError(
            f"a ShardedCache keeps its batch size; build it with batch_size={self.batch_size * repeats}"
        )

    def batch_select_indices(self, indices: Tensor) -> None:
        raise TypeError("a ShardedCache keeps its batch size; use reorder_cache to move rows")

    def extend(
        self,
        rows: int,
        new: int,
        layer_idx: int | None = None,
        ids: Tensor | None = None,
        tentative: int = 0,
    ) -> AbstractContextManager[Placement]:
        """`Store.extend`, for a pass through all layers or for one module's call."""
        if layer_idx is not None and not 0 <= layer_idx < len(self.layers):
            raise ValueError(
                f"layer_idx={layer_idx}, but this cache was built for {len(self.layers)} attention layers"
            )
        if rows <= self.batch_size and (held := self.store.rows) not in (0, rows):
            raise ValueError(
                f"got {rows} rows (beams count) for a cache that holds {held}; reset it for a new batch"
            )
        layers = slice(None) if layer_idx is None else slice(layer_idx, layer_idx + 1)
        return self.store.extend(rows, new, layers, ids, tentative)


class _LayerView(CacheLayerMixin):
    is_compileable = False  # or `generate` would compile on top of our CUDA graph
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Store, index: int) -> None:
        super().__init__()
        self.store, self.index = store, index
        self.is_sliding, self.is_initialized = store.layers[index].window is not None, True
        self.keys, self.values = store.layers[index].keys, store.layers[index].values

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        raise TypeError(
            "a ShardedCache may hold only a part of the tokens and cannot return them; "
            "use it with GroupedQueryAttention or a model from tpa.from_pretrained or tpa.parallelize"
        )

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Everything is allocated already."""

    def get_seq_length(self) -> int:
        return int(self.store.lengths[self.index, 0])

    def get_max_length(self) -> int:
        return self.store.max_tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0
