"""Attention from one new token in each row, over K and V where they lie.

All scores of a step stand in one table, with a column for each position. Each run of stored tokens
fills its own part of it. So a prefix is read once for all rows that share it, one softmax serves
all runs, and nothing has to be gathered or merged.
"""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from . import empty

# BLAS would repack long K and V, which for a few queries costs more than the arithmetic. So the
# keys are taken in blocks, which OpenBLAS's kernels for AVX-512 multiply in place. With any others,
# the queries take a block in turns, each as a vector, while it is in the processor's cache.
_BLOCK_KEYS = 128
_MIN_KEYS_FOR_BLOCKS = 2 * _BLOCK_KEYS
MAX_QUERIES_FOR_BLOCKS = 8
_HAS_AVX512_KERNELS = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and "OPENBLAS_CORETYPE" not in os.environ
)
_MAX_QUERIES_IN_TURNS = 1 if _HAS_AVX512_KERNELS else 4


class Run(NamedTuple):
    """Adjacent queries, and adjacent slots that all of them attend to."""

    queries: range
    slots: range
    position: int  # of the token in the first slot


class _Piece(NamedTuple):
    """A run, or a part of one, as equal blocks.

    Its arrays are (R, KV, blocks, turns, the queries in a turn, ...).
    """

    slots: slice
    shape: tuple[int, ...]  # of its K or V
    q: ndarray
    scores: ndarray
    weights: ndarray
    terms: ndarray


class TableAttention:
    """One step's attention, which is prepared for all layers that have the same shape.

    Args:
        q: The scaled queries, (R, KV, Q, D). Each of the R rows of the store has Q of them for
            each KV head.
        runs: What the queries see. Of any two, the earlier has all the later's queries, or none.
        out: Where the result goes, with q's shape.
        padding: (R, positions). True for a token that nobody sees.
    """

    def __init__(
        self, q: ndarray, runs: Sequence[Run], out: ndarray, padding: ndarray | None = None
    ) -> None:
        columns = max(run.position + len(run.slots) for run in runs)
        self._out = out
        self._padding = None if padding is None else padding[:, None, None, :columns]
        self._scores = np.full((*q.shape[:3], columns), -np.inf, np.float32)
        self._weights = empty(*self._scores.shape)
        self._statistic = empty(*q.shape[:3], 1)

        # A block's product with V is a term of the result. Each of a query's has its own level.
        placed = []
        levels = [0] * q.shape[2]
        for run, blocks in _in_blocks(runs):
            level = levels[run.queries.start]
            levels[run.queries.start : run.queries.stop] = [level + blocks] * len(run.queries)
            placed.append((run, slice(level, level + blocks)))
        self._terms = np.zeros((*q.shape[:2], max(levels), *q.shape[2:]), np.float32)
        self._pieces = [self._piece(q, run, own_levels) for run, own_levels in placed]

    def __call__(self, keys: ndarray, values: ndarray) -> None:
        """Attend over one layer's K and V, (R, KV, slots, D)."""
        scores = self._scores
        weights = self._weights
        statistic = self._statistic
        for piece in self._pieces:
            np.matmul(piece.q, keys[:, :, piece.slots].reshape(piece.shape).mT, piece.scores)
        if self._padding is not None:
            np.copyto(scores, -np.inf, where=self._padding)

        np.maximum.reduce(scores, 3, out=statistic, keepdims=True)
        np.subtract(scores, statistic, weights)
        np.exp(weights, weights)
        np.add.reduce(weights, 3, out=statistic, keepdims=True)

        for piece in self._pieces:
            np.matmul(piece.weights, values[:, :, piece.slots].reshape(piece.shape), piece.terms)
        np.add.reduce(self._terms, 2, out=self._out)
        np.divide(self._out, statistic, self._out)

    def _piece(self, q: ndarray, run: Run, levels: slice) -> _Piece:
        rows, kv_heads, _, size = q.shape
        blocks = levels.stop - levels.start
        queries = slice(run.queries.start, run.queries.stop)

        def in_turns(x: ndarray) -> ndarray:
            return np.expand_dims(x, 4 if len(run.queries) <= _MAX_QUERIES_IN_TURNS else 3)

        def part_of(table: ndarray) -> ndarray:
            part = table[:, :, queries, run.position : run.position + len(run.slots)]
            return in_turns(part.reshape(*part.shape[:3], blocks, -1).swapaxes(2, 3))

        return _Piece(
            slots=slice(run.slots.start, run.slots.stop),
            shape=(rows, kv_heads, blocks, 1, -1, size),
            q=in_turns(q[:, :, None, queries]),
            scores=part_of(self._scores),
            weights=part_of(self._weights),
            terms=in_turns(self._terms[:, :, levels, queries]),
        )


def attend_to_all(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend scaled queries, (B, H, Q, D), over all of k and v, (B, H, K, D)."""
    out = empty(*q.shape)
    run = Run(range(q.shape[2]), range(k.shape[2]), 0)
    TableAttention(q.numpy(), [run], out)(k.numpy(), v.numpy())
    return torch.from_numpy(out)


def _in_blocks(runs: Sequence[Run]) -> Iterator[tuple[Run, int]]:
    """Yield the runs with their numbers of equal blocks. What is left of one is another run."""
    for run in runs:
        queries, slots, position = run
        if len(slots) < _MIN_KEYS_FOR_BLOCKS or len(queries) > MAX_QUERIES_FOR_BLOCKS:
            yield run, 1
            continue
        blocks = len(slots) // _BLOCK_KEYS
        whole = blocks * _BLOCK_KEYS
        yield Run(queries, slots[:whole], position), blocks
        if whole < len(slots):
            yield Run(queries, slots[whole:], position + whole), 1
