"""Make rank 1 fail at a chosen point of the real command.

Run as a module, this is the command with such a fault.
"""

import os
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

import torch

from tests.ranks import shared_files
from tp_attention.launch import cli, ranks
from tp_attention.launch.commands import generate, train

PLACES = {  # a function, and the call of it that fails
    "loading": ("tp_attention.hf.weights.loading", "load_shares", 1),
    "prefill": ("tp_attention.attention.cached", "prefill", 2),
    "decode": ("tp_attention.attention.cached", "decode", 4),
    "backward": ("tp_attention.parallel.loss.scores", "_Sum.backward", 7),
    "save": ("tp_attention.parallel.saving.boxes", "_Saver.create_local_plan", 2),
}


def _raise():
    raise KeyError("planted")


FAULTS = {
    "raises": _raise,
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "runs out of memory": lambda: torch.empty(2**50),
    "stalls": lambda: time.sleep(600),
    "is terminated": lambda: os.kill(os.getpid(), signal.SIGTERM),
}


def plant(place, fault, marker):
    """Make rank 1 have this fault at that place.

    `marker` is made at the moment of the fault, and a restarted rank that finds it works. Beside it
    each rank notes which files of /dev/shm it has on the way there.
    """
    if marker.exists():
        return
    module, path, count = PLACES[place]
    *parents, name = path.split(".")
    owner = import_module(module)
    for parent in parents:
        owner = getattr(owner, parent)
    original = getattr(owner, name)
    calls = []

    def failing(*args, **kwargs):
        calls.append(None)
        with marker.with_suffix(".files").open("a") as notes:
            print(*shared_files(), file=notes)
        if len(calls) == count and os.environ.get("RANK") == "1":
            marker.touch()
            FAULTS[fault]()
        return original(*args, **kwargs)

    setattr(owner, name, failing)


def files_noted(marker):
    return set(map(int, marker.with_suffix(".files").read_text().split()))


def _planted(mesh, fault, work, *args):
    plant(*fault)
    return work(mesh, *args)


def plant_in_children(*fault):
    """The same for ranks that the command starts itself."""

    def run_on_ranks(layout, *job):
        return ranks.run_on_ranks(layout, _planted, fault, *job)

    generate.run_on_ranks = run_on_ranks
    train.run_on_ranks = run_on_ranks


if __name__ == "__main__":
    plant(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    cli.main(sys.argv[4:])
