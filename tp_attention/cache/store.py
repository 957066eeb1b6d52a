"""K and V of all layers, and the one owner of how many tokens each sequence has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..parallel.layers.sequence import autocast_dtype
from .layer import Layer, LayerShape

# Among the ids:
UNKNOWN = -1  # given as an embedding
PADDING = -2
UNRECORDED = -3  # from a file without ids, whose owner vouches for it


class Placement(NamedTuple):
    """Where the new tokens of a forward pass go. Row r of the batch is sequence r of the store."""

    store: "Store"
    runs: list[tuple[slice, int]]  # adjacent rows of one length, and that length before the pass
    tentative: int  # how many of the last tokens are guesses, which a crop may take back
    uses_kernels: bool


class Store:
    """`lengths` and `oldest` are (layers, sequences). Layers differ in length only while modules are called singly."""

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        max_tokens: int,
        sequences: int,
        dtype: torch.dtype,
        device: torch.device,
        model_dtype: torch.dtype,
        try_kernels: "Callable[[Store, torch.dtype], str | None] | None" = None,
    ) -> None:
        self.max_tokens, self.sequences, self.dtype, self.device = (
            max_tokens,
            sequences,
            dtype,
            device,
        )
        self.model_dtype = model_dtype
        self._try_kernels = try_kernels
        self._obstacles: dict[
            torch.dtype, str | None
        ] = {}  # what `try_kernels` found, by the dtype of the step
        with torch.inference_mode(False):
            self.layers = [Layer(shape, max_tokens, sequences, dtype, device) for shape in shapes]
            self.ids = torch.empty(
                sequences, max_tokens, dtype=torch.int32, device=device
            )  # what K and V came from
            self.device_lengths = torch.zeros(
                sequences, dtype=torch.int32, device=device
            )  # a copy for the kernels
        # One array, so that one assignment, which no Ctrl-C can split, moves all of it.
        self._counts = np.zeros((2, len(shapes), sequences), np.int64)
        self.lengths, self.oldest = (
            self._counts
        )  # tokens so far, and the first that a window has not overwritten
        self._windows = np.array([[layer.window or max_tokens] for layer in self.layers])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.tensors)

    @property
    def rows(self) -> int:
        """How many sequences are in use."""
        return next(
            (row for row in range(self.sequences, 0, -1) if any(self.lengths[:, row - 1].tolist())),
            0,
        )

    def why_no_kernels(self) -> str | None:
        """What keeps decode steps from the kernels. The answer is the same on all ranks, and all must ask."""
        if self._try_kernels is None:
            return "the kernels have not been tried for this store"
        dtype = autocast_dtype(self.model_dtype, self.device)
        if dtype not in self._obstacles:
            self._obstacles[dtype] = self._try_kernels(self, dtype)
        return self._obstacles[dtype]

    def check_room(self, rows: int, new: int, layers: slice = slice(None)) -> None:
        if rows > self.sequences:
            raise ValueError(
                f"got {rows} rows (beams count) for a cache with batch_size={self.sequences}"
            )
        by_layer = (
            lengths := self.lengths[layers, :rows]
        ).tolist()  # lists are quicker at this size
        if by_layer.count(by_layer[0]) < len(by_layer):
            raise ValueError(
                f"the cache's layers hold {lengths.min()} to {lengths.max()} tokens; crop or reset it"
            )
        if (length := max(by_layer[0])) + new > self.max_tokens:
            raise ValueError(
                f"the cache is full: {length} + {new} tokens exceed max_tokens={self.max_tokens}"
            )

    @contextmanager
    def extend(
        self,
        rows: int,
        new: int,
        layers: slice = slice(None),
        ids: Tensor | None = None,
        tentative: int = 0,
    ) -> Iterator[Placement]:
        """Place `new` tokens after each of the first `rows` sequences. They count only if the body ends normally."""
        self.check_room(rows, new, layers)
        self.settle()
        lengths, oldest = self.lengths[layers, :rows], self.oldest[layers, :rows]
        placement = Placement(
            self, _runs(lengths[0].tolist()), tentative, new == 1 and not self.why_no_kernels()
        )
        for run, past in placement.runs:
            if not layers.start:
                self.ids[run, past : past + new] = UNKNOWN if ids is None else ids[run]
            if placement.uses_kernels:
                self.device_lengths[run].fill_(past)
        after = (
            lengths + new,
            np.maximum(oldest, lengths + (new - tentative) - self._windows[layers]),
        )
        if new == 1:  # it is written at once, over a token that even a second try does not need
            oldest[:] = after[1]
        yield placement
        self._counts[:, layers, :rows] = after
        if not tentative:
            self.settle()

    def settle(self) -> None:
        """Write those of the held tokens that count. After an interruption, the next call finishes it."""
        for index, layer in enumerate(self.layers):
            for k, v, rows, start in layer.held:
                length = int(self.lengths[index, rows.start])
                if length > start:
                    self.oldest[index, rows] = np.maximum(
                        self.oldest[index, rows], length - self._windows[index]
                    )
                    layer.write(k[:, :, : length - start], v[:, :, : length - start], rows, start)
            layer.held.clear()

    def why_no_crop(self, length: int) -> str | None:
        for index, layer in enumerate(self.layers if length else ()):
            if layer.first_needed(length) < (
                oldest := self.oldest[index][self.lengths[index] > length].max(initial=0)
            ):
                return f"layer {index} has a sliding window of {layer.window} and has dropped the tokens before {oldest}"
        return None

    def crop(self, length: int, rows: int | None = None) -> None:
        """Keep at most `length` tokens of the first `rows` sequences, and nothing of the others."""
        if reason := self.why_no_crop(length):
            raise ValueError(
                f"cannot crop to {length} tokens: {reason}; copy or save the cache at the length you need"
            )
        counts = np.minimum(self._counts, length)
        counts[:, :, self.sequences if rows is None else rows :] = 0
        self._counts[:] = counts
        self.settle()

    def adopt(
        self, rows: int, length: int, oldest: Sequence[int] = (0,), ids: Tensor | None = None
    ) -> None:
        """Count tokens that were written into the layers of an empty store, in each layer from `oldest` on."""
        self.ids[:rows, :length] = UNRECORDED if ids is None else ids
        first = np.maximum(np.array(oldest)[:, None], length - self._windows)
        self._counts[:, :, :rows] = np.full_like(first, length), first

    def copy_from(self, other: "Store", sources: Tensor) -> None:
        """Sequence i becomes `other`'s sequence `sources[i]`, and the rest empty. `other` may be this store."""
        other.settle()
        counts, rows = other._counts[:, :, sources.tolist()], len(sources)
        self.crop(0)  # an interruption leaves it empty, not mixed
        sources, longest = sources.to(self.device), int(counts.sum(0).max())
        self.ids[:rows, :longest] = other.ids[sources, :longest]
        for layer, source in zip(self.layers, other.layers, strict=True):
            used = slice(0, -(-longest // layer.stride))
            for target, tensor in zip(layer.tensors, source.tensors, strict=True):
                target[:, :rows, :, used] = tensor[:, :, :, used][:, sources]
        self._counts[:, :, :rows] = counts


def _runs(lengths: list[int]) -> list[tuple[slice, int]]:
    runs, start = [], 0
    for length, rows in groupby(lengths):
        runs.append((slice(start, start := start + len(list(rows))), length))
    return runs
