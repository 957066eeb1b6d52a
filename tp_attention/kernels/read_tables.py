"""The decode kernel's work on a pool: reads of stored tokens, split to keep the whole GPU busy.

A read is a run of slots that some adjacent rows of the batch attend over. It becomes tasks, one for
each program. A read by few rows goes to the narrow table. One by many rows goes to the wide table,
whose programs take more queries at once, so that shared tokens are loaded less often.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class TableLayout:
    """The sizes of the narrow or the wide table."""

    block_q: int  # the queries that a program has room for
    rows_per_task: int
    target_tasks: int  # into about how many tasks the table's work is split
    capacity: int  # its lines


class ReadTables:
    """Tables of tasks in device memory, whose size and address stay the same for a CUDA graph.

    Args:
        rows: The sequences in the batch.
        reads: The most reads that `fill` will be given.
        pairs: The most pairs of a read and one of its rows.
        is_shared: Whether a read may have several rows.
        kv_heads: This rank's KV heads.
        group: The query heads of each KV head.
        head_bytes: The size of one query.
        window: How far back a query sees.
        device: Where the kernel runs.

    Attributes:
        layouts: That of the narrow table, and of the wide one if there is any use for it.
        tasks: For each layout, its lines one after the other.
        first_partials: (rows + 1,), where each row's partial results begin.
        max_partials: The most partial results that all rows can have together.
        usual_splits: About how many partial results one row has.
    """

    def __init__(
        self,
        rows: int,
        reads: int,
        pairs: int,
        is_shared: bool,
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

        narrow_block = max(NARROW, _next_power_of_two(group))
        narrow_tasks = _WAVES * wave if rows > 1 else wave
        narrow = TableLayout(
            block_q=narrow_block,
            rows_per_task=min(rows, narrow_block // group),
            target_tasks=narrow_tasks,
            capacity=narrow_tasks + reads,
        )
        self.layouts = [narrow]
        self.usual_splits = narrow_tasks // rows + _SPARE_SPLITS

        if is_shared and rows * group > narrow_block:
            queries_that_fit = _QUERY_BYTES // _next_power_of_two(head_bytes)
            wide_block = max(narrow_block, min(WIDE, queries_that_fit))
            rows_per_task = min(rows, wide_block // group)
            wide = TableLayout(
                block_q=wide_block,
                rows_per_task=rows_per_task,
                target_tasks=wave,
                capacity=wave + reads + pairs // rows_per_task,
            )
            self.layouts.append(wide)
            self.usual_splits += wave

        self.max_partials = pairs + sum(
            layout.target_tasks * layout.rows_per_task for layout in self.layouts
        )
        # All tables lie in one tensor, so that one copy fills them.
        sizes = [_TASK_SIZE * layout.capacity for layout in self.layouts] + [rows + 1]
        self._memory = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        *self.tasks, self.first_partials = self._memory.split(sizes)

    def fill(self, reads: Sequence[tuple[range, range, int]]) -> None:
        """Split the reads into tasks, and copy those to the device.

        Args:
            reads: The rows, slots and shift of each read (see `Task`). Two reads have no row in
                common, or else the earlier one has all the rows of the later one.
        """
        # The work of a table is the slots that all its programs load for one KV head.
        work = [0] * len(self.layouts)
        for rows, slots, _ in reads:
            table = self._table_for(rows)
            first_rows = rows[:: self.layouts[table].rows_per_task]
            work[table] += len(first_rows) * len(slots)

        tasks: list[list[Task]] = [[] for _ in self.layouts]
        splits_of_row = np.zeros(self.rows, np.int32)
        for rows, slots, shift in reads:
            table = self._table_for(rows)
            layout = self.layouts[table]
            split_size = _split_size(len(slots), layout.target_tasks, work[table])
            first_slots = slots[::split_size]
            earlier_splits = int(splits_of_row[rows.start])  # the same for all rows of the read
            tasks[table] += [
                Task(
                    first_row=first_row,
                    row_count=min(layout.rows_per_task, rows.stop - first_row),
                    first_slot=first_slot,
                    stop_slot=min(first_slot + split_size, slots.stop),
                    shift=shift,
                    split=split,
                )
                for split, first_slot in enumerate(first_slots, earlier_splits)
                for first_row in rows[:: layout.rows_per_task]
            ]
            splits_of_row[rows.start : rows.stop] += len(first_slots)

        first_partials = np.zeros(self.rows + 1, np.int32)
        first_partials[1:] = splits_of_row.cumsum()
        tables = [
            _as_table(own_tasks, layout.capacity)
            for own_tasks, layout in zip(tasks, self.layouts, strict=True)
        ]
        contents = np.concatenate([*tables, first_partials])
        self._memory.copy_(to_device(contents, self._memory.device))

    def _table_for(self, rows: range) -> int:
        """Return 0 for a read whose rows fit one narrow task, and else 1 for the wide table."""
        if len(rows) <= self.layouts[0].rows_per_task:
            return 0
        return 1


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
