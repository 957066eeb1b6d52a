"""An `Engine`'s forward passes, from nodes of the pool to logits. None reads from the device."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.batch import BATCH, Batch
from ..attention.delta import recurrences_of
from ..attention.pooled import fill_tables, make_tables
from ..cache.pool import Node
from ..cache.reads import PoolPlacement, Read, find_reads
from ..cache.states import State, States
from ..cache.store import Store
from ..kernels.read_tables import ReadTables, suits_wide_programs
from ..kernels.transfer import to_device
from ..parallel.sharding.model_state import mesh_of, state_of
from .graphs.runner import DecodeRunner, say_why_no_graph
from .sharded_cache import attentions_of
from .steps.prepared import PreparedStep

MAX_DECODE_STEPS = 64  # that the decode kernel's tables serve once they are filled
_ROW_MULTIPLE = 16

_Tables = dict[int | None, ReadTables]  # by the layers' sliding window


@dataclass(frozen=True)
class TokenSpan:
    """The tokens of a node between two positions."""

    node: Node
    start: int
    stop: int
    prompt_length: int  # for RoPE that depends on it

    @property
    def size(self) -> int:
        return self.stop - self.start

    def token_ids(self) -> np.ndarray:
        return self.node.tokens[self.start - self.node.start : self.stop - self.node.start]

    def positions(self) -> np.ndarray:
        return np.arange(self.start, self.stop)

    def states(self) -> tuple[States, States]:
        """Return the recurrent states that it starts from, and those that it overwrites."""
        node = self.node
        assert node.parent is not None
        is_first = self.start == node.start
        return node.parent.states if is_first else node.states, node.states

    def places(self) -> np.ndarray:
        """Return where in the pool each token is stored."""
        runs = self.node.places_between(self.start, self.stop)
        return np.concatenate([np.arange(run.start, run.stop) for run in runs])


class Passes:
    """Runs a model on a pooled store.

    Every rank of the replica must call the methods, and gets its own columns of the logits.
    """

    def __init__(self, model: nn.Module, store: Store) -> None:
        self.model = model
        self.store = store
        self.runner = DecodeRunner(model, store, mesh_of(model))
        if recurrences_of(model):
            self.runner.lasting_obstacle = "an Engine's recurrent states have no fixed place"
        # Layers with one window have one shape, so any of them stands for the others.
        windows = [attention.window for attention in attentions_of(model)]
        self._layer_by_window = dict(zip(windows, store.layers, strict=True))
        self._tables: dict[Hashable, _Tables] = {}
        # In a decode step, RoPE takes each row's length from its position.
        self._no_planned_length = torch.zeros(1, 1, dtype=torch.long, device=store.device)

    def prefill(self, spans: Sequence[TokenSpan], offsets: np.ndarray) -> Tensor:
        """Compute and store `spans`, laid end to end in one row.

        Args:
            spans: The tokens, in the order of a walk through the pool's tree.
            offsets: The tokens of that row after which the logits are wanted.

        Returns:
            The logits, (offsets, this rank's vocabulary).
        """
        device = self.store.device
        sizes = [span.size for span in spans]
        ids = np.concatenate([span.token_ids() for span in spans])
        positions = np.concatenate([span.positions() for span in spans])
        prompt_lengths = np.repeat([span.prompt_length for span in spans], sizes)
        inputs = to_device(np.stack([ids, positions, prompt_lengths]), device)  # in one transfer
        device_ids, device_positions, device_lengths = inputs.split(1)  # each (1, tokens)

        placement = PoolPlacement(
            store=self.store,
            reads=find_reads((span.size, _extents(span.node, span.start)) for span in spans),
            positions=positions,
            places=np.concatenate([span.places() for span in spans]),
            pieces=sizes,
            states=[span.states() for span in spans],
        )
        batch = Batch(device_positions, placement=placement, planned_length=device_lengths)
        return self._logits(device_ids, batch, logits_to_keep=to_device(offsets, device))[0]

    def decode(
        self, ids: Tensor, positions: Tensor, placement: PoolPlacement, prepared: PreparedStep
    ) -> Tensor:
        """Return the logits (rows, this rank's vocabulary) after `ids` at `positions` (rows,)."""
        batch = Batch(
            positions[:, None], placement=placement, planned_length=self._no_planned_length
        )

        def logits_of(ids: Tensor, batch: Batch) -> Tensor:
            logits = prepared.logits(ids, batch)
            return self._logits(ids, batch) if logits is None else logits

        if self.runner.obstacle:
            say_why_no_graph(state_of(self.model), ids.device, self.runner.obstacle)
            return logits_of(ids[:, None], batch)[:, 0]
        return self.runner.step(logits_of, ids[:, None], batch, waits=False)[:, 0]

    def fill_tables(
        self, reads: list[Read], positions: np.ndarray, rows: int
    ) -> tuple[_Tables, Hashable]:
        """Write `reads` into the decode kernel's tables, and return those and their sizes.

        Each set of sizes needs a graph of its own, so there are few. All ranks get the same.
        """
        pairs = sum(len(read.queries) for read in reads)  # of a read and a query that makes it
        max_reads = _doubled_until(2 * rows + 2, len(reads))
        max_pairs = _doubled_until(8 * rows, pairs)
        is_wide = suits_wide_programs(reads)

        sizes = (rows, max_reads, max_pairs, is_wide)
        if sizes not in self._tables:
            self._tables[sizes] = {
                window: make_tables(
                    self.store,
                    layer,
                    window,
                    rows=rows,
                    reads=max_reads,
                    pairs=max_pairs,
                    is_wide=is_wide,
                )
                for window, layer in self._layer_by_window.items()
            }
        for window, tables in self._tables[sizes].items():
            layer = self._layer_by_window[window]
            fill_tables(tables, layer, reads, positions=positions, steps=MAX_DECODE_STEPS)
        return self._tables[sizes], sizes

    def _logits(self, ids: Tensor, batch: Batch, **options: Tensor) -> Tensor:
        return self.model(input_ids=ids, **options, **{BATCH: batch}).logits


class DecodeSteps:
    """Up to `MAX_DECODE_STEPS` steps of the same sequences, planned once.

    The sequences have stored `lengths` tokens and write into their own `rooms`. They come in the
    order of a walk through the pool's tree. A graph may have more `rows` than there are sequences;
    the spare ones read and write nothing. `states` are the sequences' recurrent ones, which the
    steps take over until `end`.
    """

    def __init__(
        self,
        passes: Passes,
        rooms: Sequence[Node],
        lengths: Sequence[int],
        states: Sequence[States],
    ) -> None:
        self._own_states = states
        self._states = _stacked(states)
        self._passes = passes
        self._rooms = rooms
        self._lengths = np.array(lengths)
        self._reads = find_reads((1, _extents(room, room.stop)) for room in rooms)
        self.rows = len(rooms) if passes.runner.obstacle else _rows_of_graph(len(rooms))

        self._tables: _Tables | None = None
        self._table_sizes: Hashable = None
        if not passes.store.why_no_kernels():
            self._tables, self._table_sizes = passes.fill_tables(
                self._reads, self._lengths, self.rows
            )
        positions = np.pad(lengths, (0, self.rows - len(rooms)))
        self.positions = to_device(positions, passes.store.device)  # of the next step's tokens

    def take(self, ids: Tensor, prepared: PreparedStep) -> Tensor:
        """Take a step with `ids` (rows,). Return the logits (sequences, this rank's vocabulary)."""
        places = []
        if self._tables is None:  # the kernel finds the new tokens' places in its tables
            places = [
                room.places_between(length, length + 1)[0].start
                for room, length in zip(self._rooms, self._lengths, strict=True)
            ]
        placement = PoolPlacement(
            store=self._passes.store,
            reads=self._reads,
            positions=self._lengths,
            places=np.array(places),
            tables=self._tables,
            key=self._table_sizes,
            states=[(self._states, self._states)],
        )
        logits = self._passes.decode(ids, self.positions, placement, prepared)
        self._lengths = self._lengths + 1
        self.positions = self.positions + 1
        return logits[: len(self._rooms)]

    def end(self) -> None:
        """Give each sequence its recurrent states back."""
        for index, state in self._states.items():
            for row, own in enumerate(self._own_states):
                own[index] = State(*(tensor[row : row + 1] for tensor in state))


def _stacked(states: Sequence[States]) -> States:
    """Move the sequences' states into one batch, a layer at a time."""
    stacked = {}
    for index in list(states[0]):
        by_part = zip(*(own.pop(index) for own in states), strict=True)
        stacked[index] = State(*(torch.cat(rows) for rows in by_part))
    return stacked


def _extents(node: Node, stop: int) -> Iterator[tuple[range, int]]:
    """Yield the runs of places, each with its first position, that hold a text up to `stop`."""
    for ancestor in node.path():
        yield from ancestor.extents(0, stop)


def _rows_of_graph(sequences: int) -> int:
    """Round up to 1, 2, 4, 8 or a multiple of 16, so that few graphs serve every batch."""
    if sequences <= _ROW_MULTIPLE:
        return _doubled_until(1, sequences)
    return math.ceil(sequences / _ROW_MULTIPLE) * _ROW_MULTIPLE


def _doubled_until(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size
