import ipaddress
import os
import re
import signal
import socket
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from tests.launch.commands import ROOT, TORCHRUN, command, finish, is_gone, start, wait_for
from tests.launch.faults import PLACES, files_noted, plant, plant_in_children
from tests.models import close
from tests.ranks import left_behind

CAUSES = {
    "raises": "KeyError: 'planted'",
    "is killed": "killed",
    "runs out of memory": "can't allocate memory",
}


@pytest.fixture
def generating(folder):
    return ["generate", "--model", folder, "--prompt", "Hello", "--max-new-tokens", 8, "--json"]


def first_words(outcome):
    """After the counts of the data, and any progress bar."""
    return next(
        line
        for line in outcome.err.splitlines()
        if line.strip() and not re.search(r"%\||^\d+ rows, ", line)
    )


def ranks_of(pid):
    return wait_for(lambda: (children := psutil.Process(pid).children())[1:] and children)


@pytest.mark.parametrize(
    "fault", [pytest.param(each, marks=[pytest.mark.slow] * ("memory" in each)) for each in CAUSES]
)
@pytest.mark.parametrize("place", PLACES)
def test_when_one_rank_fails_all_exit_quickly_and_the_cause_comes_first(
    place, fault, generating, training, tmp_path
):
    argv, marker = training if place in ("backward", "save") else generating, tmp_path / "fault"
    outcome = command(*argv, ranks=3, before=partial(plant, place, fault, marker))
    assert outcome.status and time.time() - marker.stat().st_mtime < 15
    assert "rank 1" in first_words(outcome) and CAUSES[fault] in first_words(outcome)
    assert not left_behind(files_noted(marker))
    if place == "save":
        assert command(*training, "steps=3", "--json").json["step"] == 3


@pytest.mark.parametrize(
    ("place", "fault"),
    [("decode", "is killed"), pytest.param("backward", "raises", marks=pytest.mark.slow)],
)
def test_the_commands_own_ranks_end_with_it_and_leave_nothing(
    place, fault, generating, training, tmp_path
):
    argv, marker, seen = training if place == "backward" else generating, tmp_path / "fault", []
    before = partial(plant_in_children, place, fault, marker)
    outcome = command(
        *argv, "--tp", 2, before=before, meanwhile=lambda pids: seen.extend(ranks_of(pids[0]))
    )
    assert outcome.status and time.time() - marker.stat().st_mtime < 15
    assert first_words(outcome).startswith("rank 1: ") and CAUSES[fault] in first_words(outcome)
    assert all(map(is_gone, seen)) and not left_behind(files_noted(marker))


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_ranks_listen_on_loopback_only_and_end_at_ctrl_c_or_with_their_parent(
    ending, generating, tmp_path
):
    def interrupt(pids):
        ranks = ranks_of(pids[0])
        wait_for((tmp_path / "fault").exists)
        sockets = [
            each
            for process in (psutil.Process(pids[0]), *ranks)
            for each in process.net_connections()
        ]
        addresses = [
            ipaddress.ip_address(each.laddr.ip)
            for each in sockets
            if each.status == psutil.CONN_LISTEN
        ]
        assert len(addresses) >= 3 and all(address.is_loopback for address in addresses)
        os.kill(pids[0], ending)
        wait_for(lambda: all(map(is_gone, ranks)), 15)

    before = partial(plant_in_children, "decode", "stalls", tmp_path / "fault")
    outcome = command(*generating, "--tp", 2, before=before, meanwhile=interrupt)
    assert outcome.status and "Traceback" not in outcome.err


