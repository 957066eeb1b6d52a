"""Ways to keep less for backward.

All of them save through autograd, so activation checkpointing and offloading see what they keep.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..communication.collectives import ceil_div
from ..communication.group import Pending
from ..torch_private import storage_id

MOST_PIECES = 16  # Each piece adds to the weights' gradients, which round in their own dtype.
PIECE = {"cpu": 1024}  # The fewest tokens that are worth a piece, by type of device.
_GPU_FACTOR = 4  # Other devices need this many times as many.


@dataclass(frozen=True)
class _View:
    """Where a tensor lies in memory. It does not keep the tensor alive."""

    storage: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor) -> "_View":
        return cls(storage_id(x), x.shape, x.stride(), int(x.storage_offset()))


class _Save(torch.autograd.Function):
    """A node whose only job is to hold saved tensors. Nothing runs its backward."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def _save_outside_graph(tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """Save `tensors` now, and return a function that reads them during backward.

    They live as long as that function does.
    """
    anchor = torch.empty(0, requires_grad=True, device="cpu")
    holder: Any = _Save.apply(anchor, *[x.detach() for x in tensors])
    return cache(lambda: holder.grad_fn.saved_tensors)


def count_pieces(tokens: int, device: str) -> int:
    """Return into how many pieces `in_pieces` should split that many tokens on a type of device."""
    fewest_tokens = PIECE.get(device, _GPU_FACTOR * PIECE["cpu"])
    return max(1, min(MOST_PIECES, tokens // fewest_tokens))


def in_pieces(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int, count: int
) -> Tensor:
    """Apply `function` to `count` pieces of the tokens in turn. Backward computes each again.

    Args:
        function: It takes a piece of each of `tensors`, and must treat each token by itself.
        tensors: The inputs.
        dim: The dimension of the tokens, in the inputs and in the result.
        count: The number of pieces.
    """
    splits = [x.split(ceil_div(x.shape[dim], count), dim) for x in tensors]
    pieces = list(zip(*splits, strict=True))
    if not torch.is_grad_enabled():
        return torch.cat([function(*piece) for piece in pieces], dim)

    # All inputs are saved before any is used, so that a checkpoint around this call can stop its
    # recomputation here. Each piece's own checkpoint then saves only their indices.
    inputs = [x for piece in pieces for x in piece]
    read_inputs = _save_outside_graph(inputs)
    indices = {_View.of(x): index for index, x in enumerate(inputs)}

    def pack(x: Tensor) -> int | Tensor:
        return indices.get(_View.of(x), x.detach())

    def unpack(packed: int | Tensor) -> Tensor:
        return read_inputs()[packed] if isinstance(packed, int) else packed

    with saved_tensors_hooks(pack, unpack):
        outputs = [checkpoint(function, *piece, use_reentrant=False) for piece in pieces]
        return torch.cat(outputs, dim)


class RecomputedInput:
    """Runs a function without saving its large input, which backward makes again, once.

    Args:
        source: A smaller tensor to keep in place of the input.
        remake: A function that begins to make the input from `source`.
        before: The instance that ran before this one. Its backward comes next, so this one's
            backward begins to remake its input too.
    """

    def __init__(
        self, source: Tensor, remake: Callable[[Tensor], Pending], before: "RecomputedInput | None"
    ) -> None:
        self._to_save = [source]
        self._remake = remake
        self._before = before
        self._arrival: Pending | None = None
        self._remade: Tensor | None = None

    def run(self, function: Callable[[Tensor], Tensor], whole: Tensor) -> Tensor:
        """Return `function(whole)`, and save neither `whole` nor any view of it."""
        self._storage = storage_id(whole)
        with saved_tensors_hooks(self._pack, self._unpack):
            result = function(whole)
        self._read_saved = _save_outside_graph(self._to_save)
        self._to_save = []
        return result

    def _pack(self, x: Tensor) -> int | _View:
        if storage_id(x) == self._storage:
            return _View.of(x)
        self._to_save.append(x)
        return len(self._to_save) - 1

    def _unpack(self, packed: int | _View) -> Tensor:
        if isinstance(packed, int):
            return self._read_saved()[packed]
        if self._remade is None:
            arrival = self._begin_remaking()
            if self._before is not None and self._before._remade is None:
                self._before._begin_remaking()
            self._remade = arrival()
            self._arrival = None
        return self._remade.as_strided(packed.shape, packed.strides, packed.offset)

    def _begin_remaking(self) -> Pending:
        if self._arrival is None:
            source = self._read_saved()[0]
            self._arrival = self._remake(source.detach())
        return self._arrival
