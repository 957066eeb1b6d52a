"""`ShardedCache`: the store of K and V for one model, with the runner that decodes from it."""

import copy
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..attention.causal import CausalBlock
from ..attention.delta import recurrences_of
from ..cache.interface import StoreCache
from ..cache.layer import FP8
from ..cache.store import UNKNOWN, UNRECORDED, Store
from ..parallel.sharding.inventory import unwrap
from ..parallel.sharding.model_state import mesh_of
from ..positions.rope import RotaryEmbedding
from . import cache_file
from .graphs.decode_trial import why_no_kernels
from .graphs.runner import DecodeRunner
from .model_watch import WeightsStamp

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, FP8)
_STALE_MESSAGE = (
    "the model's weights or adapters have changed since it filled this cache; call cache.reset(), "
    "or give `generate` the whole text"
)


class ShardedCache(StoreCache):
    """A transformers `Cache` for inference that is written in place and stores no token twice.

    Pass it as `past_key_values`. Given the whole text, `generate` keeps the prefix that the cache
    holds already and computes only the rest. Every rank of the replica makes its own cache, with
    the same arguments.

    Args:
        model: A sharded transformers model, or any module that contains `GroupedQueryAttention`
            layers. They are numbered in the order of `model.modules()`.
        max_tokens: The most tokens in a row, padding included.
        batch_size: The most rows in a batch. Beams count as rows.
        dtype: The dtype of K and V. It defaults to the model's, and may be `torch.float8_e4m3fn`.

    Attributes:
        chunk_size: A transformers model feeds a prompt in chunks of this many tokens.
        on_prefill: None, or a function that is called with the size of each finished chunk.

    Raises:
        ValueError: If the model has no sharded attention, or a size or the dtype is invalid.
        torch.OutOfMemoryError: If the cache does not fit.
    """

    def __init__(
        self,
        model: nn.Module,
        max_tokens: int,
        batch_size: int = 1,
        dtype: torch.dtype | None = None,
    ):
        self.model = unwrap(model)
        self.mesh = mesh_of(model)
        super().__init__(make_store(model, max_tokens, batch_size, dtype), attentions_of(model))
        self.runner = DecodeRunner(self.model, self.store, self.mesh)
        self.chunk_size = default_chunk_size(self.store.device)
        self.on_prefill: Callable[[int], object] | None = None
        self._stamp: WeightsStamp | None = None  # of the model when it began to fill the cache

    def __deepcopy__(self, memo: dict) -> "ShardedCache":
        """Copy the tokens, but not the model."""
        twin = ShardedCache(self.model, self.max_tokens, self.batch_size, self.store.dtype)
        twin.chunk_size = self.chunk_size
        twin.runner.fingerprint = self.runner.fingerprint
        twin._stamp = copy.copy(self._stamp)
        twin.store.copy_from(self.store, torch.arange(self.batch_size, device="cpu"))
        return twin

    def save(self, path: str | os.PathLike, notes: dict[str, str] | None = None) -> None:
        """Write one safetensors file that loads at any TP size. Every rank must call it.

        Args:
            path: The file to write. It may replace an earlier cache, and nothing else.
            notes: Strings of your own, which `load` gives back.

        Raises:
            FileExistsError: If `path` holds something other than a saved cache.
        """
        cache_file.save(self.store, self.model, path, notes or {})

    def load(self, path: str | os.PathLike) -> dict[str, str]:
        """Replace the contents with a saved cache of the same model. Every rank must call it.

        Args:
            path: A file that `save` wrote, in any layout and any dtype.

        Returns:
            The notes that were saved with it.

        Raises:
            ValueError: If the file is damaged, is from another model, or does not fit.
        """
        notes = cache_file.load(self.store, self.model, path)
        self._stamp = WeightsStamp(self.model)
        return notes

    def check_is_current(self) -> None:
        """Refuse to go on if the model's weights or adapters have changed.

        The model calls it before a pass that is given only new tokens, and so cannot compute the
        old ones again. It does not communicate.
        """
        if self._stamp is None or not self.get_seq_length():
            self._stamp = WeightsStamp(self.model)
        elif self._stamp.has_other_versions(self.model):
            raise ValueError(_STALE_MESSAGE)

    def refresh(self, has_whole_text: bool) -> None:
        """Drop the K and V that the model might now compute otherwise.

        `generate` calls it first, on every rank.

        Args:
            has_whole_text: Whether the caller can compute the cached tokens again.

        Raises:
            ValueError: If it cannot, and the weights or adapters have changed.
        """
        has_changed = self.runner.refresh()
        stamp = self._stamp if self.get_seq_length() else None
        if has_whole_text:
            # Starting over is always right, so any doubt is reason enough.
            is_stale_here = has_changed or (stamp is not None and stamp.may_be_stale(self.model))
        else:
            is_stale_here = stamp is not None and stamp.has_other_weights(self.model)

        is_stale = any(self.mesh.cp_tp.gather_objects(is_stale_here))
        if is_stale and not has_whole_text:
            raise ValueError(_STALE_MESSAGE)
        if is_stale:
            self.reset()
        if is_stale or stamp is None:
            self._stamp = WeightsStamp(self.model)

    def keep_prefix(self, prompt: Tensor) -> None:
        """Keep only the tokens that `prompt` starts with. Its last token is never kept.

        `generate` calls it before the first pass, on every rank. A token that was or is given as an
        embedding matches none, and one from a file without ids matches any.

        Args:
            prompt: (rows, length) token ids, marked for padding and embeddings as the store's are.

        Raises:
            ValueError: If a sliding window has dropped tokens that the shorter text needs, or if
                the cache's ids are not known and the prompt does not simply extend it.
        """
        store = self.store
        past = self.get_seq_length()
        rows, length = prompt.shape
        if not past or rows > self.batch_size or length > self.max_tokens:
            return  # the pass itself refuses what cannot fit

        overlap = min(past, length)
        shared_rows = min(rows, store.rows)
        held = store.ids[:shared_rows, :overlap]
        common = _matching_columns(held, prompt[:shared_rows, :overlap].to(store.device))
        if common == past and past < length and rows == store.rows:
            return
        if common == overlap and (held == UNRECORDED).any():
            raise ValueError(
                f"the cache holds {past} tokens and the input {length}, in {store.rows} and {rows} "
                "rows; pass the whole text, and crop the cache to a shorter prefix of it or reset "
                "it"
            )

        keep = min(common, length - 1)
        if rows > store.rows or self._rope_depends_on(max(past, length)):
            keep = 0
        if store.states and keep < past:  # they cannot go back, so all is computed again
            keep = 0
        if reason := store.why_no_crop(keep):
            raise ValueError(
                f"this prompt can use only the first {keep} of the {past} tokens in the cache, "
                f"which cannot go back there: {reason}; call cache.reset(), or load a copy of that "
                "length"
            )
        store.crop(keep, rows)

    def _rope_depends_on(self, length: int) -> bool:
        """Say whether RoPE turns the keys of a text this long otherwise than a shorter one's."""
        ropes = [attention.rope for attention in self.attentions]
        return any(
            isinstance(rope, RotaryEmbedding) and rope.depends_on_length(length) for rope in ropes
        )


