import ipaddress
import os
import re
import signal
import socket
import sys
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
    """Return the first line of stderr after the counts of the data and any progress bar."""
    lines = [line for line in outcome.err.splitlines() if line.strip()]
    return next(line for line in lines if not re.search(r"%\||^\d+ rows, ", line))


def ranks_of(pid):
    """Wait until the command has started its two ranks, and return them."""
    parent = psutil.Process(pid)
    wait_for(lambda: len(parent.children()) >= 2)
    return parent.children()


def assert_failed_quickly(outcome, marker):
    assert outcome.status != 0
    assert time.time() - marker.stat().st_mtime < 15


@pytest.mark.parametrize(
    "fault", ["raises", "is killed", pytest.param("runs out of memory", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("place", PLACES)
def test_when_one_rank_fails_all_exit_quickly_and_the_cause_comes_first(
    place, fault, generating, training, tmp_path
):
    argv = training if place in ("backward", "save") else generating
    marker = tmp_path / "fault"
    outcome = command(*argv, ranks=3, before=partial(plant, place, fault, marker))
    assert_failed_quickly(outcome, marker)
    assert "rank 1" in first_words(outcome)
    assert CAUSES[fault] in first_words(outcome)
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
    argv = training if place == "backward" else generating
    marker = tmp_path / "fault"
    ranks = []

    def note_ranks(pids):
        ranks.extend(ranks_of(pids[0]))

    before = partial(plant_in_children, place, fault, marker)
    outcome = command(*argv, "--tp", 2, before=before, meanwhile=note_ranks)
    assert_failed_quickly(outcome, marker)
    assert first_words(outcome).startswith("rank 1: ")
    assert CAUSES[fault] in first_words(outcome)
    assert all(map(is_gone, ranks))
    assert not left_behind(files_noted(marker))


def listening_addresses(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    listening = [each for each in sockets if each.status == psutil.CONN_LISTEN]
    return [ipaddress.ip_address(each.laddr.ip) for each in listening]


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_ranks_listen_on_loopback_only_and_end_at_ctrl_c_or_with_their_parent(
    ending, generating, tmp_path
):
    def interrupt(pids):
        ranks = ranks_of(pids[0])
        wait_for((tmp_path / "fault").exists)
        addresses = listening_addresses([psutil.Process(pids[0]), *ranks])
        assert len(addresses) >= 3
        assert all(address.is_loopback for address in addresses)
        os.kill(pids[0], ending)
        wait_for(lambda: all(map(is_gone, ranks)), 15)

    before = partial(plant_in_children, "decode", "stalls", tmp_path / "fault")
    outcome = command(*generating, "--tp", 2, before=before, meanwhile=interrupt)
    assert outcome.status != 0
    assert "Traceback" not in outcome.err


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
    expected = "rank 0: all_reduce among ranks [0, 1] failed: rank 1 did not arrive within 5 s"
    assert first_words(outcome) == expected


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
    fault = ["backward", "is killed", tmp_path / "fault"]
    outcome = finish(start(*launcher, "-m", "tests.launch.faults", *fault, *training))
    assert outcome.status == 0, outcome.err
    assert (tmp_path / "fault").exists()
    expected = weights(tmp_path / "unbroken")
    assert all(value.equal(expected[name]) for name, value in weights(tmp_path / "out").items())


@pytest.mark.slow
def test_two_nodes_on_loopback_generate_and_train(generating, training, tmp_path):
    def on_two_nodes(*argv):
        master = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        launcher = [*TORCHRUN, "--nnodes", 2, *master]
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
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    options = ["--nnodes", 2, "--local-addr", "127.0.0.1", "--max-restarts", 3]
    job = [tmp_path / "job.py", tmp_path / "failed"]
    nodes = [start(*TORCHRUN, *rendezvous, *options, *job, PYTHONPATH=str(ROOT)) for _ in range(2)]
    assert sorted(finish(node).out for node in nodes) == ["0 2\n", "1 2\n"]


@pytest.mark.slow
def test_two_jobs_on_one_host_do_not_collide(generating):
    outcomes = []

    def run_another(pids):
        outcomes.append(command(*generating, "--tp", 2))

    outcomes.append(command(*generating, "--tp", 2, meanwhile=run_another))
    expected = command(*generating).json["token_ids"]
    assert [outcome.json["token_ids"] for outcome in outcomes] == [expected, expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [pytest.param("torchrun", marks=pytest.mark.exhaustive), "deepspeed"]
)
def test_deepspeed_trains_on_two_ranks_under_both_launchers(launcher, training, tmp_path):
    training += ["steps=2"]
    # With tp=2 the command refuses a launcher that has started only one rank.
    job = ["tp_attention", *training, "deepspeed=zero1.json", "tp=2"]
    if launcher == "torchrun":
        process = start(*TORCHRUN, "--nproc-per-node", 2, "--master-port", free_port(), "-m", *job)
    else:
        deepspeed = Path(sys.executable).with_name("deepspeed")
        # On a CPU it starts a rank for each NUMA node at most, unless LOCAL_SIZE says otherwise.
        process = start(deepspeed, "--master_port", free_port(), "--module", *job, LOCAL_SIZE="2")
    outcome = finish(process)
    assert outcome.status == 0, outcome.err

    assert command(*training, f"output={tmp_path / 'alone'}").status == 0
    close(weights(tmp_path / "out"), weights(tmp_path / "alone"))
