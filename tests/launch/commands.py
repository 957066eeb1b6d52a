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
from tp_attention.launch.ranks import host_store

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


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
    for descriptor, mode in enumerate(
        (os.O_RDONLY, os.O_WRONLY | os.O_APPEND, os.O_WRONLY | os.O_APPEND)
    ):
        os.dup2(os.open(streams / str(descriptor), mode), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # ignored if the tests are a background job
    del tqdm._lock  # the forkserver's: the command has to bring its own
    if before:
        before()
    cli.main(argv)


def command(*argv, ranks=None, stdin=b"", before=None, meanwhile=None, target=CPU):
    """As one process, or as `ranks` that a launcher started. `before` runs in each, and `meanwhile(pids)` here."""
    _store, shared = host_store(ranks or 1)
    environments = (
        [shared | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(ranks)] if ranks else [{}]
    )
    environments = [
        each | target.environment(len(environments), rank) for rank, each in enumerate(environments)
    ]
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder)
        for descriptor, content in enumerate((stdin, b"", b"")):
            (streams / str(descriptor)).write_bytes(content)
        argv = [str(arg) for arg in argv] + ["--device", target.device] * (
            argv[0] not in ("plan", "export", "data")
        )
        processes = [
            CONTEXT.Process(target=_main, args=(argv, each, streams, before))
            for each in environments
        ]
        try:
            for process in processes:
                process.start()
            if meanwhile:
                meanwhile([process.pid for process in processes])
            for process in processes:
                process.join(600)
            statuses = [process.exitcode for process in processes]
            assert None not in statuses and (all(statuses) or not any(statuses)), statuses
            return Outcome(statuses[0], (streams / "1").read_text(), (streams / "2").read_text())
        finally:
            for process in processes:
                process.kill()


def long_ago():
    """For `before`: the command takes another day for today."""

    class Then(date):
        today = classmethod(lambda cls: cls(2001, 2, 3))

    job.date = packing.date = Then


def start(*argv, cwd=ROOT, **environment):
    argv, pipe = [str(arg) for arg in argv], subprocess.PIPE
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
    return subprocess.Popen(
        argv,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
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
