"""The layout of ranks along named axes, and the groups that follow from it."""

import math
import threading
import uuid
import weakref
from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby
from typing import Literal, Protocol

import torch
import torch.distributed as dist

from .group import UNPICKLABLE, Group
from .transports.process_group import ProcessGroupTransport
from .transports.shared_memory import SharedMemory

Axis = Literal["dp", "cp", "tp"]


class Graph(Protocol):
    def reset(self) -> None: ...


class Mesh:
    """Ranks on a grid of named axes. Along "tp" they are adjacent and share the weights; along "cp" they share the
    tokens of a row; along "dp" they read other data.

    Made by `init`. `Mesh()` is one rank. With sizes and no `store` it stands for one rank of a layout without
    communicating, which is how shapes are planned and one rank's share is timed.
    """

    def __init__(
        self,
        tp_size: int = 1,
        dp_size: int = 1,
        rank: int = 0,
        *,
        cp_size: int = 1,
        device: torch.device | str = "cpu",
        store: dist.Store | None = None,
        timeout: float = 600,
        check: bool = False,
        shared_memory: bool = True,
    ) -> None:
        self.axes: dict[Axis, int] = {
            "dp": dp_size,
            "cp": cp_size,
            "tp": tp_size,
        }  # outermost first
        if cp_size == 1:
            del self.axes["cp"]
        self.rank, self.size = rank, math.prod(self.axes.values())
        self.device, self.store, self.timeout, self.check = (
            torch.device(device),
            store,
            timeout,
            check,
        )
        self.graphs: weakref.WeakSet[Graph] = (
            weakref.WeakSet()
        )  # CUDA graphs that hold this mesh's communicators
        self.passes = 0  # through models of the user's own, as far as their layers can tell
        self._shared_memory, self._aborted = shared_memory, False
        self._groups: dict[tuple, Group] = {}
        self.world, self.tp, self.dp = self.group(*self.axes), self.group("tp"), self.group("dp")
        self.tp_rank, self.tp_size, self.dp_rank, self.dp_size = (
            self.tp.rank,
            tp_size,
            self.dp.rank,
            dp_size,
        )
        self.cp = self.group("cp") if cp_size > 1 else Group((rank,))
        self.cp_rank, self.cp_size = self.cp.rank, cp_size
        self.cp_tp = self.group(
            "cp", "tp"
        )  # a replica: they read the same data and draw the same random numbers
        self.dp_cp = self.group(
            "dp", "cp"
        )  # they hold the same shards, and average their gradients
        self.world_host, self.tp_host = (
            self.world,
            self.tp,
        )  # other names for the same: every group takes CPU tensors
        if store is not None:  # a store can outlive a mesh, and its keys with it
            self.store = dist.PrefixStore(self.world.gather_objects(uuid.uuid4().hex)[0], store)

    def __repr__(self) -> str:
        cp = f"cp={self.cp_rank}/{self.cp_size}, " * (self.cp_size > 1)
        return f"Mesh(tp={self.tp_rank}/{self.tp_size}, {cp}dp={self.dp_rank}/{self.dp_size}, device={self.device})"

    def __deepcopy__(self, memo: dict) -> "Mesh":
        return self

    def __reduce__(self) -> tuple:
        if self.size > 1:
            raise TypeError(UNPICKLABLE)
        return Mesh, ()

    def group(self, *axes: Axis) -> Group:
        """The ranks that differ from this one along `axes` only. All ranks call it, in one order."""
        return self._group(self._ranks_along(*axes))

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Group:
        """This rank's group, when every TP group is cut as `partition` says. All ranks call it, in one order."""
        return self._group(
            [
                [ranks[index] for index in part]
                for ranks in self._ranks_along("tp")
                for part in partition
            ]
        )

    def holders_of(self, slices: Sequence[range]) -> Group:
        """The ranks of the TP group whose entry of `slices` is this one's. All ranks call it, in one order."""
        copies = [list(ranks) for _, ranks in groupby(range(self.tp_size), slices.__getitem__)]
        return self.subgroup(copies) if len(copies) < self.tp_size else Group()

    def close(self) -> None:
        """End all communication, in the order that NCCL needs. Runs by itself at a normal exit."""
        if self._aborted:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self._drop_graphs()
        if dist.is_initialized():
            dist.destroy_process_group()
        for group in self._groups.values():
            group.host = group.device = None  # gloo's threads must end before the interpreter does

    def abort(self) -> None:
        """Give up on a peer that this GPU is waiting for. An orderly end would wait for it too."""
        self._aborted = True
        # NCCL stops its kernels at once, and then blocks until no graph holds a communicator.
        ending = threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True)
        ending.start()
        ending.join(1)
        self._drop_graphs()
        ending.join(10)

    def _drop_graphs(self) -> None:
        for graph in list(self.graphs):
            graph.reset()

    def _ranks_along(self, *axes: Axis) -> list[list[int]]:
        grid = torch.arange(self.size, device="cpu").view(*self.axes.values())
        inner = [index for index, name in enumerate(self.axes) if name in axes]
        group_size = math.prod(grid.shape[index] for index in inner)
        return grid.movedim(inner, list(range(-len(inner), 0))).reshape(-1, group_size).tolist()

    def _group(self, partition: list[list[int]]) -> Group:
        key = tuple(map(tuple, partition))
        if key not in self._groups:
            own = next(ranks for ranks in key if self.rank in ranks)
            group = self._groups[key] = Group(own, own.index(self.rank))
            if self.store is not None:
                group.host = self._connect(partition, "gloo")
                group.device = (
                    group.host if dist.get_backend() == "gloo" else self._connect(partition, None)
                )
                if self._shared_memory and group.size > 1:
                    group.shared = SharedMemory.connect(
                        own, group.rank, self.timeout, group.gather_objects
                    )
        return self._groups[key]

    def _connect(self, partition: list[list[int]], backend: str | None) -> ProcessGroupTransport:
        own, _ = dist.new_subgroups_by_enumeration(
            partition, timedelta(seconds=self.timeout), backend
        )
        return ProcessGroupTransport(own)
