"""Where the tokens of a forward pass go in a pool, and which stored ones they read."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..kernels.read_tables import ReadTables
from .states import States
from .store import Store


class Read(NamedTuple):
    """Adjacent queries, and a run of stored tokens before them that is read once for them all."""

    queries: range
    places: range
    position: int  # of the run's first token


@dataclass(eq=False)
class PoolPlacement:
    """What a prompt's pass or a decode step writes to a pool and reads from it.

    A prompt's pass is one row of several pieces. A decode step has a row for each sequence. Its
    reads serve many steps, so they reach into the room that those steps will fill.

    Attributes:
        store: The pool's K and V.
        reads: The stored tokens that the queries attend to.
        positions: The position of each query.
        places: The place of each query's own K and V.
        pieces: In a prompt's pass, the lengths of the runs of new tokens that attend to each other.
        tables: For each window, the reads as the decode kernel takes them, if that is to run.
        key: Steps with the same key read their tables from the same memory.
        states: For each piece, or once for all rows of a decode step, the recurrent states that it
            starts from and those that it is to overwrite.
    """

    store: Store
    reads: list[Read]
    positions: np.ndarray
    places: np.ndarray
    pieces: list[int] | None = None
    tables: dict[int | None, ReadTables] | None = None
    key: Hashable = None
    states: Sequence[tuple[States, States]] = ()

    @property
    def uses_kernels(self) -> bool:
        """Whether this is a decode step that the Triton kernels take."""
        return self.tables is not None


def find_reads(groups: Iterable[tuple[int, Iterable[tuple[range, int]]]]) -> list[Read]:
    """Work out which queries can share the reading of which stored tokens.

    Args:
        groups: For each group of queries, their number and the extents that they read, as
            `Node.extents` gives them. The groups come in the order of a walk through the tree.

    Returns:
        Reads of which any two have no query in common, or the earlier has all those of the later.
    """
    readers: dict[tuple[range, int], range] = {}
    start = 0
    for count, extents in groups:
        stop = start + count
        for extent in extents:
            first_reader = readers[extent].start if extent in readers else start
            readers[extent] = range(first_reader, stop)
        start = stop

    reads: list[Read] = []
    for (places, position), queries in readers.items():
        continues_last = (
            reads and reads[-1].queries == queries and reads[-1].places.stop == places.start
        )
        if continues_last:
            last = reads[-1]
            reads[-1] = last._replace(places=range(last.places.start, places.stop))
        else:
            reads.append(Read(queries, places, position))
    return reads


def trim_to_visible(
    reads: list[Read], positions: np.ndarray, window: int | None, steps: int = 1
) -> list[Read]:
    """Return the reads without the tokens that none of their queries sees in that many `steps`."""
    all_positions = positions.tolist()
    trimmed = []
    for queries, places, position in reads:
        query_positions = all_positions[queries.start : queries.stop]
        first = 0
        if window:
            first = max(0, min(query_positions) - window + 1 - position)
        stop = max(0, max(query_positions) + steps - position)
        seen = places[first:stop]
        if seen:
            trimmed.append(Read(queries, seen, position + first))
    return trimmed