def _matching_columns(held: Tensor, given: Tensor) -> int:
    """Count the first columns in which every row of `held` and `given` has the same token."""
    differs = (held != given) | (held == UNKNOWN)
    differs &= held != UNRECORDED
    columns = differs.any(0).nonzero()
    if len(columns):
        return int(columns[0])
    return held.shape[1]


def attentions_of(model: nn.Module) -> list[CausalBlock]:
    """Return the attention layers that store K and V, in the order of `model.modules()`."""
    attentions = [
        module
        for module in model.modules()
        if isinstance(module, CausalBlock) and not module.reuses_kv
    ]
    if not attentions:
        raise ValueError(
            f"{type(model).__name__} has no GroupedQueryAttention, and is no sharded decoder laid "
            "out like Llama. ShardedCache and Engine serve only those: pass such a model to "
            "tpa.parallelize first, and let any other generate with its own cache"
        )
    return attentions


def default_chunk_size(device: torch.device) -> int:
    """Return how many tokens of a prompt go into one forward pass."""
    return 4096 if device.type == "cuda" else 512


def make_store(
    model: nn.Module,
    max_tokens: int,
    batch_size: int,
    dtype: torch.dtype | None,
    pooled: bool = False,
) -> Store:
    """Allocate K and V for `model`.

    In a `pooled` store even a sliding layer keeps all tokens, and recurrent states are the pool's.
    """
    if max_tokens < 1 or batch_size < 1:
        raise ValueError(
            f"max_tokens and batch_size must be positive, got {max_tokens} and {batch_size}"
        )
    if max_tokens * batch_size >= 2**31:
        raise ValueError(
            f"max_tokens × batch_size must be below 2**31, got {max_tokens} × {batch_size}"
        )
    attentions = attentions_of(model)
    output_projection = attentions[0].get_submodule(attentions[0].output_name)
    weight = next(output_projection.parameters())
    dtype = dtype or weight.dtype
    if dtype not in _DTYPES:
        raise ValueError(
            f"a cache cannot be stored as {dtype}; use one of {', '.join(map(str, _DTYPES))}"
        )

    shapes = []
    for attention in attentions:
        window = None if pooled else attention.window
        shapes.append(attention.cache_shape()._replace(window=window))
    try:
        return Store(
            shapes,
            max_tokens=max_tokens,
            sequences=batch_size,
            dtype=dtype,
            device=weight.device,
            model_dtype=weight.dtype,
            try_kernels=partial(why_no_kernels, attentions, mesh_of(model).cp_tp, pooled),
            state_shapes=[] if pooled else [each.state_shape for each in recurrences_of(model)],
        )
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        raise torch.OutOfMemoryError(
            f"a cache of max_tokens={max_tokens} and batch_size={batch_size} does not fit; see "
            "`tp-attention plan`"
        ) from error
