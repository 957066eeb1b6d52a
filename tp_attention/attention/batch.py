"""The one description of a batch: made once a forward pass, and read by every layer."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..cache.foreign import CachedTokens
from ..cache.reads import PoolPlacement
from ..cache.store import Placement
from ..parallel.communication.context import ContextSplit
from ..parallel.communication.group import Group
from ..parallel.layers.watchers import has_forward_hook
from ..positions.rope import RotaryEmbedding
from ..positions.rotation import Rotation
from .asserts import refuse_if
from .core.branches import Fork

Value = TypeVar("Value")
BATCH = "tpa_batch"  # the keyword under which a model hands the batch down to its layers


class Batch:
    """What attention must know of a forward pass, besides the hidden states.

    Padded, packed and cached batches differ only in which attributes are None.

    Attributes:
        positions: (B or 1, Q). The position of each new token.
        length: Q, the number of new tokens in a row.
        padding: (B, all tokens so far). False for padding.
        documents: For each row, the lengths of its packed documents, from `find_documents`.
        forks: For a single row of texts that share prefixes, its parts. It then has no documents.
        mask: The caller's own mask, for all heads and all tokens so far. It alone governs.
        placement: Where the new tokens go in a store of ours.
        planned_length: The length of the whole prompt, if this is a chunk of it. A tensor of
            (B or 1, Q) gives each token its own.
        context_split: Which tokens this rank has under context parallelism. `positions` and
            `length` are then of those tokens, and the masks are of the whole row.
        past: How many tokens a cache holds before these, in the rows of `padding`.
        axes: (3, B or 1, Q). The positions in time, height and width, for RoPE that has those.
        has_media: Whether images or other media are merged into these tokens.
        layer_masks: By layer type, masks like `mask` that the model has made for its images.
        reused_tokens: By layer, what one of transformers' caches has returned, for later layers
            that have no K and V of their own.
        unread_mask: What the layers get in place of a mask, where a hook could change it.
    """

    def __init__(
        self,
        positions: Tensor,
        *,
        padding: Tensor | None = None,
        documents: list[list[int]] | None = None,
        forks: Sequence[Fork] | None = None,
        mask: Tensor | None = None,
        placement: Placement | PoolPlacement | None = None,
        planned_length: int | Tensor = 0,
        context_split: ContextSplit | None = None,
        past: int = 0,
        axes: Tensor | None = None,
        has_media: bool = False,
    ) -> None:
        self.positions = positions
        self.length = positions.shape[-1]
        self.padding = padding
        self.documents = documents
        self.forks = forks
        self.mask = mask
        self.placement = placement
        self.planned_length = planned_length
        self.context_split = context_split
        self.past = past
        self.axes = axes
        self.has_media = has_media
        self.layer_masks: Mapping[object, Tensor] = {}
        self.reused_tokens: dict[int, CachedTokens] = {}
        self.unread_mask: Tensor | None = None
        self._made: dict[Hashable, Any] = {}

    @property
    def uses_kernels(self) -> bool:
        """Whether this is a decode step that the Triton kernels take."""
        return self.placement is not None and self.placement.uses_kernels and self.mask is None

    def part(self, group: Group) -> "Batch":
        """Return the batch of this rank's tokens, under context parallelism over `group`."""
        context_split = ContextSplit(self.length, group)
        positions = torch.atleast_2d(self.positions)
        # RoPE may depend on the last position, which one rank alone has. So every token is told.
        text_length = positions.max().add(1).clamp(min=self.planned_length)
        planned_length = text_length.view(1, 1).expand(len(positions), 2 * context_split.chunk)
        axes = None
        if self.axes is not None:
            axes = context_split.take(self.axes.movedim(0, 2)).movedim(2, 0)
        return Batch(
            context_split.take(positions),
            padding=self.padding,
            documents=self.documents,
            mask=self.mask,
            planned_length=planned_length,
            context_split=context_split,
            axes=axes,
            has_media=self.has_media,
        )

    def for_layer(self, layer_type: object) -> "Batch":
        """Return the batch as the layers of one type are to see it."""
        if layer_type not in self.layer_masks:
            return self
        batch = copy.copy(self)
        batch.mask = self.layer_masks[layer_type]
        return batch

    def rotation(self, rope: nn.Module, dtype: torch.dtype) -> Rotation | None:
        """Return the tables of `rope` for these positions, which are made once for all layers.

        None means that `rope` has to be called, because it is the user's own or has a hook.
        """
        if type(rope) is not RotaryEmbedding or has_forward_hook(rope):
            return None
        return self.once(
            (rope, dtype), lambda: rope.rotation(self.positions, dtype, self.planned_length)
        )

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return `make()`, and keep it under `key` so that one layer's work serves the others."""
        if torch.compiler.is_compiling():
            return make()
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def find_documents(position_ids: Tensor, padding: Tensor | None = None) -> list[list[int]] | None:
    """Find the documents that are packed into each row. This reads the positions on the host.

    Args:
        position_ids: (B or 1, Q), or (Q,).
        padding: (B, Q). False for padding.

    Returns:
        For each row, the lengths of its documents. None if no row has two.
    """
    length = position_ids.shape[-1]
    if length < 2:
        return None
    restarts = _find_restarts(torch.atleast_2d(position_ids), padding)
    if torch.compiler.is_compiling():  # a graph cannot take its shapes from the data
        message = "packed documents need eager attention; position_ids restart here"
        refuse_if(restarts.any(), message, may_read=False)
        return None

    found = restarts.nonzero().tolist()
    if not found:
        return None
    starts = [[0] for _ in range(len(restarts))]
    for row, column in found:
        starts[row].append(column + 1)
    return [[stop - start for start, stop in pairwise([*row, length])] for row in starts]


def _find_restarts(positions: Tensor, padding: Tensor | None) -> Tensor:
    """Return whether each token but the first starts a document, (rows, Q - 1).

    A document starts where the position falls. One of a single token shows as 0 after 0. That
    counts only in a row that repeats no other position, since elsewhere the repeats are meant.
    """
    if padding is None:
        previous = positions[:, :-1]
        is_compared = torch.ones_like(previous, dtype=torch.bool)
    else:
        # Padding has arbitrary positions, so each real token is compared with the real one before.
        columns = torch.arange(positions.shape[1], device=padding.device)
        last_real = (columns * padding).cummax(1).values[:, :-1]
        positions = positions.to(padding.device).expand_as(padding)
        previous = positions.gather(1, last_real)
        is_compared = padding[:, 1:] & padding.gather(1, last_real)

    current = positions[:, 1:]
    falls = is_compared & (current < previous)
    repeats = is_compared & (current == previous)
    repeats_are_meant = (repeats & (previous != 0)).any(1, keepdim=True)
    return falls | (repeats & ~repeats_are_meant)
