"""The decode kernel's work on a pool: reads of stored tokens, split to keep the whole GPU busy.

A read is a run of slots that some adjacent rows of the batch attend over. It becomes tasks, one for
each program, and one launch takes them all. Where many rows share most tokens the programs are
*wide*: they take more queries at once, so that those tokens are loaded less often.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from .chip import multiprocessors
from .transfer import to_device

# The queries that a program takes: heads of one sequence, or of several that read the same tokens.
NARROW = 16
WIDE = 64
PROGRAMS_PER_MULTIPROCESSOR = 2  # how many run at once
_READERS_FOR_WIDE = 4  # the rows that a narrow program takes, at the usual size of a KV group
_QUERY_BYTES = 1 << 14  # the most of a program's shared memory that its queries may fill
_SLOT_MULTIPLE = 128  # a split's size is a multiple of this
_WAVES = 3  # of narrow tasks in a batch of several rows: smaller tasks even out uneven sequences
_SPARE_SPLITS = 4  # each of a row's reads has a split of its own, however short it is


class Task(NamedTuple):
    """One line of a table: a program attends these rows' queries over these slots."""

    first_row: int
    row_count: int  # 0 in a line that is not in use
    first_slot: int
    stop_slot: int
    shift: int  # a token's place in the pool, less its position in its sequence
    split: int  # which of each row's partial results this task gives
    unused_1: int = 0  # these two pad a line to 32 bytes, so that every table is aligned
    unused_2: int = 0


_TASK_SIZE = len(Task._fields)


class ReadTables:
    """A step's tables in device memory, whose size and address stay the same for a CUDA graph.

    Args:
        rows: The sequences in the batch.
        reads: The most reads that `fill` will be given.
        pairs: The most pairs of a read and one of its rows.
        is_wide: Whether the programs should be wide.
        kv_heads: This rank's KV heads, as `query_groups` counts them.
        group: The query heads of each KV head.
        head_bytes: The size of one query.
        window: How far back a query sees.
        device: Where the kernel runs.

    Attributes:
        block_q: The queries that a program has room for.
        capacity: The most tasks.
        tasks: Their lines, one after the other.
        first_partials: (rows + 1,), where each row's partial results begin.
        max_partials: The most partial results that all rows can have together.
        usual_splits: About how many partial results one row has.
    """

    def __init__(
        self,
        rows: int,
        reads: int,
        pairs: int,
        is_wide: bool,
        kv_heads: int,
        group: int,
        head_bytes: int,
        window: int | None,
        device: torch.device,
    ) -> None:
        self.rows = rows
        self.window = window
        # A wave is the tasks that the GPU runs at once. Each has a program for every KV head.
        wave = max(1, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(device) // kv_heads)

        self.block_q = max(NARROW, _next_power_of_two(group))
        self._target_tasks = _WAVES * wave if rows > 1 else wave
        self.usual_splits = self._target_tasks // rows + _SPARE_SPLITS
        if is_wide and rows * group > self.block_q:
            queries_that_fit = _QUERY_BYTES // _next_power_of_two(head_bytes)
            self.block_q = max(self.block_q, min(WIDE, queries_that_fit))
            self._target_tasks = wave
            self.usual_splits = wave + _SPARE_SPLITS

        self._rows_per_task = min(rows, self.block_q // group)
        self.capacity = self._target_tasks + reads + pairs // self._rows_per_task
        self.max_partials = pairs + self._target_tasks * self._rows_per_task
        # Both tables lie in one tensor, so that one copy fills them.
        sizes = [_TASK_SIZE * self.capacity, rows + 1]
        self._memory = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.tasks, self.first_partials = self._memory.split(sizes)

    def fill(self, reads: Sequence[tuple[range, range, int]]) -> None:
        """Split the reads into tasks, and copy those to the device.

        Args:
            reads: The rows, slots and shift of each read (see `Task`). Two reads have no row in
                common, or else the earlier one has all the rows of the later one.
        """
        rows_per_task = self._rows_per_task
        # The work is the slots that all programs load for one KV head.
        work = sum(len(rows[::rows_per_task]) * len(slots) for rows, slots, _ in reads)

        tasks: list[Task] = []
        splits_of_row = np.zeros(self.rows, np.int32)
        for rows, slots, shift in reads:
            split_size = _split_size(len(slots), self._target_tasks, work)
            first_slots = slots[::split_size]
            earlier_splits = int(splits_of_row[rows.start])  # the same for all rows of the read
            tasks += [
                Task(
                    first_row=first_row,
                    row_count=min(rows_per_task, rows.stop - first_row),
                    first_slot=first_slot,
                    stop_slot=min(first_slot + split_size, slots.stop),
                    shift=shift,
                    split=split,
                )
                for split, first_slot in enumerate(first_slots, earlier_splits)
                for first_row in rows[::rows_per_task]
            ]
            splits_of_row[rows.start : rows.stop] += len(first_slots)

        first_partials = np.zeros(self.rows + 1, np.int32)
        first_partials[1:] = splits_of_row.cumsum()
        contents = np.concatenate([_as_table(tasks, self.capacity), first_partials])
        self._memory.copy_(to_device(contents, self._memory.device))


def suits_wide_programs(reads: Sequence[tuple[range, range, int]]) -> bool:
    """Whether the average token has more readers than a narrow program takes.

    This does not depend on a rank's heads, so that all ranks need the same graphs.
    """
    tokens = sum(len(places) for _, places, _ in reads)
    tokens_read = sum(len(rows) * len(places) for rows, places, _ in reads)
    return tokens_read > _READERS_FOR_WIDE * tokens


def query_groups(heads: int, states: torch.Tensor) -> int:
    """Return into how many equal groups the query heads fall, each of which has its own programs.

    Those are the KV heads of `states`, (K and V, rows, KV, slots, D). A latent is one head, and has
    more queries than a program can hold.
    """
    is_latent = len(states) == 1
    if not is_latent:
        return states.shape[2]
    return heads // max(size for size in range(1, NARROW + 1) if heads % size == 0)


def _split_size(slot_count: int, target_tasks: int, table_work: int) -> int:
    """Size the splits of a read so that it gets its share of the table's tasks."""
    splits = max(1, slot_count * target_tasks // table_work)
    return math.ceil(slot_count / (splits * _SLOT_MULTIPLE)) * _SLOT_MULTIPLE


def _as_table(tasks: list[Task], capacity: int) -> np.ndarray:
    """Lay the tasks out with the longest first, so that they start first. The rest is zeros."""
    longest_first = sorted(tasks, key=lambda task: task.stop_slot - task.first_slot, reverse=True)
    table = np.zeros(_TASK_SIZE * capacity, np.int32)
    table[: _TASK_SIZE * len(tasks)] = list(chain.from_iterable(longest_first))
    return table


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
