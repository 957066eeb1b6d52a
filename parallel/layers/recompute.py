"""Ways to keep less for backward. All save through autograd, so activation checkpointing and offloading see it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..communication.group import Pending

MOST_PIECES = 16  # each adds to the weights' gradients, in their dtype
PIECE = {
    "cpu": 1024
}  # the fewest tokens that are worth a piece, by device; elsewhere four times as many


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def keep(tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """Save them now, outside the graph. The result reads them during backward, and they live as long as it does."""
    anchor: Any = _Keep.apply(
        torch.empty(0, requires_grad=True, device="cpu"), *(x.detach() for x in tensors)
    )
    return cache(lambda: anchor.grad_fn.saved_tensors)


def count_pieces(tokens: int, device: str) -> int:
    return max(1, min(MOST_PIECES, tokens // PIECE.get(device, 4 * PIECE["cpu"])))


def in_pieces(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int, count: int
) -> Tensor:
    """Apply a `function` that treats each token by itself to `count` pieces of `dim`. Backward computes each again."""
    pieces = list(zip(*(x.split(-(-x.shape[dim] // count), dim) for x in tensors), strict=True))
    if not torch.is_grad_enabled():
        return torch.cat([function(*piece) for piece in pieces], dim)
    # All are saved before any is used, so that a checkpoint around this stops its recomputation here.
    inputs = [x for piece in pieces for x in piece]
    read, places = keep(inputs), {_View.of(x): index for index, x in enumerate(inputs)}
    with saved_tensors_hooks(
        lambda x: places.get(_View.of(x), x.detach()),
        lambda kept: read()[kept] if isinstance(kept, int) else kept,
    ):
        return torch.cat(
            [checkpoint(function, *piece, use_reentrant=False) for piece in pieces], dim
        )


class RecomputedInput:
    """Runs a function without saving `whole` or any view of it. Backward gets it from `remake(source)`, once.

    Meanwhile it begins to remake that of the one that ran `before`, whose backward comes next.
    """

    def __init__(
        self, source: Tensor, remake: Callable[[Tensor], Pending], before: "RecomputedInput | None"
    ) -> None:
        self._saved, self._remake, self._before = [source], remake, before
        self._arrival: Pending | None = None
        self._whole: Tensor | None = None

    def run(self, function: Callable[[Tensor], Tensor], whole: Tensor) -> Tensor:
        self._storage = _View.of(whole).storage
        with saved_tensors_hooks(self._pack, self._unpack):
            result = function(whole)
        self._read, self._saved = keep(self._saved), []
        return result

    def _pack(self, x: Tensor) -> "int | _View":
        if (view := _View.of(x)).storage == self._storage:
            return view
        self._saved.append(x)
        return len(self._saved) - 1

    def _unpack(self, kept: "int | _View") -> Tensor:
        if isinstance(kept, int):
            return self._read()[kept]
        if self._whole is None:
            arrival = self._begin()
            if self._before and self._before._whole is None:
                self._before._begin()
            self._whole, self._arrival = arrival(), None
        return self._whole.as_strided(kept.shape, kept.strides, kept.offset)

    def _begin(self) -> Pending:
        self._arrival = self._arrival or self._remake(self._read()[0].detach())
        return self._arrival


class _View(NamedTuple):
    """Where a tensor lies. It does not keep that alive."""

    storage: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor) -> "_View":
        return cls(x.untyped_storage()._cdata, x.shape, x.stride(), int(x.storage_offset()))
