"""What a recurrent layer keeps in place of K and V: one state for all the tokens so far."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.sharding.shards import Shard


class State(NamedTuple):
    """The state of one layer for some rows, on this rank's heads."""

    inputs: Tensor  # (rows, taps - 1, channels): the convolution's last ones
    memory: Tensor  # (rows, heads, key size, value size), in float32


# The states of all layers at one point of a text, by their numbers. One that is missing is zero.
States = dict[int, State]


class StateShape(NamedTuple):
    """How each part of a state is sharded. The shapes are those of a single row."""

    inputs: Shard
    memory: Shard

    def nbytes(self, rank: int, dtype: torch.dtype) -> int:
        """Return the size of one row's state on that TP rank, in a model of `dtype`."""
        inputs = math.prod(self.inputs.shape_of(rank)) * dtype.itemsize
        return inputs + math.prod(self.memory.shape_of(rank)) * torch.float32.itemsize

    def zeros(self, rows: int, dtype: torch.dtype, device: torch.device) -> State:
        """Return the state before any token."""
        rank = self.inputs.rank
        return State(
            torch.zeros(rows, *self.inputs.shape_of(rank)[1:], dtype=dtype, device=device),
            torch.zeros(rows, *self.memory.shape_of(rank)[1:], dtype=torch.float32, device=device),
        )


class StateLayer:
    """One recurrent layer's part of a store.

    A pass only reads `state`, and leaves its result in `pending`. The store makes that the state
    once the whole pass has ended, so a pass that fails or is repeated changes nothing.
    """

    def __init__(self, shape: StateShape, rows: int, dtype: torch.dtype, device: torch.device):
        self.shape = shape
        self.state = shape.zeros(rows, dtype, device)
        self.pending: State | None = None
        self._buffers: State | None = None  # where a graph's replay leaves its result

    def read(self, rows: int) -> State:
        return State(*(tensor[:rows] for tensor in self.state))

    def begin(self, rows: int, is_first: bool, may_replay: bool) -> None:
        """Get ready for a pass on the first `rows`."""
        if is_first:
            for tensor in self.state:
                tensor.zero_()
        self.pending = None
        if not may_replay:
            return
        if self._buffers is None:
            with torch.inference_mode(False):
                self._buffers = State(*(torch.empty_like(tensor) for tensor in self.state))
        self.pending = State(*(tensor[:rows] for tensor in self._buffers))

    def propose(self, result: State) -> None:
        """Take the result of the running pass."""
        if self.pending is None:
            self.pending = result
        else:
            copy_state(result, self.pending)

    def accept(self) -> None:
        """Make the result the state. After an interruption it can be called again."""
        if self.pending is not None:
            copy_state(self.pending, self.read(len(self.pending.inputs)))
            self.pending = None


def copy_state(source: State, target: State) -> None:
    for tensor, values in zip(target, source, strict=True):
        tensor.copy_(values)
