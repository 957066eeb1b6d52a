import os
import resource
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tp_attention as tpa
from tests.models import close, model_pair
from tests.ranks import run_ranks
from tp_attention.parallel import startup
from tp_attention.parallel.communication.transports.shared_memory import SharedMemory


def test_groups_follow_the_named_axes():
    mesh = tpa.Mesh(tp_size=3, dp_size=2, rank=4)
    assert mesh.axes == {"dp": 2, "tp": 3} and (mesh.dp_rank, mesh.tp_rank) == (1, 1)
    assert mesh.group("tp").ranks == (3, 4, 5)
    assert mesh.group("dp").ranks == (1, 4)
    assert mesh.group("tp", "dp").ranks == (0, 1, 2, 3, 4, 5)
    assert mesh.subgroup([[0, 1], [2]]).ranks == (3, 4)
    assert mesh.cp.ranks == mesh.group("cp").ranks == (4,)
    mesh = tpa.Mesh(tp_size=2, dp_size=2, rank=6, cp_size=2)
    assert list(mesh.axes) == ["dp", "cp", "tp"]
    assert mesh.cp.ranks == (4, 6)
    assert mesh.cp_tp.ranks == (4, 5, 6, 7)
    assert mesh.dp_cp.ranks == (0, 2, 4, 6)


def without_memfd(mesh, lacking):
    if lacking == "os.memfd_create":  # as on conda's Python
        del os.memfd_create
    else:
        # The memory is a file, which now cannot be made.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
    mesh = tpa.init()
    return isinstance(mesh.tp.shared, SharedMemory), int(mesh.tp.all_reduce(torch.ones(())))


@pytest.mark.parametrize(("lacking", "shares"), [("os.memfd_create", True), ("room", False)])
def test_shared_memory_needs_no_help_from_python_and_its_absence_stops_nothing(lacking, shares):
    assert run_ranks(2, without_memfd, lacking) == [(shares, 2)] * 2


def restarted(mesh):
    names = []
    for _ in range(3):  # on one store, with the earlier attempts' keys in it
        store = startup.meet(mesh.store, mesh.rank, mesh.size, 60)
        assert not store.check([f"address {mesh.rank}"])
        store.set(f"address {mesh.rank}", str(len(names)))
        names.append({store.get(f"address {rank}") for rank in range(mesh.size)})
    return names


def test_ranks_meet_afresh_on_a_used_store_whatever_their_nodes_have_counted():
    results = run_ranks(3, restarted, env=lambda rank: {"TORCHELASTIC_RESTART_COUNT": str(rank)})
    assert results == [[{b"0"}, {b"1"}, {b"2"}]] * 3


def chosen_gpu(mesh, hosts, current, count):
    gpus = {
        "device_count": lambda: count,
        "current_device": lambda: current[mesh.rank],
        "set_device": lambda _: None,
    }
    with (
        mock.patch.multiple(torch.cuda, **gpus),
        mock.patch.object(socket, "gethostname", lambda: hosts[mesh.rank]),
    ):
        return startup.choose_device("cuda", mesh.store, mesh.rank, mesh.size).index


# Each rank's host and current GPU, the number of GPUs that each sees, and the right choices.
GPU_LAYOUTS = {
    "one host": ("aaaa", [0, 0, 0, 0], 4, [0, 1, 2, 3]),
    "two hosts": ("abab", [0, 0, 0, 0], 2, [0, 0, 1, 1]),
    "set by the program": ("aabb", [5, 0, 2, 3], 8, [5, 0, 2, 3]),
    "one visible each": ("aaaa", [0, 0, 0, 0], 1, [0, 0, 0, 0]),
}


def choose_gpus(mesh):
    del os.environ["LOCAL_RANK"]
    for name, (hosts, current, count, expected) in GPU_LAYOUTS.items():
        assert chosen_gpu(mesh, hosts, current, count) == expected[mesh.rank], name


def test_without_local_rank_each_rank_gets_its_own_gpu():
    run_ranks(4, choose_gpus)


def on_groups_for_gpus_only(mesh, folder):
    store = mesh.store
    rank = mesh.rank
    mesh.close()
    # Like NCCL, this backend takes no CPU tensor.
    dist.init_process_group("cuda:gloo", store=store, rank=rank, world_size=4)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    mesh = tpa.init(tp=2, device="cpu", shared_memory=False)
    model, reference = model_pair(mesh)
    x = torch.tensor(rank)
    mesh.tp.broadcast(x)
    tpa.data_parallel(model, mesh, shard=True).save_pretrained(folder)
    close(tpa.full_state_dict(model), dict(reference.state_dict()))
    return int(x)


def test_a_model_on_the_cpu_works_where_the_default_group_takes_only_gpu_tensors(tmp_path):
    assert run_ranks(4, on_groups_for_gpus_only, tmp_path) == [0, 0, 2, 2]
