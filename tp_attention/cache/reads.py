"""Where the tokens of a forward pass go in a pool, and which stored ones they read."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .store import Store


class Read(NamedTuple):
    """Adjacent queries, and a run of stored tokens that comes before all of them. It is read once for them all."""

    queries: range
    places: range
    position: int  # of the first token


@dataclass(eq=False)
class PoolPlacement:
    """A prompt's pass is one row of several pieces. A decode step has a row for each sequence, and serves many steps:
    its reads reach into the room that those will fill.
    """

    store: Store
    reads: list[Read]
    positions: np.ndarray  # of the queries
    places: np.ndarray  # of their own K and V
    pieces: list[int] | None = (
        None  # of a prompt's pass: the lengths of the runs of tokens that attend to each other
    )
    tables: dict[int | None, Any] | None = (
        None  # by window: the reads as the decode kernel takes them
    )
    key: Hashable = None  # steps with the same one read their tables from the same memory

    @property
    def uses_kernels(self) -> bool:
        return self.tables is not None


def find_reads(groups: Iterable[tuple[int, Iterable[tuple[range, int]]]]) -> list[Read]:
    """From the number of queries in each group and the extents that it reads, in the order of a walk through the tree.

    Two reads have no query in common, or the earlier one has all those of the later.
    """
    readers: dict[tuple[range, int], range] = {}
    start = 0
    for count, extents in groups:
        for extent in extents:
            readers[extent] = range(
                readers[extent].start if extent in readers else start, start + count
            )
        start += count
    reads: list[Read] = []
    for (places, position), queries in readers.items():
        if reads and (last := reads[-1]).queries == queries and last.places.stop == places.start:
            reads[-1] = last._replace(places=range(last.places.start, places.stop))
        else:
            reads.append(Read(queries, places, position))
    return reads


def visible(
    reads: list[Read], positions: np.ndarray, window: int | None, steps: int = 1
) -> list[Read]:
    """Without the tokens that none of their queries sees in that many `steps`."""
    found, each = [], positions.tolist()
    for queries, places, position in reads:
        own = each[queries.start : queries.stop]
        skip = max(0, min(own) - window + 1 - position) if window else 0
        if seen := places[skip : max(0, max(own) + steps - position)]:
            found.append(Read(queries, seen, position + skip))
    return found
