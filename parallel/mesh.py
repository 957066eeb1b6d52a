"""The layout of ranks, and the life of their process groups."""

import atexit
import os
import sys
import uuid
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .collectives import Group
from .randomness import share_rng
from .shared_memory import SharedMemory


class Mesh:
    """TP × DP ranks; those of one TP group are adjacent. Made by `init`.

    `Mesh()` is one rank. With sizes and no `store` it stands for one rank of a layout without communicating, which
    is how shapes are planned and one rank's share is timed.
    """

    def __init__(
        self,
        tp_size: int = 1,
        dp_size: int = 1,
        rank: int = 0,
        *,
        device: torch.device | str = "cpu",
        store: dist.Store | None = None,
        timeout: float = 600,
        check: bool = False,
        shared_memory: bool = True,
    ) -> None:
        self.tp_size, self.dp_size, self.rank = tp_size, dp_size, rank
        self.dp_rank, self.tp_rank = divmod(rank, tp_size)
        self.device, self.store, self.timeout, self.check = torch.device(device), store, timeout, check
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # CUDA graphs that hold this mesh's communicators
        self._shared_memory = shared_memory
        self._groups: dict[tuple, Group] = {}
        size = tp_size * dp_size
        # The host groups run on gloo whatever the device, so that checks never wait for a GPU's queue.
        self.world_host = self._group([range(size)], host=True)
        self.tp_host = self._group([range(start, start + tp_size) for start in range(0, size, tp_size)], host=True)
        self.tp = self.subgroup([range(tp_size)])
        self.dp = self._group([range(start, size, tp_size) for start in range(tp_size)])
        if store is not None:  # a store can outlive a mesh, and its keys with it
            self.store = dist.PrefixStore(self.world_host.gather_objects(uuid.uuid4().hex)[0], store)

    def __repr__(self) -> str:
        return f"Mesh(tp={self.tp_rank}/{self.tp_size}, dp={self.dp_rank}/{self.dp_size}, device={self.device})"

    def __deepcopy__(self, memo: dict) -> "Mesh":
        return self

    def __reduce__(self) -> tuple:
        if self.tp_size * self.dp_size > 1:
            raise TypeError("a sharded module cannot be pickled; save full_state_dict(module) or use save_checkpoint")
        return Mesh, ()

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Group:
        """This rank's group, when every TP group is cut as `partition` says. All ranks call it, in one order."""
        starts = range(0, self.tp_size * self.dp_size, self.tp_size)
        return self._group([[start + rank for rank in ranks] for start in starts for ranks in partition])

    def _group(self, partition: Sequence[Sequence[int]], host: bool = False) -> Group:
        members = tuple(tuple(ranks) for ranks in partition)
        if (members, host) not in self._groups:
            own = next(ranks for ranks in members if self.rank in ranks)
            group = self._groups[members, host] = Group(own, own.index(self.rank))
            if self.store is not None:
                group.process_group, _ = dist.new_subgroups_by_enumeration(
                    [list(ranks) for ranks in members], timedelta(seconds=self.timeout), "gloo" if host else None
                )
                if self._shared_memory and group.size > 1 and (host or self.device.type == "cpu"):
                    group.shared = SharedMemory.connect(own, group.rank, self.timeout, group.gather_objects)
        return self._groups[members, host]

    def close(self) -> None:
        """End all communication, in the order that NCCL needs. Runs by itself at a normal exit."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        for graph in list(self.graphs):
            graph.reset()
        if dist.is_initialized():
            dist.destroy_process_group()
        for group in self._groups.values():
            group.process_group = None  # gloo's threads must end before the interpreter does


def _close_at_exit(mesh: Mesh) -> None:
    # After an uncaught error the peers may be inside a collective, and an orderly end would wait for them.
    if not hasattr(sys, "last_value"):
        mesh.close()


def _choose_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        device = "cuda" if torch.cuda.is_available() and not on_gloo else "cpu"
    device = torch.device(device)
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise ValueError(f"this rank needs GPU {index}, but its host has {torch.cuda.device_count()} GPUs")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    return device


def init(
    tp: int | None = None,
    timeout: float = 600,
    *,
    check: bool = False,
    device: torch.device | str | None = None,
    shared_memory: bool = True,
) -> Mesh:
    """Join the launcher's ranks, or the existing process group. Every rank must call it.

    `tp` ranks (default: all) share a model, and the rest is data parallelism. `timeout` bounds every collective, in
    seconds. `check` compares the ranks' inputs at every call. `shared_memory=False` keeps CPU ranks on gloo.
    Afterwards the ranks of a TP group draw the same random numbers.
    """
    launched = dist.is_initialized() or "WORLD_SIZE" in os.environ
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    tp = size if tp is None else tp
    if tp < 1 or size % tp:
        raise ValueError(f"tp={tp} does not divide the {size} ranks that were started; start a multiple of it")
    device = _choose_device(device)
    if not launched:
        return Mesh(device=device, timeout=timeout, check=check)
    if not dist.is_initialized():
        limit = timedelta(seconds=timeout)
        # Starting up can take longer than a tight limit on collectives allows.
        store, rank, _ = next(dist.rendezvous("env://", timeout=max(limit, timedelta(minutes=5))))
        # torchrun keeps its store over restarts, with the dead ranks' addresses in it.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store.set(f"started {rank}", "")
        store.wait([f"started {other}" for other in range(size)])
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    store = dist.distributed_c10d._get_default_store()
    mesh = Mesh(
        tp, size // tp, dist.get_rank(),
        device=device, store=store, timeout=timeout, check=check, shared_memory=shared_memory,
    )  # fmt: skip
    atexit.register(_close_at_exit, mesh)
    share_rng(mesh.tp_host, device)
    return mesh
