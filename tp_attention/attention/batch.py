"""The one description of a batch: made once a forward pass, and read by every layer."""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..cache.reads import PoolPlacement
from ..cache.store import Placement
from ..parallel.communication.context import ContextSplit
from ..parallel.communication.group import Group
from ..parallel.layers.watchers import has_forward_hook
from ..positions.rope import RotaryEmbedding
from ..positions.rotation import Rotation

Value = TypeVar("Value")
BATCH = "tpa_batch"  # the keyword under which a model hands it down to its layers


class Batch:
    """Padded, packed and cached batches differ only in which of these are None."""

    def __init__(
        self,
        positions: Tensor,
        *,
        padding: Tensor | None = None,
        documents: list[list[int]] | None = None,
        mask: Tensor | None = None,
        placement: Placement | PoolPlacement | None = None,
        planned_length: int | Tensor = 0,
        context_split: ContextSplit | None = None,
    ) -> None:
        self.positions, self.length = positions, positions.shape[-1]  # (B or 1, Q)
        self.padding = padding  # (B, all tokens so far), False for padding
        self.documents = documents  # from `find_documents`
        self.mask = mask  # the caller's own, for all heads and all tokens so far; it alone governs
        self.placement = placement  # where the new tokens go in a store of ours
        self.planned_length = (
            planned_length  # of the whole prompt, if this is a chunk of it; or each token's own
        )
        self.context_split = context_split  # then `positions` and `length` are of this rank's tokens, and the masks of the whole row
        self.unread_mask: Tensor | None = (
            None  # what layers get in place of a mask, where a hook could change it
        )
        self._made: dict[Hashable, Any] = {}

    @property
    def uses_kernels(self) -> bool:
        """Whether this is a decode step that the Triton kernels take."""
        return self.placement is not None and self.placement.uses_kernels and self.mask is None

    def part(self, group: Group) -> "Batch":
        """This rank's tokens under context parallelism."""
        context_split, positions = (
            ContextSplit(self.length, group),
            torch.atleast_2d(self.positions),
        )
        # RoPE may depend on the last position, which one rank alone has.
        last = positions.max().add(1).clamp(min=self.planned_length).view(1, 1)
        return Batch(
            context_split.take(positions), padding=self.padding, documents=self.documents, mask=self.mask,
            planned_length=last.expand(len(positions), 2 * context_split.chunk), context_split=context_split,
        )  # fmt: skip

    def rotation(self, rope: nn.Module, dtype: torch.dtype) -> Rotation | None:
        """The tables of `rope` for these positions, made once for all layers. None if it has to be called."""
        if type(rope) is not RotaryEmbedding or has_forward_hook(rope):
            return None
        return self.once(
            (rope, dtype), lambda: rope.rotation(self.positions, dtype, self.planned_length)
        )

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What one layer works out serves the others."""
        if torch.compiler.is_compiling():
            return make()
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def find_documents(position_ids: Tensor, padding: Tensor | None = None) -> list[list[int]] | None:
    """Per row, the lengths of the documents that are packed into it; None if no row has two. Reads them on the host.

    A document starts where the position falls. One of a single token shows as 0 after 0, which counts only in a row
    that repeats no other position: there the repeats are meant.
    """
    positions, length = torch.atleast_2d(position_ids), position_ids.shape[-1]
    if length < 2:
        return None
    if padding is None:
        previous, compared = positions[:, :-1], torch.ones_like(positions[:, 1:], dtype=torch.bool)
    else:  # padding has arbitrary positions: compare each real token with the real one before it
        last_real = (torch.arange(length, device=padding.device) * padding).cummax(1).values[:, :-1]
        positions = positions.to(padding.device).expand_as(padding)
        previous, compared = (
            positions.gather(1, last_real),
            padding[:, 1:] & padding.gather(1, last_real),
        )
    repeats = compared & (positions[:, 1:] == previous)
    repeats_are_meant = (repeats & (previous != 0)).any(1, keepdim=True)
    restarts = (compared & (positions[:, 1:] < previous)) | (repeats & ~repeats_are_meant)
    if torch.compiler.is_compiling():  # a graph cannot take its shapes from the data
        torch._assert_async(
            ~restarts.any(), "packed documents need eager attention; position_ids restart here"
        )
        return None
    starts: list[list[int]] = [[0] for _ in positions]
    found = restarts.nonzero().tolist()
    for row, column in found:
        starts[row].append(column + 1)
    return (
        [[stop - start for start, stop in pairwise([*row, length])] for row in starts]
        if found
        else None
    )
