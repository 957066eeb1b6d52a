"""Run a function on real processes. A forkserver with everything imported starts them in 0.1 s."""

import multiprocessing
import os
import pickle
import time
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch

import tp_attention as tpa
from tp_attention.launch.ranks import host_store
from tp_attention.parallel.communication.group import Group

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


def _rank(pipe, environment, options, closes, work, args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        mesh = tpa.init(**options)
        torch.manual_seed(0)
        outcome = (True, pickle.dumps(work(mesh, *args)))
        if closes:
            mesh.world.gather_objects(None)
            mesh.close()
    except BaseException:
        outcome = (False, traceback.format_exc())
    pipe.send_bytes(pickle.dumps(outcome))
    time.sleep(600)  # until all have finished, since the others may still be talking to this one


def run_ranks(size, work, *args, may_die=False, closes=False, limit=240, env=None, **options):
    """The results of `work(mesh, *args)` by rank (None for one that died).

    `options` go to `tpa.init`.
    """
    _store, environment = host_store(size)
    options = {"timeout": 120, "device": "cpu"} | options
    processes, pipes, results = [], {}, [None] * size
    try:
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe(duplex=False)
            own = (
                environment
                | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                | (env(rank) if env else {})
            )
            process = CONTEXT.Process(target=_rank, args=(theirs, own, options, closes, work, args))
            process.start()
            processes.append(process)
            theirs.close()
            pipes[ours] = rank
        while pipes:
            ready = wait(list(pipes), limit)
            assert ready, f"ranks {list(pipes.values())} hang"
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    ok, result = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    assert may_die, f"rank {rank} died"
                    continue
                assert ok, f"rank {rank}: {result}"
                results[rank] = pickle.loads(result)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def traced():
    """Record (name, ranks, bytes) for each collective on tensors that this rank takes part in."""
    calls, depth = [], [0]
    originals = {
        name: getattr(Group, name)
        for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    }

    def recording(name):
        def method(group, x, *args, **kwargs):
            if group.size > 1 and not depth[0]:
                calls.append((name, group.ranks, x.nbytes))
            depth[0] += 1
            try:
                return originals[name](group, x, *args, **kwargs)
            finally:
                depth[0] -= 1

        return method

    def unprepared(group, x):
        return partial(group.all_reduce, x, in_place=True)

    for name in originals:
        setattr(Group, name, recording(name))
    try:
        with mock.patch.object(Group, "prepare_all_reduce", unprepared):
            yield calls
    finally:
        for name, original in originals.items():
            setattr(Group, name, original)


def shared_files():
    """The inodes in /dev/shm that this process has open or mapped."""
    inodes = {
        int(line.split()[4])
        for line in Path("/proc/self/maps").read_text().splitlines()
        if " /dev/shm/" in line
    }
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            inodes |= (
                {descriptor.stat().st_ino}
                if os.readlink(descriptor).startswith("/dev/shm/")
                else set()
            )
    return inodes


def left_behind(inodes):
    return [entry.name for entry in os.scandir("/dev/shm") if entry.inode() in inodes]
