"""`init`: find the other ranks, pick this one's device, and make the mesh."""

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

from .communication.mesh import Mesh
from .layers.randomness import share_rng
from .training.guards.install import install_guards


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

    `tp` ranks (default: all that `cp` leaves) share the weights, `cp` such groups share the tokens of each row, and
    the rest is data parallelism. `timeout` bounds every wait for other ranks, in seconds. `check` compares all of the
    ranks' inputs, bit for bit, at every call. `shared_memory=False` keeps CPU ranks on gloo. Afterwards the `tp` × `cp`
    ranks of a replica draw the same random numbers.
    """
    joined = dist.is_initialized()
    size = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
    if not isinstance(cp, Integral) or cp < 1:
        raise ValueError(f"cp must be a whole number from 1 up, got {cp!r}")
    tp = max(1, size // cp) if tp is None else tp
    if tp < 1 or size % (tp * cp):
        asked = f"tp={tp}" + f" × cp={cp}" * (cp > 1)
        raise ValueError(
            f"{asked} does not divide the {size} ranks that were started; start a multiple of it"
        )
    if not (joined or "WORLD_SIZE" in os.environ):
        return Mesh(
            device=choose_device(device, dist.HashStore(), 0, 1), timeout=timeout, check=check
        )

    if joined:
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    else:  # starting up can take longer than a tight limit on collectives allows
        patience = max(timeout, 300)
        store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
        store = meet(store, rank, size, patience)
    device = choose_device(device, store, rank, size)
    if not joined:
        backend, limit = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    mesh = Mesh(
        tp, size // (tp * cp), rank, cp_size=cp, device=device, store=store, timeout=timeout, check=check,
        shared_memory=shared_memory,
    )  # fmt: skip
    atexit.register(_close_at_exit, mesh)
    share_rng(mesh.cp_tp, device)
    if mesh.cp_tp.size > 1:
        install_guards()
    return mesh


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wait for all ranks of this attempt, and return a part of `store` that no other attempt has used.

    torchrun keeps its store over restarts, with the dead ranks' addresses in it, and each node counts restarts by
    itself. So every rank asks under a new name, which only a living rank 0 can answer.
    """
    name = uuid.uuid4().hex
    store.set(f"asking {rank}", name)
    attempt = name if rank == 0 else store.get(f"answer {name}").decode()
    store.set(f"{attempt} has {rank}", "")
    deadline, absent = time.monotonic() + timeout, list(range(size))
    while rank == 0 and (
        absent := [other for other in absent if not store.check([f"{attempt} has {other}"])]
    ):
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {absent} did not start within {timeout:g} s")
        for key in (f"asking {other}" for other in absent):
            if store.check([key]):
                store.set(f"answer {store.get(key).decode()}", attempt)
        time.sleep(0.01)
    store.wait([f"{attempt} has {other}" for other in range(size)])
    return dist.PrefixStore(attempt, store)


def choose_device(
    device: torch.device | str | None, store: dist.Store, rank: int, size: int
) -> torch.device:
    if device is None:
        on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        device = "cuda" if torch.cuda.is_available() and not on_gloo else "cpu"
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if device.index is not None:
        index = device.index
    elif "LOCAL_RANK" in os.environ:
        index = int(os.environ["LOCAL_RANK"])
    else:
        index = _own_gpu(store, rank, size) if torch.cuda.device_count() > 1 else 0
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"this rank needs GPU {index}, but its host has {torch.cuda.device_count()} GPUs"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _own_gpu(store: dist.Store, rank: int, size: int) -> int:
    """Ranks that see the same GPUs keep their current ones if those all differ, and else take them in rank order."""
    call = store.add(f"gpu choices of {rank}", 1)
    view, current = (
        f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}",
        torch.cuda.current_device(),
    )
    store.set(f"gpu {call} {rank}", f"{view}\n{current}")
    told = [store.get(f"gpu {call} {other}").decode() for other in range(size)]
    neighbours = [other for other in range(size) if told[other].startswith(f"{view}\n")]
    return (
        current
        if len({told[other] for other in neighbours}) == len(neighbours)
        else neighbours.index(rank)
    )


def _close_at_exit(mesh: Mesh) -> None:
    # After an uncaught error the peers may be inside a collective, and an orderly end would wait for them.
    if not hasattr(sys, "last_value"):
        mesh.close()
