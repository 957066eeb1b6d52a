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

from ..torch_private import abort_process_groups
from .group import UNPICKLABLE, Group
from .transports.process_group import ProcessGroupTransport
from .transports.shared_memory import SharedMemory

Axis = Literal["dp", "cp", "tp"]


class Graph(Protocol):
    """A CUDA graph, which may hold a communicator until it is reset."""

    def reset(self) -> None: ...


class Mesh:
    """Ranks on a grid with the axes "dp", "cp" and "tp".

    Ranks along "tp" are adjacent, and share the weights. Along "cp" they share the tokens of a
    row, and along "dp" they read different data.

    `init` makes the mesh of a program. `Mesh()` is a single rank. A mesh with sizes but without a
    `store` stands for one rank of a layout and sends nothing, which is how shapes are planned and
    one rank's share is timed.

    Args:
        tp_size: The number of ranks along "tp".
        dp_size: The number of ranks along "dp".
        rank: This process's number among all ranks.
        cp_size: The number of ranks along "cp".
        device: This rank's device.
        store: The store of the default process group. With one, every rank must make the mesh.
        timeout: The longest that a rank waits for the others, in seconds.
        check: Whether layers compare all of the ranks' inputs, bit for bit, at every call.
        shared_memory: Whether CPU ranks on one host communicate through shared memory.

    Attributes:
        rank: This process's number among all ranks.
        size: The number of all ranks.
        device: This rank's device.
        tp_rank: This rank's index along "tp". `cp_rank` and `dp_rank` are those along the others.
        tp_size: The number of ranks along "tp". `cp_size` and `dp_size` are those along the others.
        tp: The group of ranks along "tp". `cp` and `dp` are those along the others.
        cp_tp: This rank's replica, whose ranks read the same data and draw the same random numbers.
        dp_cp: The ranks that hold the same shards as this one, and average their gradients.
        world: The group of all ranks.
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
        # The outermost axis comes first.
        self.axes: dict[Axis, int] = {"dp": dp_size, "cp": cp_size, "tp": tp_size}
        if cp_size == 1:
            del self.axes["cp"]
        self.rank = rank
        self.size = math.prod(self.axes.values())
        self.tp_size = tp_size
        self.cp_size = cp_size
        self.dp_size = dp_size
        self.device = torch.device(device)
        self.store = store
        self.timeout = timeout
        self.check = check

        # The CUDA graphs that hold this mesh's communicators.
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        # The number of passes through models of the user's own, as far as their layers can tell.
        self.passes = 0
        self._may_share_memory = shared_memory
        self._is_aborted = False
        self._groups: dict[tuple[tuple[int, ...], ...], Group] = {}

        self.world = self.group(*self.axes)
        self.tp = self.group("tp")
        self.dp = self.group("dp")
        self.cp = self.group("cp") if cp_size > 1 else Group((rank,))
        self.cp_tp = self.group("cp", "tp")
        self.dp_cp = self.group("dp", "cp")
        self.tp_rank = self.tp.rank
        self.cp_rank = self.cp.rank
        self.dp_rank = self.dp.rank

        if store is not None:
            # A store can outlive a mesh, and its keys with it, so each mesh has its own prefix.
            prefix = self.world.gather_objects(uuid.uuid4().hex)[0]
            self.store = dist.PrefixStore(prefix, store)

    def __repr__(self) -> str:
        fields = [f"tp={self.tp_rank}/{self.tp_size}"]
        if self.cp_size > 1:
            fields.append(f"cp={self.cp_rank}/{self.cp_size}")
        fields.append(f"dp={self.dp_rank}/{self.dp_size}")
        return f"Mesh({', '.join(fields)}, device={self.device})"

    def __deepcopy__(self, memo: dict) -> "Mesh":
        return self

    def __reduce__(self) -> tuple:
        if self.size > 1:
            raise TypeError(UNPICKLABLE)
        return Mesh, ()

    def group(self, *axes: Axis) -> Group:
        """Return the ranks that differ from this one only along `axes`.

        Every rank must call it, and all must ask for their groups in the same order.

        Args:
            *axes: Any of "dp", "cp" and "tp".

        Returns:
            The group, which is made at the first call and kept.
        """
        return self._own_group(self._partition_along(*axes))

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Group:
        """Divide every TP group into smaller groups, and return this rank's.

        Every rank must call it, and all must ask for their groups in the same order.

        Args:
            partition: The TP ranks of each smaller group, such as `[[0, 1], [2]]`.

        Returns:
            The group, which is made at the first call and kept.
        """
        subgroups = []
        for tp_group in self._partition_along("tp"):
            for tp_ranks in partition:
                subgroups.append([tp_group[tp_rank] for tp_rank in tp_ranks])
        return self._own_group(subgroups)

    def holders_of(self, slices: Sequence[range]) -> Group:
        """Return the ranks of the TP group that hold the same slice of a tensor as this one.

        Every rank must call it, and all must ask for their groups in the same order.

        Args:
            slices: Each TP rank's slice. Equal slices must be adjacent.

        Returns:
            The group, which is a single rank if no two slices are equal.
        """
        runs = groupby(range(self.tp_size), key=lambda tp_rank: slices[tp_rank])
        holders = [list(tp_ranks) for _, tp_ranks in runs]
        if len(holders) == self.tp_size:
            return Group()
        return self.subgroup(holders)

    def close(self) -> None:
        """End all communication, in the order that NCCL needs.

        Every rank must call it, or none: it runs by itself at a normal exit.
        """
        if self._is_aborted:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self._drop_graphs()
        if dist.is_initialized():
            dist.destroy_process_group()
        for group in self._groups.values():
            # gloo's threads must end before the interpreter does.
            group.host = None
            group.device = None

    def abort(self) -> None:
        """Give up on a peer that this GPU is waiting for. One rank may call it alone.

        `close` would wait for that peer too.
        """
        self._is_aborted = True
        # NCCL stops its kernels at once, and then blocks until no graph holds a communicator.
        aborting = threading.Thread(target=abort_process_groups, daemon=True)
        aborting.start()
        aborting.join(timeout=1)
        self._drop_graphs()
        aborting.join(timeout=10)

    def _drop_graphs(self) -> None:
        for graph in list(self.graphs):
            graph.reset()

    def _partition_along(self, *axes: Axis) -> list[list[int]]:
        """Return all groups of ranks that differ only along `axes`."""
        grid = torch.arange(self.size, device="cpu").view(*self.axes.values())
        dims = [dim for dim, name in enumerate(self.axes) if name in axes]
        last_dims = list(range(-len(dims), 0))
        group_size = math.prod(grid.shape[dim] for dim in dims)
        return grid.movedim(dims, last_dims).reshape(-1, group_size).tolist()

    def _own_group(self, partition: list[list[int]]) -> Group:
        key = tuple(tuple(ranks) for ranks in partition)
        if key not in self._groups:
            own = next(ranks for ranks in key if self.rank in ranks)
            self._groups[key] = Group(own, own.index(self.rank))
            if self.store is not None:
                self._connect(self._groups[key], partition)
        return self._groups[key]

    def _connect(self, group: Group, partition: list[list[int]]) -> None:
        """Give `group` its transports. torch needs every rank to make all groups of `partition`."""
        group.host = self._new_transport(partition, backend="gloo")
        if dist.get_backend() == "gloo":
            group.device = group.host
        else:
            group.device = self._new_transport(partition, backend=None)
        if self._may_share_memory and group.size > 1:
            group.shared = SharedMemory.connect(
                group.ranks, group.rank, self.timeout, group.gather_objects
            )

    def _new_transport(
        self, partition: list[list[int]], backend: str | None
    ) -> ProcessGroupTransport:
        timeout = timedelta(seconds=self.timeout)
        own, _ = dist.new_subgroups_by_enumeration(partition, timeout, backend)
        return ProcessGroupTransport(own)
