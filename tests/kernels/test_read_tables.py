"""The decode kernel's tasks on a pool."""

import random

import numpy as np
import pytest
import torch

from tp_attention.cache.reads import find_reads
from tp_attention.kernels import read_tables
from tp_attention.kernels.read_tables import ReadTables, Task, suits_wide_programs


def reads_of(rows, shared, own):
    """All rows share a first run of tokens, and each has one of its own after it."""
    rooms = [range(shared + row * own, shared + (row + 1) * own) for row in range(rows)]
    return find_reads((1, [(range(shared), 0), (room, shared)]) for room in rooms)


@pytest.mark.parametrize("is_wide", [False, True])
def test_the_tasks_fit_and_give_each_row_each_of_its_tokens_once(is_wide, monkeypatch):
    monkeypatch.setattr(read_tables, "multiprocessors", lambda _: 132)
    draw = random.Random(0)
    for _ in range(40):
        rows = draw.randint(1, 70)
        reads = reads_of(rows, shared=draw.choice([1, 300, 20_000]), own=draw.choice([1, 400]))
        group = draw.choice([1, 3, 4, 16])
        tables = ReadTables(
            rows=rows,
            reads=len(reads),
            pairs=sum(len(read.queries) for read in reads),
            is_wide=is_wide,
            kv_heads=draw.choice([1, 8]),
            group=group,
            head_bytes=256,
            window=None,
            device=torch.device("cpu"),
        )
        tables.fill([(queries, places, 0) for queries, places, _ in reads])

        unread = np.zeros((rows, reads[-1].places.stop), np.int8)
        for queries, places, _ in reads:
            unread[queries.start : queries.stop, places.start : places.stop] = 1
        for task in map(Task._make, tables.tasks.view(tables.capacity, -1).tolist()):
            assert task.row_count * group <= tables.block_q
            own_rows = slice(task.first_row, task.first_row + task.row_count)
            unread[own_rows, task.first_slot : task.stop_slot] -= 1
        assert not unread.any()
        assert tables.first_partials[-1] <= tables.max_partials


def test_programs_are_wide_for_a_shared_document_and_not_for_a_shared_first_token():
    assert suits_wide_programs(reads_of(16, shared=8000, own=100))
    assert not suits_wide_programs(reads_of(16, shared=1, own=100))
