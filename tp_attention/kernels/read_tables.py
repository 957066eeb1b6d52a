"""The decode kernel's work on a pool: reads of stored tokens, cut into pieces that keep the whole GPU busy."""

from collections.abc import Sequence

import numpy as np
import torch

from .chip import multiprocessors
from .transfer import to_device

NARROW, WIDE = (
    16,
    64,
)  # query heads that a program takes, of one sequence or of several that read the same tokens
_QUERY_BYTES = 1 << 14  # and the most that they may fill of its shared memory
_STEP = 128  # a piece's slots are a multiple of this


class ReadTables:
    """Device memory of one size for any `reads` reads by `rows` sequences, which together make `pairs` of them.

    A line of `pieces` is a program's first row, its number of rows, its first slot and the one after its last, a
    token's place less its position, and which of each row's partial results it gives. Those of row r begin at
    `firsts[r]`.
    """

    def __init__(
        self, rows: int, reads: int, pairs: int, is_shared: bool, kv_heads: int, group: int, head_bytes: int,
        window: int | None, device: torch.device,
    ) -> None:  # fmt: skip
        self.rows = rows
        self.window = window
        wide = min(WIDE, _QUERY_BYTES >> (head_bytes - 1).bit_length())
        self.widths = [
            max(NARROW, width, 1 << (group - 1).bit_length()) for width in (NARROW, wide)
        ]
        self.widths = self.widths[: 2 if is_shared and rows * group > self.widths[0] else 1]
        self._rows_each = [min(rows, width // group) for width in self.widths]
        wave = max(1, 2 * multiprocessors(device) // kv_heads)
        self._targets = [wave * (3 if rows > 1 else 1), wave][
            : len(self.widths)
        ]  # more even out uneven sequences
        lines = [
            self._targets[0] + reads,
            *(wave + reads + pairs // each for each in self._rows_each[1:]),
        ]
        self.parts = pairs + sum(
            target * each for target, each in zip(self._targets, self._rows_each, strict=True)
        )
        self.usual_parts = self._targets[0] // rows + wave * (len(self.widths) - 1) + 4
        self._sizes = [8 * count for count in lines] + [rows + 1]
        self._memory = torch.zeros(sum(self._sizes), dtype=torch.int32, device=device)
        *self.pieces, self.firsts = self._memory.split(self._sizes)

    def fill(self, reads: Sequence[tuple[range, range, int]]) -> None:
        """From each read's rows, slots and shift. Two have no row in common, or the earlier has all the later's."""
        kinds = [int(len(rows) > self._rows_each[0]) for rows, _, _ in reads]
        work = [1] * len(self.widths)
        for kind, (rows, slots, _) in zip(kinds, reads, strict=True):
            work[kind] += len(rows[:: self._rows_each[kind]]) * len(slots)
        lines: list[list[tuple[int, ...]]] = [[] for _ in self.widths]
        counts = np.zeros(self.rows + 1, np.int32)
        for kind, (rows, slots, shift) in zip(kinds, reads, strict=True):
            cuts, each = (
                max(1, len(slots) * self._targets[kind] // (work[kind] - 1)),
                self._rows_each[kind],
            )
            size = -(-len(slots) // (cuts * _STEP)) * _STEP
            lines[kind] += [
                (
                    row,
                    min(each, rows.stop - row),
                    start,
                    min(start + size, slots.stop),
                    shift,
                    part,
                    0,
                    0,
                )
                for part, start in enumerate(slots[::size], int(counts[rows.start + 1]))
                for row in rows[::each]
            ]
            counts[rows.start + 1 : rows.stop + 1] += len(slots[::size])
        memory = [np.zeros(size, np.int32) for size in self._sizes[:-1]]
        for table, own in zip(memory, lines, strict=True):
            table[: 8 * len(own)] = np.ravel(
                sorted(own, key=lambda line: line[2] - line[3])
            )  # the longest start first
        self._memory.copy_(
            to_device(np.concatenate([*memory, counts.cumsum(dtype=np.int32)]), self._memory.device)
        )
