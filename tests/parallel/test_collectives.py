import os
import signal
import time
from multiprocessing import shared_memory

import pytest
import torch

from tests.ranks import left_behind, run_ranks, shared_files
from tp_attention.parallel import CollectiveError
from tp_attention.parallel.communication.transports.shared_memory import SLOT_BYTES, SharedMemory


def exchange(mesh, shared):
    group = mesh.tp
    assert (group.shared is not None) == shared
    for width in (1, 5, SLOT_BYTES // 4 + 3):
        every = torch.randint(-99, 99, (3, 3, 2 * width)).float()[..., ::2]  # not contiguous
        own = every[group.rank]
        before = own.clone()
        assert torch.equal(group.all_reduce(own, in_place=True), every.sum(0))
        assert torch.equal(group.all_gather(own), every)
        assert torch.equal(group.reduce_scatter(own), every.sum(0)[group.rank])
        assert torch.equal(group.all_to_all(own), every[:, group.rank])
        assert torch.equal(own, before)
    with torch.inference_mode():
        group.all_reduce(torch.ones(7))
    return [
        group.all_reduce(torch.randn(3, 7)[group.rank].to(dtype))
        for dtype in (torch.float32, torch.bfloat16)
    ]


@pytest.mark.parametrize("shared", [True, False])
def test_collectives_are_right_and_bit_equal_on_all_ranks(shared):
    first, *others = run_ranks(3, exchange, shared, shared_memory=shared)
    for other in others:
        assert all(torch.equal(a, b) for a, b in zip(first, other, strict=True))


def race(mesh):
    for step in range(500):
        total = mesh.tp.all_reduce(torch.full((64,), step + mesh.rank))
        assert total.eq(8 * step + sum(range(8))).all()


def test_more_ranks_than_cores_make_progress_and_never_read_a_stale_slot():
    run_ranks(8, race)


def misbehave(mesh, fault):
    x = torch.ones(4)
    files = set().union(*mesh.tp.gather_objects(shared_files()))
    mesh.tp.all_reduce(x)  # so that both have the files before one dies
    if mesh.rank == 1:
        if fault == "killed":
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "stalled":
            return None  # The process stays alive, and never makes the call.
        x = torch.ones(SLOT_BYTES) if fault == "length" else x.int()
    with pytest.raises(CollectiveError) as caught:
        mesh.tp.all_reduce(x)
    return str(caught.value), files


@pytest.mark.parametrize(
    ("fault", "shared", "message"),
    [
        ("killed", True, "rank 1 has exited"),
        ("stalled", True, "rank 1 did not arrive within 2 s"),
        ("length", True, "rank 1 sent something other"),
        ("dtype", True, "rank 1 sent something other"),
        ("killed", False, "failed"),
        ("stalled", False, "Timed out"),
    ],
)
def test_a_faulty_peer_gives_an_error_that_names_the_collective_and_leaves_no_file(
    fault, shared, message
):
    error, files = run_ranks(2, misbehave, fault, may_die=True, timeout=2, shared_memory=shared)[0]
    assert "all_reduce among ranks [0, 1]" in error and message in error
    assert not left_behind(files)


def test_a_file_that_this_process_maps_would_be_noticed():
    memory = shared_memory.SharedMemory(create=True, size=8)
    files = shared_files()
    assert memory.name in left_behind(files)
    memory.unlink()
    assert memory.name not in left_behind(files)


def connect_across_hosts(mesh):
    def gather(value):  # on another host, the offered path leads to some other file
        values = mesh.tp.gather_objects(value)
        if mesh.rank > 0 and isinstance(values[0], tuple):
            _, name = values[0]
            return [(f"/proc/{os.getpid()}/fd/0", name)]
        return values

    return SharedMemory.connect((0, 1), mesh.rank, 5, gather)


def test_no_rank_uses_shared_memory_unless_all_see_the_same():
    assert run_ranks(2, connect_across_hosts) == [None, None]
