"""Find the other ranks, pick this rank's device, and make the mesh."""

import atexit
import os
import socket
import sys
import time
import uuid
from datetime import timedelta
from numbers import Integral

import torch
import torch.distributed as dist

from .communication.gloo_workers import wait_for_workers_at_exit
from .communication.mesh import Mesh
from .layers.randomness import share_rng
from .torch_private import default_store
from .training.guards.install import install_guards

# Starting up can take longer than a tight limit on collectives allows.
_MIN_STARTUP_SECONDS = 300


def init(
    tp: int | None = None,
    timeout: float = 600,
    *,
    cp: int = 1,
    check: bool = False,
    device: torch.device | str | None = None,
    shared_memory: bool = True,
) -> Mesh:
    """Join the launcher's ranks, or the existing process group. Every rank must call it.

    The `tp` × `cp` ranks of a replica draw the same random numbers afterwards. Any further ranks
    form more replicas, for data parallelism. Without a launcher, the mesh has one rank.

    Args:
        tp: The number of ranks that share the weights. The default is all that `cp` leaves.
        timeout: The longest that a rank waits for the others, in seconds.
        cp: The number of TP groups that share the tokens of each row.
        check: Whether to compare all of the ranks' inputs, bit for bit, at every call.
        device: This rank's device. The default is a GPU of its own, or else the CPU.
        shared_memory: Whether CPU ranks on one host communicate through shared memory.
            With False they use gloo.

    Returns:
        The mesh, which closes itself when the program ends.

    Raises:
        ValueError: If `tp` × `cp` does not divide the number of ranks, or this rank has no GPU
            where it needs one.
    """
    has_joined = dist.is_initialized()
    size = dist.get_world_size() if has_joined else int(os.environ.get("WORLD_SIZE", 1))
    tp = _checked_tp_size(tp, cp, size)

    if has_joined:
        store = default_store()
        rank = dist.get_rank()
        device = choose_device(device, store, rank, size)
    elif "WORLD_SIZE" in os.environ:
        store, rank = _rendezvous(size, max(timeout, _MIN_STARTUP_SECONDS))
        device = choose_device(device, store, rank, size)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
        )
    else:
        device = choose_device(device, dist.HashStore(), rank=0, size=1)
        return Mesh(device=device, timeout=timeout, check=check)

    mesh = Mesh(
        tp_size=tp,
        dp_size=size // (tp * cp),
        rank=rank,
        cp_size=cp,
        device=device,
        store=store,
        timeout=timeout,
        check=check,
        shared_memory=shared_memory,
    )
    wait_for_workers_at_exit()
    atexit.register(_close_at_exit, mesh)
    share_rng(mesh.cp_tp, device)
    if mesh.cp_tp.size > 1:
        install_guards()
    return mesh


def _checked_tp_size(tp: int | None, cp: int, size: int) -> int:
    if not isinstance(cp, Integral) or cp < 1:
        raise ValueError(f"cp must be a whole number from 1 up, got {cp!r}")
    if tp is None:
        tp = max(1, size // cp)
    if tp < 1 or size % (tp * cp):
        asked = f"tp={tp} × cp={cp}" if cp > 1 else f"tp={tp}"
        raise ValueError(
            f"{asked} does not divide the {size} ranks that were started; start a multiple of it"
        )
    return tp


def _rendezvous(size: int, timeout: float) -> tuple[dist.Store, int]:
    """Return a store that all of the launcher's ranks have reached, and this rank's number."""
    store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    return meet(store, rank, size, timeout), rank


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wait for all ranks of this attempt, and return a part of `store` that no other has used.

    torchrun keeps its store over restarts, with the dead ranks' addresses in it, and each node
    counts restarts by itself. So every rank asks for the attempt's name under a new name of its
    own, which only a living rank 0 can answer.
    """
    name = uuid.uuid4().hex
    store.set(f"asking {rank}", name)
    attempt = name if rank == 0 else store.get(f"answer {name}").decode()
    store.set(f"{attempt} has {rank}", "")
    if rank == 0:
        _answer_ranks(store, attempt, size, timeout)
    store.wait([f"{attempt} has {other}" for other in range(size)])
    return dist.PrefixStore(attempt, store)


def _answer_ranks(store: dist.Store, attempt: str, size: int, timeout: float) -> None:
    """Tell the name of the attempt to every rank that asks, until all have joined it."""
    deadline = time.monotonic() + timeout
    absent = list(range(size))
    while True:
        absent = [rank for rank in absent if not store.check([f"{attempt} has {rank}"])]
        if not absent:
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {absent} did not start within {timeout:g} s")
        for rank in absent:
            if store.check([f"asking {rank}"]):
                name = store.get(f"asking {rank}").decode()
                store.set(f"answer {name}", attempt)
        time.sleep(0.01)


def choose_device(
    device: torch.device | str | None, store: dist.Store, rank: int, size: int
) -> torch.device:
    """Complete the device that the user asked for and, if it is a GPU, make it the current one."""
    if device is None:
        on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        device = "cuda" if torch.cuda.is_available() and not on_gloo else "cpu"
    device = torch.device(device)
    if device.type != "cuda":
        return device

    gpu_count = torch.cuda.device_count()
    if device.index is not None:
        index = device.index
    elif "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"])
    elif gpu_count > 1:
        index = _negotiate_gpu(store, rank, size)
    else:
        index = 0
    if index >= gpu_count:
        raise ValueError(f"this rank needs GPU {index}, but its host has {gpu_count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _negotiate_gpu(store: dist.Store, rank: int, size: int) -> int:
    """Return a GPU for a rank whose launcher has named none.

    Ranks that see the same GPUs keep their current ones if those all differ. Otherwise they take
    the GPUs in rank order.
    """
    call = store.add(f"gpu choices of {rank}", 1)  # A program may call `init` again.
    visible = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    current = torch.cuda.current_device()
    store.set(f"gpu {call} {rank}", f"{visible}\n{current}")

    choices = [store.get(f"gpu {call} {other}").decode() for other in range(size)]
    neighbours = [other for other in range(size) if choices[other].startswith(f"{visible}\n")]
    all_differ = len({choices[other] for other in neighbours}) == len(neighbours)
    return current if all_differ else neighbours.index(rank)


def _close_at_exit(mesh: Mesh) -> None:
    # After an uncaught error the peers may be inside a collective, and an orderly end would wait
    # for them.
    has_crashed = hasattr(sys, "last_value")
    if not has_crashed:
        mesh.close()
