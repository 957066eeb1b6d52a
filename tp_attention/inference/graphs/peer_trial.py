"""The trial of peer memory: a graph of its all-reduces against a graph of NCCL's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...kernels import trial
from ...kernels.route import Case, Route, Scratch, Work
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.communication.transports import peer_memory
from .capture import capture, wait_for

_IN_A_ROW = 8


def use_peer_memory(mesh: Mesh) -> None:
    """Have graphs send the TP group's small all-reduces through it, if it earns that. Every rank must call it."""
    group = mesh.tp
    if (
        group.is_local
        or not peer_memory.serves(mesh.device)
        or isinstance(group.device, peer_memory.PeerMemory)
    ):
        return
    limit = peer_memory.why_not(mesh.device, group.gather_objects)
    route = PeerRoute(mesh.device, torch.bfloat16, ranks=group.ranks, mesh=mesh, limit=limit)
    if trial.why_dropped([route], group.gather_objects) is None:
        group.device = route.connect()


@dataclass(frozen=True)
class PeerRoute(Route):
    name = "peer memory"

    ranks: tuple[int, ...]
    mesh: Mesh = field(compare=False)
    limit: str | None = field(compare=False)

    def why_not(self) -> str | None:
        return self.limit

    def connect(self) -> peer_memory.PeerMemory:
        group = self.mesh.tp
        assert group.device is not None
        return peer_memory.PeerMemory.connect(group.device.group, self.device, group.gather_objects)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        group = self.mesh.tp
        by_peers = replace(group, device=self.connect())
        for size, dtype in ((8192, self.dtype), (peer_memory.MAX_BYTES // 4, torch.float32)):
            own = scratch.normal(group.size, _IN_A_ROW, size)[group.rank].to(dtype)
            yield Case(self._replayed(by_peers, own), self._replayed(group, own))

    def _replayed(self, group: Group, terms: Tensor) -> Work:
        recording = capture(
            lambda: torch.stack([group.all_reduce(x) for x in terms]), self.mesh, group
        )
        recording.replay()
        wait_for(
            recording, self.mesh
        )  # a link that does not work ends in the timeout's error, and is then avoided
        return lambda: [recording.replay()]
