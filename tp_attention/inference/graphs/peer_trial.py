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

_ALL_REDUCES_PER_GRAPH = 8
_USUAL_ELEMENTS = 8192  # of an all-reduce in a decode step


def use_peer_memory(mesh: Mesh) -> None:
    """Send the TP group's small all-reduces in graphs through peer memory, if it passes its trial.

    Every rank must call it.
    """
    group = mesh.tp
    if group.is_local or not peer_memory.serves(mesh.device):
        return
    if isinstance(group.device, peer_memory.PeerMemory):  # it is in use already
        return
    limit = peer_memory.why_not(mesh.device, group.gather_objects)
    route = PeerRoute(
        device=mesh.device, dtype=torch.bfloat16, ranks=group.ranks, mesh=mesh, limit=limit
    )
    if trial.why_dropped([route], group.gather_objects) is None:
        group.device = route.connect()


@dataclass(frozen=True)
class PeerRoute(Route):
    """All-reduces in which the GPUs of `ranks` read each other's memory."""

    name = "peer memory"

    ranks: tuple[int, ...]
    mesh: Mesh = field(compare=False)
    limit: str | None = field(compare=False)  # what rules it out without a trial

    def why_not(self) -> str | None:
        return self.limit

    def connect(self) -> peer_memory.PeerMemory:
        """Make the transport. Every rank of the TP group must call it."""
        group = self.mesh.tp
        assert group.device is not None
        return peer_memory.PeerMemory.connect(group.device.group, self.device, group.gather_objects)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Yield a usual all-reduce, and the largest that peer memory takes."""
        by_nccl = self.mesh.tp
        by_peers = replace(by_nccl, device=self.connect())
        most_elements = peer_memory.MAX_BYTES // torch.float32.itemsize
        for size, dtype in ((_USUAL_ELEMENTS, self.dtype), (most_elements, torch.float32)):
            terms_by_rank = scratch.normal(by_nccl.size, _ALL_REDUCES_PER_GRAPH, size)
            terms = terms_by_rank[by_nccl.rank].to(dtype)
            yield Case(self._replayed(by_peers, terms), self._replayed(by_nccl, terms))

    def _replayed(self, group: Group, terms: Tensor) -> Work:
        """Capture an all-reduce of each row of `terms`, and return a function that replays them."""

        def all_reduces() -> Tensor:
            return torch.stack([group.all_reduce(term) for term in terms])

        recording = capture(all_reduces, self.mesh, group)
        # A link that does not work ends here in the timeout's error, and is then avoided.
        recording.replay()
        wait_for(recording, self.mesh)
        return lambda: [recording.replay()]
