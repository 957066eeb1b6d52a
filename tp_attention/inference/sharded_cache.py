"""`ShardedCache`: a store for one model, with the runner that decodes from it."""

import copy
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..attention.causal import CausalBlock
from ..cache.interface import StoreCache
from ..cache.layer import FP8
from ..cache.store import UNKNOWN, UNRECORDED, Store
from ..parallel.sharding.inventory import unwrap
from ..parallel.sharding.model_state import mesh_of
from ..positions.rope import RotaryEmbedding
from . import cache_file
from .graphs.decode_trial import why_no_kernels
from .graphs.runner import DecodeRunner
from .model_watch import Stamp

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, FP8)
_STALE = (
    "the model's weights or adapters have changed since it filled this cache; call cache.reset(), or give `generate` "
    "the whole text"
)


class ShardedCache(StoreCache):
    """A transformers `Cache` for inference that is written in place and stores no token twice.

    `model` is a sharded transformers model, or any module that contains `GroupedQueryAttention` layers; these are
    numbered in the order of `model.modules()`. It takes batches of up to `batch_size` rows of `max_tokens` each.
    `dtype` defaults to the model's, and may be `torch.float8_e4m3fn`.
    """

    def __init__(
        self,
        model: nn.Module,
        max_tokens: int,
        batch_size: int = 1,
        dtype: torch.dtype | None = None,
    ):
        self.model, self.mesh = unwrap(model), mesh_of(model)
        super().__init__(make_store(model, max_tokens, batch_size, dtype), attentions_of(model))
        self._stamp: Stamp | None = None  # of the model as it was when it began to fill the cache
        self.runner = DecodeRunner(self.model, self.store, self.mesh)
        self.chunk_size = chunk_size_on(
            self.store.device
        )  # a transformers model feeds prompts in pieces of this many
        self.on_prefill: Callable[[int], object] | None = (
            None  # called with the tokens of each finished piece
        )

    def __deepcopy__(self, memo: dict) -> "ShardedCache":
        twin = ShardedCache(self.model, self.max_tokens, self.batch_size, self.store.dtype)
        twin.chunk_size, twin.runner.seen = self.chunk_size, self.runner.seen
        twin._stamp = copy.copy(self._stamp)
        twin.store.copy_from(self.store, torch.arange(self.batch_size, device="cpu"))
        return twin

    def save(self, path: str | os.PathLike, notes: dict[str, str] | None = None) -> None:
        """Write one safetensors file that loads at any TP size, with your `notes`. Every rank must call it."""
        cache_file.save(self.store, self.model, path, notes or {})

    def load(self, path: str | os.PathLike) -> dict[str, str]:
        """Replace the contents with a saved cache of the same model and return its notes. Every rank must call it."""
        notes = cache_file.load(self.store, self.model, path)
        self._stamp = Stamp(self.model)
        return notes

    def check_is_current(self) -> None:
        """Before a pass that is given only new tokens, and so cannot compute the old ones again."""
        if self._stamp is None or not self.get_seq_length():
            self._stamp = Stamp(self.model)
        elif self._stamp.has_other_versions(self.model):
            raise ValueError(_STALE)

    def refresh(self, has_whole_text: bool) -> None:
        """Before `generate`, drop the K and V that the model might now compute otherwise. Every rank must call it."""
        is_stale = self.runner.refresh()
        stamp = self._stamp if self.get_seq_length() else None
        if has_whole_text:
            is_stale = is_stale or (stamp is not None and stamp.may_be_stale(self.model))
        else:
            is_stale = stamp is not None and stamp.has_other_weights(self.model)
        if is_stale := any(self.mesh.cp_tp.gather_objects(is_stale)):
            if not has_whole_text:
                raise ValueError(_STALE)
            self.reset()
        if is_stale or stamp is None:
            self._stamp = Stamp(self.model)

    def keep_prefix(self, prompt: Tensor) -> None:
        """Keep only what serves `prompt`: (rows, length) ids as the store notes them. Its last token is never kept.

        A token that was or is given as an embedding matches none. One from a file without ids matches any.
        """
        store, past, (rows, length) = self.store, self.get_seq_length(), prompt.shape
        if (
            not past or rows > self.batch_size or length > self.max_tokens
        ):  # the pass refuses what cannot fit
            return
        shared = min(rows, store.rows), min(past, length)
        held, wanted = (x[: shared[0], : shared[1]] for x in (store.ids, prompt.to(store.device)))
        unknown = held == UNRECORDED
        differences = (((held != wanted) | (held == UNKNOWN)) & ~unknown).any(0).nonzero()
        common = int(differences[0]) if len(differences) else shared[1]
        if common == past < length and rows == store.rows:
            return
        if not len(differences) and unknown.any():
            raise ValueError(
                f"the cache holds {past} tokens and the input {length}, in {store.rows} and {rows} rows; pass the "
                "whole text, and crop the cache to a shorter prefix of it or reset it"
            )
        rope_differs = any(
            isinstance(each.rope, RotaryEmbedding)
            and each.rope.depends_on_length(max(past, length))
            for each in self.attentions
        )
        keep = 0 if rope_differs or rows > store.rows else min(common, length - 1)
        if reason := store.why_no_crop(keep):
            raise ValueError(
                f"this prompt can use only the first {keep} of the {past} tokens in the cache, which cannot go back "
                f"there: {reason}; call cache.reset(), or load a copy of that length"
            )
        store.crop(keep, rows)


def attentions_of(model: nn.Module) -> list[CausalBlock]:
    if not (found := [module for module in model.modules() if isinstance(module, CausalBlock)]):
        raise ValueError(
            f"{type(model).__name__} has no GroupedQueryAttention; pass it to tpa.parallelize first"
        )
    return found


def chunk_size_on(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 512


def make_store(
    model: nn.Module,
    max_tokens: int,
    batch_size: int,
    dtype: torch.dtype | None,
    pooled: bool = False,
) -> Store:
    """In a pool, the layers with a window keep all tokens too."""
    if max_tokens < 1 or batch_size < 1:
        raise ValueError(
            f"max_tokens and batch_size must be positive, got {max_tokens} and {batch_size}"
        )
    if max_tokens * batch_size >= 2**31:
        raise ValueError(
            f"max_tokens × batch_size must be below 2**31, got {max_tokens} × {batch_size}"
        )
    attentions = attentions_of(model)
    weight = next(attentions[0].get_submodule(attentions[0].output_name).parameters())
    if (dtype := dtype or weight.dtype) not in _DTYPES:
        raise ValueError(
            f"a cache cannot be stored as {dtype}; use one of {', '.join(map(str, _DTYPES))}"
        )
    shapes = [
        each.cache_shape()._replace(window=None if pooled else each.window) for each in attentions
    ]
    try_kernels = partial(why_no_kernels, attentions, mesh_of(model).cp_tp, pooled)
    try:
        return Store(
            shapes, max_tokens, batch_size, dtype, weight.device, weight.dtype, try_kernels
        )
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        raise torch.OutOfMemoryError(
            f"a cache of max_tokens={max_tokens} and batch_size={batch_size} does not fit; see `tp-attention plan`"
        ) from error
