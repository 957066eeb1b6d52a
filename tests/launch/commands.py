"""Run the command in real processes: from the forkserver, or under a real launcher."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from datetime import date
from pathlib import Path
from typing import NamedTuple

import psutil
from tqdm import tqdm

from tests.ranks import CONTEXT
from tests.targets import CPU
from tp_attention.launch import cli, job
from tp_attention.launch.data_sets import packing
from tp_attention.launch.measuring import timing
from tp_attention.launch.ranks import host_store

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
WITHOUT_RANKS = ("plan", "export", "data")  # the subcommands that take no --device


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def _main(argv, environment, streams, before):
    os.environ.update(environment)
    os.dup2(os.open(streams / "in", os.O_RDONLY), 0)
    os.dup2(os.open(streams / "out", os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(os.open(streams / "err", os.O_WRONLY | os.O_APPEND), 2)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    # Ctrl-C is ignored if the tests are a background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    del tqdm._lock  # the forkserver's: the command has to bring its own
    if before:
        before()
    cli.main(argv)


def command(*argv, ranks=None, stdin=b"", before=None, meanwhile=None, target=CPU):
    """Run the command as one process, or as `ranks` that a launcher has started.

    `before()` runs in each of them, and `meanwhile(pids)` runs here.
    """
    argv = [str(arg) for arg in argv]
    if argv[0] not in WITHOUT_RANKS:
        argv += ["--device", target.device]
    size = ranks or 1
    _store, shared = host_store(size)

    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder)
        (streams / "in").write_bytes(stdin)
        (streams / "out").touch()
        (streams / "err").touch()
        processes = []
        for rank in range(size):
            environment = target.environment(size, rank)
            if ranks:
                environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | environment
            processes.append(
                CONTEXT.Process(target=_main, args=(argv, environment, streams, before))
            )
        try:
            for process in processes:
                process.start()
            if meanwhile:
                meanwhile([process.pid for process in processes])
            for process in processes:
                process.join(600)
            statuses = [process.exitcode for process in processes]
            assert None not in statuses, statuses
            assert all(statuses) or not any(statuses), statuses
            return Outcome(
                statuses[0], (streams / "out").read_text(), (streams / "err").read_text()
            )
        finally:
            for process in processes:
                process.kill()


def long_ago():
    """For `before`: the command takes another day for today."""

    class Then(date):
        today = classmethod(lambda cls: cls(2001, 2, 3))

    job.date = packing.date = Then


def with_quick_rates():
    """For `before`: `bench` measures the hardware's rates on small tensors."""
    timing._COPIED_ELEMENTS["cpu"] = 2**16
    timing._MATRIX_SIZE["cpu"] = 64


def start(*argv, cwd=ROOT, **environment):
    """Start a fresh process. It takes seconds to import torch, so prefer `command`."""
    return subprocess.Popen(
        [str(arg) for arg in argv],
        cwd=cwd,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=900)
    return Outcome(process.returncode, out, err)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
