"""An `Engine`'s forward passes: from nodes of the pool to logits, with nothing read back from the device."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.batch import BATCH, Batch
from ..attention.pooled import fill_tables, make_tables
from ..cache.pool import Node
from ..cache.reads import PoolPlacement, Read, find_reads
from ..cache.store import Store
from ..kernels.read_tables import ReadTables
from ..kernels.transfer import to_device
from ..parallel.sharding.model_state import mesh_of, state_of
from .graphs.runner import DecodeRunner, say_why_no_graph
from .sharded_cache import attentions_of

HORIZON = 64  # steps that the kernel's tables serve


class TokenSpan(NamedTuple):
    """The tokens of a node between two positions."""

    node: Node
    start: int
    stop: int
    length: int  # of the prompt, for RoPE that depends on it


class Passes:
    """Every rank must call the methods. Their logits are this rank's columns."""

    def __init__(self, model: nn.Module, store: Store) -> None:
        self.model, self.store, self.runner = (
            model,
            store,
            DecodeRunner(model, store, mesh_of(model)),
        )
        self._attentions = attentions_of(model)
        self._tables: dict[Hashable, dict[int | None, ReadTables]] = {}
        self._own_lengths = torch.zeros(
            1, 1, dtype=torch.long, device=store.device
        )  # each row's is its position's

    def prefill(self, pieces: Sequence[TokenSpan], wanted: np.ndarray) -> Tensor:
        """Store `pieces`, which come in the order of a walk through the tree; the logits after the `wanted` tokens."""
        sizes, device = [piece.stop - piece.start for piece in pieces], self.store.device
        ids = np.concatenate(
            [node.tokens[start - node.start : stop - node.start] for node, start, stop, _ in pieces]
        )
        positions = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        runs = [run for node, start, stop, _ in pieces for run in node.places_between(start, stop)]
        places = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        reads = find_reads(
            zip(sizes, (_extents(piece.node, piece.start) for piece in pieces), strict=True)
        )
        inputs = to_device(
            np.stack([ids, positions, np.repeat([piece.length for piece in pieces], sizes)]), device
        )
        placement = PoolPlacement(self.store, reads, positions, places, sizes)
        batch = Batch(inputs[1:2], placement=placement, planned_length=inputs[2:])
        return self._logits(inputs[:1], batch, logits_to_keep=to_device(wanted, device))[0]

    def decode(self, ids: Tensor, positions: Tensor, placement: PoolPlacement) -> Tensor:
        batch = Batch(positions[:, None], placement=placement, planned_length=self._own_lengths)
        if self.runner.obstacle:
            say_why_no_graph(state_of(self.model), ids.device, self.runner.obstacle)
            return self._logits(ids[:, None], batch)[:, 0]
        return self.runner.step(self._logits, ids[:, None], batch, waits=False)[:, 0]

    def tables(self, reads: list[Read], positions: np.ndarray, rows: int) -> tuple[dict, Hashable]:
        """The kernel's tables by window, and their sizes: few, since each needs a graph, and the same on all ranks."""
        pairs = sum(len(read.queries) for read in reads)
        most_reads = _doubled(2 * rows + 2, len(reads))
        most_pairs = _doubled(8 * rows, pairs)
        is_shared = pairs > len(reads)
        key = rows, most_reads, most_pairs, is_shared
        if key not in self._tables:
            make = partial(
                make_tables,
                self.store,
                rows=rows,
                reads=most_reads,
                pairs=most_pairs,
                is_shared=is_shared,
            )
            self._tables[key] = {
                window: make(window) for window in {each.window for each in self._attentions}
            }
        for tables in self._tables[key].values():
            fill_tables(tables, self.store.layers[0], reads, positions, HORIZON)
        return self._tables[key], key

    def _logits(self, ids: Tensor, batch: Batch, **options: Any) -> Tensor:
        return self.model(input_ids=ids, **options, **{BATCH: batch}).logits


class Steps:
    """Up to HORIZON decode steps of sequences that have stored `lengths` tokens, and whose own rooms are `ends`.

    They come in the order of a walk through the tree. A graph's rows beyond theirs read and write nothing.
    """

    def __init__(self, passes: Passes, ends: Sequence[Node], lengths: Sequence[int]) -> None:
        self._passes, self._ends, self._lengths, self.taken = passes, ends, np.array(lengths), 0
        self._reads = find_reads((1, _extents(end, end.stop)) for end in ends)
        self.rows = len(ends) if passes.runner.obstacle else _rounded(len(ends))
        self._tables = (
            None
            if passes.store.why_no_kernels()
            else passes.tables(self._reads, self._lengths, self.rows)
        )
        self.positions = to_device(np.pad(lengths, (0, self.rows - len(ends))), passes.store.device)

    def take(self, ids: Tensor) -> Tensor:
        """The logits after `ids`, (rows,)."""
        store, lengths, places = self._passes.store, self._lengths + self.taken, []
        if self._tables is None:
            places = [
                end.places_between(at, at + 1)[0].start
                for end, at in zip(self._ends, lengths, strict=True)
            ]
        placement = PoolPlacement(
            store, self._reads, lengths, np.array(places), None, *self._tables or ()
        )
        logits = self._passes.decode(ids, self.positions, placement)
        self.positions, self.taken = self.positions + 1, self.taken + 1
        return logits[: len(self._ends)]


def _extents(node: Node, stop: int) -> Iterator[tuple[range, int]]:
    return (extent for each in node.path() for extent in each.extents(0, stop))


def _rounded(rows: int) -> int:
    return _doubled(1, rows) if rows <= 16 else -(-rows // 16) * 16


def _doubled(size: int, needed: int) -> int:
    while size < needed:
        size *= 2
    return size
