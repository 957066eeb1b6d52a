"""K, V and recurrent states of all layers, and the one owner of each sequence's length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..parallel.layers.sequence import autocast_dtype
from .layer import Layer, LayerShape
from .states import State, StateLayer, StateShape, copy_state

# What `Store.ids` holds in place of a token's id:
UNKNOWN = -1  # the token was given as an embedding
PADDING = -2
UNRECORDED = -3  # the token is from a file without ids, whose owner vouches for it


class Placement(NamedTuple):
    """Where the new tokens of a forward pass go. Row r of the batch is sequence r of the store."""

    store: "Store"
    runs: list[tuple[slice, int]]  # adjacent rows of one length, and that length before the pass
    tentative: int  # how many of the last tokens are guesses, which a crop may take back
    uses_kernels: bool


class Store:
    """Preallocated K and V for some sequences, with their lengths.

    Args:
        shapes: What each layer stores.
        max_tokens: The most tokens that a sequence may have.
        sequences: The number of sequences.
        dtype: The dtype in which K and V are stored.
        device: Where they are stored.
        model_dtype: The dtype of the model's weights.
        try_kernels: Tries the decode kernels for this store and the dtype of a step. It returns
            why they cannot be used, or None if they can.
        state_shapes: What each recurrent layer stores. With any, all sequences have one length.

    Attributes:
        lengths: (layers, sequences), on the host. The number of tokens so far. Layers differ in it
            only while attention modules are called singly.
        oldest: Of the same shape. The first token that a window has not overwritten.
        ids: (sequences, max_tokens). The tokens that K and V came from.
        device_lengths: (sequences,). A copy of the lengths for the kernels.
    """

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        max_tokens: int,
        sequences: int,
        dtype: torch.dtype,
        device: torch.device,
        model_dtype: torch.dtype,
        try_kernels: "Callable[[Store, torch.dtype], str | None] | None" = None,
        state_shapes: Sequence[StateShape] = (),
    ) -> None:
        self.max_tokens = max_tokens
        self.sequences = sequences
        self.dtype = dtype
        self.device = device
        self.model_dtype = model_dtype
        self._try_kernels = try_kernels
        # What `try_kernels` has found, by the dtype of the step.
        self._obstacles: dict[torch.dtype, str | None] = {}

        with torch.inference_mode(False):  # later calls may write to them outside that mode
            self.layers = [
                Layer(shape, max_tokens, rows=sequences, dtype=dtype, device=device)
                for shape in shapes
            ]
            self.states = [
                StateLayer(shape, sequences, model_dtype, device) for shape in state_shapes
            ]
            self.ids = torch.empty(sequences, max_tokens, dtype=torch.int32, device=device)
            self.device_lengths = torch.zeros(sequences, dtype=torch.int32, device=device)

        self._pending_length = 0  # that the recurrent layers' pending results belong to
        # Both are views of one array, so that one assignment, which no Ctrl-C splits, moves both.
        self._counts = np.zeros((2, len(shapes), sequences), np.int64)
        self.lengths = self._counts[0]
        self.oldest = self._counts[1]
        # (layers, 1): the most tokens that each layer keeps.
        self._windows = np.array([[layer.window or max_tokens] for layer in self.layers])

    @property
    def nbytes(self) -> int:
        """The number of bytes that are allocated for K, V and the states on this rank."""
        tensors = [tensor for layer in self.layers for tensor in layer.tensors]
        tensors += [tensor for layer in self.states for tensor in layer.state]
        return sum(tensor.nbytes for tensor in tensors)

    @property
    def rows(self) -> int:
        """How many sequences are in use, counted up to the last that has a token."""
        for row in reversed(range(self.sequences)):
            if any(self.lengths[:, row].tolist()):
                return row + 1
        return 0

    def why_no_kernels(self) -> str | None:
        """Say what keeps decode steps from the kernels. All ranks must ask, and get one answer."""
        if self._try_kernels is None:
            return "the kernels have not been tried for this store"
        dtype = autocast_dtype(self.model_dtype, self.device)
        if dtype not in self._obstacles:
            self._obstacles[dtype] = self._try_kernels(self, dtype)
        return self._obstacles[dtype]

    def check_room(self, rows: int, new: int, layers: slice = slice(None)) -> None:
        """Raise a `ValueError` unless those `layers` can take `new` tokens in the first `rows`."""
        if rows > self.sequences:
            raise ValueError(
                f"got {rows} rows (beams count) for a cache with batch_size={self.sequences}"
            )
        lengths = self.lengths[layers, :rows]
        by_layer = lengths.tolist()  # lists are quicker than arrays at this size
        layers_agree = by_layer.count(by_layer[0]) == len(by_layer)
        if not layers_agree:
            raise ValueError(
                f"the cache's layers hold {lengths.min()} to {lengths.max()} tokens; "
                "crop or reset it"
            )
        longest = max(by_layer[0])
        if longest + new > self.max_tokens:
            raise ValueError(
                f"the cache is full: {longest} + {new} tokens exceed max_tokens={self.max_tokens}"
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
        """Place `new` tokens after each of the first `rows` sequences, for a pass in the body.

        They count only if the body ends normally. `ids` are theirs, (rows, new), and the last
        `tentative` of them are guesses that a crop may take back.
        """
        self.check_room(rows, new, layers)
        self.settle()
        lengths = self.lengths[layers, :rows]
        oldest = self.oldest[layers, :rows]
        runs = _runs_of_equal_length(lengths[0].tolist())
        uses_kernels = new == 1 and not self.why_no_kernels()
        includes_first_layer = not layers.start
        for run, past in runs:
            if includes_first_layer:
                self.ids[run, past : past + new] = UNKNOWN if ids is None else ids[run]
            if uses_kernels:
                self.device_lengths[run].fill_(past)

        if self.states:
            past = int(lengths[0, 0])
            self._pending_length = past + new
            for state in self.states:
                state.begin(rows, is_first=past == 0, may_replay=uses_kernels)

        lengths_after = lengths + new
        oldest_after = np.maximum(oldest, lengths + (new - tentative) - self._windows[layers])
        if new == 1:  # it is written at once, over a token that even a second try does not need
            oldest[:] = oldest_after
        yield Placement(self, runs, tentative, uses_kernels)
        self._counts[:, layers, :rows] = (lengths_after, oldest_after)
        if not tentative:
            self.settle()

    def settle(self) -> None:
        """Do the layers' deferred writes, for those of their tokens that count by now.

        After an interruption, the next call finishes the work.
        """
        for index, layer in enumerate(self.layers):
            for write in layer.deferred:
                rows = write.rows
                length = int(self.lengths[index, rows.start])
                count = length - write.start
                if count > 0:
                    first_kept = length - self._windows[index]
                    self.oldest[index, rows] = np.maximum(self.oldest[index, rows], first_kept)
                    layer.write(write.k[:, :, :count], write.v[:, :, :count], rows, write.start)
            layer.deferred.clear()
        for state in self.states:
            if self.lengths[0, 0] == self._pending_length:
                state.accept()
            state.pending = None

    def why_no_crop(self, length: int) -> str | None:
        """Say which layer has dropped tokens that a sequence of `length` tokens would need."""
        if length == 0:
            return None
        if self.states and length < self.lengths[0, 0]:
            return "a recurrent state holds all of its tokens as one"
        return self._why_window_lacks(length)

    def _why_window_lacks(self, length: int) -> str | None:
        for index, layer in enumerate(self.layers):
            is_cropped = self.lengths[index] > length
            oldest = self.oldest[index][is_cropped].max(initial=0)
            if layer.first_needed(length) < oldest:
                return (
                    f"layer {index} has a sliding window of {layer.window} and has dropped the "
                    f"tokens before {oldest}"
                )
        return None

    def crop(self, length: int, rows: int | None = None) -> None:
        """Keep at most `length` tokens of the first `rows` sequences, and nothing of the others."""
        reason = self.why_no_crop(length)
        if reason:
            raise ValueError(
                f"cannot crop to {length} tokens: {reason}; "
                "copy or save the cache at the length you need"
            )
        counts = np.minimum(self._counts, length)
        if rows is not None:
            counts[:, :, rows:] = 0
        self._counts[:] = counts
        self.settle()

    @contextmanager
    def undone_on_failure(self, rows: int) -> Iterator[None]:
        """Take back all passes of the body if it fails, unless a window has moved on too far."""
        self.settle()
        length = int(self.lengths[0, 0])
        before = []
        if length > 0:
            before = [State(*(x.clone() for x in state.read(rows))) for state in self.states]
        try:
            yield
        except BaseException:
            can_go_back = length == 0 or not self._why_window_lacks(length)
            if self.lengths[0, 0] > length and can_go_back:
                for state, old in zip(self.states, before, strict=False):
                    state.pending = old
                self._pending_length = length
                self._counts[:] = np.minimum(self._counts, length)
                self.settle()
            raise

    def adopt(
        self, rows: int, length: int, oldest: Sequence[int] = (0,), ids: Tensor | None = None
    ) -> None:
        """Count `length` tokens that were written directly into the layers of an empty store.

        `oldest` is the first of them that was written, for each layer or once for all.
        """
        self.ids[:rows, :length] = UNRECORDED if ids is None else ids
        first_kept = np.maximum(np.array(oldest)[:, None], length - self._windows)
        lengths = np.full_like(first_kept, length)
        self._counts[:, :, :rows] = (lengths, first_kept)

    def copy_from(self, other: "Store", sources: Tensor) -> None:
        """Make sequence i a copy of `other`'s sequence `sources[i]`, and empty the rest.

        `other` may be this store.
        """
        other.settle()
        rows = len(sources)
        counts = other._counts[:, :, sources.tolist()]
        self.crop(0)  # so that an interruption leaves the store empty, and not mixed

        longest = int(counts.sum(0).max())  # at least the length of every sequence
        sources = sources.to(self.device)
        self.ids[:rows, :longest] = other.ids[sources, :longest]
        for layer, other_layer in zip(self.layers, other.layers, strict=True):
            used_slots = slice(0, -(-longest // layer.stride))
            for target, tensor in zip(layer.tensors, other_layer.tensors, strict=True):
                target[:, :rows, :, used_slots] = tensor[:, :, :, used_slots][:, sources]
        for state, other_state in zip(self.states, other.states, strict=True):
            copy_state(State(*(x[sources] for x in other_state.state)), state.read(rows))
        self._counts[:, :, :rows] = counts


def _runs_of_equal_length(lengths: list[int]) -> list[tuple[slice, int]]:
    """Return each run of adjacent rows that have one length, with that length."""
    runs = []
    start = 0
    for length, rows in groupby(lengths):
        stop = start + len(list(rows))
        runs.append((slice(start, stop), length))
        start = stop
    return runs