def test_a_stalled_rank_ends_the_others_at_the_timeout_with_the_collectives_name(
    generating, tmp_path
):
    def end_the_stalled_rank(pids):
        wait_for(partial(is_gone, psutil.Process(pids[0])))
        os.kill(pids[1], signal.SIGTERM)  # as every launcher would

    before = partial(plant, "decode", "stalls", tmp_path / "fault")
    outcome = command(
        *generating, "--timeout", 5, ranks=2, before=before, meanwhile=end_the_stalled_rank
    )
    assert (
        first_words(outcome)
        == "rank 0: all_reduce among ranks [0, 1] failed: rank 1 did not arrive within 5 s"
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def weights(output):
    return load_file(output / "final" / "model.safetensors")


@pytest.mark.slow
def test_torchrun_restarts_a_killed_run_which_ends_with_the_unbroken_weights(training, tmp_path):
    training += ["model_config.attention_dropout=0.2"]
    assert command(*training, f"output={tmp_path / 'unbroken'}", ranks=2).status == 0
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1, "--master-port", free_port()]
    outcome = finish(
        start(
            *launcher,
            "-m",
            "tests.launch.faults",
            "backward",
            "is killed",
            tmp_path / "fault",
            *training,
        )
    )
    assert outcome.status == 0 and (tmp_path / "fault").exists(), outcome.err
    expected = weights(tmp_path / "unbroken")
    assert all(value.equal(expected[name]) for name, value in weights(tmp_path / "out").items())


@pytest.mark.slow
def test_two_nodes_on_loopback_generate_and_train(generating, training, tmp_path):
    def on_two_nodes(*argv):
        launcher = [
            *TORCHRUN,
            "--nnodes",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
        ]
        nodes = [
            start(*launcher, "--node-rank", node, "-m", "tp_attention", *argv) for node in range(2)
        ]
        first, second = map(finish, nodes)
        assert second.status == 0 and not second.out, second.err
        return first.json

    assert on_two_nodes(*generating)["token_ids"] == command(*generating).json["token_ids"]
    on_two_nodes(*training, "--json")
    command(*training, f"output={tmp_path / 'alone'}")
    close(weights(tmp_path / "out"), weights(tmp_path / "alone"))


RESTARTED = """
import os, pathlib, sys, time
import torch
import tp_attention as tpa

mesh, marker = tpa.init(timeout=60), pathlib.Path(sys.argv[1])
is_first = not marker.exists()
mesh.world.gather_objects(None)
if is_first and mesh.rank == 1:
    marker.touch()
    os._exit(1)
time.sleep(600 * is_first)  # as if it waited inside NCCL
print(os.environ["TORCHELASTIC_RESTART_COUNT"], int(mesh.tp.all_reduce(torch.ones(()))))
"""


@pytest.mark.slow
def test_two_nodes_meet_again_when_one_has_failed_and_the_other_was_still_waiting(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    launcher = [
        *TORCHRUN,
        "--nnodes",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"127.0.0.1:{free_port()}",
    ]
    launcher += [
        "--local-addr",
        "127.0.0.1",
        "--max-restarts",
        3,
        tmp_path / "job.py",
        tmp_path / "failed",
    ]
    nodes = [start(*launcher, PYTHONPATH=str(ROOT)) for _ in range(2)]
    assert sorted(finish(node).out for node in nodes) == ["0 2\n", "1 2\n"]


@pytest.mark.slow
def test_two_jobs_on_one_host_do_not_collide(generating):
    jobs = [start(TORCHRUN[0], "-m", "tp_attention", *generating, "--tp", 2) for _ in range(2)]
    assert [finish(job).json["token_ids"] for job in jobs] == [
        command(*generating).json["token_ids"]
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_deepspeed_training_starts_under_both_launchers(launcher, training, tmp_path):
    argv = [*TORCHRUN, "--nproc-per-node", 2, "--master-port", free_port(), "-m"]
    if launcher == "deepspeed":
        argv = [
            Path(TORCHRUN[0]).with_name("deepspeed"),
            "--num_accelerators",
            2,
            "--master_port",
            free_port(),
            "--module",
        ]
    outcome = finish(start(*argv, "tp_attention", *training, "deepspeed=zero1.json", "steps=2"))
    assert outcome.status == 0 and weights(tmp_path / "out"), outcome.err
