"""For `bench`: the time of an all-reduce by each transport that a TP group has."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...inference.graphs.capture import capture
from ...inference.graphs.peer_trial import use_peer_memory
from ...kernels import graph
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.communication.transports import peer_memory
from ...parallel.communication.transports.process_group import ProcessGroupTransport
from .timing import repeat

IN_A_ROW = 16  # all-reduces in one measurement


def time_transports(
    mesh: Mesh, sizes: Iterable[int], dtype: torch.dtype, repeats: int
) -> Iterator[dict[str, Any]]:
    """Time each transport on tensors of these numbers of elements. Every rank must call it."""
    use_peer_memory(mesh)
    for size in sizes:
        x = torch.zeros(size, dtype=dtype, device=mesh.device)
        for name, group in _by_transport(mesh.tp, x).items():
            seconds = _time_all_reduce(mesh, group, x, repeats)
            yield {"transport": name, "bytes": x.nbytes, "median_ms": 1e3 * seconds}


def _by_transport(group: Group, x: Tensor) -> dict[str, Group]:
    """Return a copy of the group for each transport that can carry `x`, the one in use first."""
    groups = {}
    if x.is_cpu:
        if group.shared:
            groups["shared memory"] = group
        groups["gloo"] = replace(group, shared=None)
    else:
        assert group.device is not None
        if isinstance(group.device, peer_memory.PeerMemory) and peer_memory.suits(x):
            groups["peer memory"] = group
        groups["NCCL"] = replace(group, device=ProcessGroupTransport(group.device.group))
    return groups


def _time_all_reduce(mesh: Mesh, group: Group, x: Tensor, repeats: int) -> float:
    def work() -> Tensor:
        for _ in range(IN_A_ROW):
            group.all_reduce(x, in_place=True)
        return x[:1]

    if graph.is_available(mesh.device):
        # Replay a graph, as decode does: from Python, launching would take longer than sending.
        recording = capture(work, mesh, group)
        seconds = repeat(recording.replay, mesh, repeats)
    else:
        seconds = repeat(work, mesh, repeats)
    return statistics.median(seconds) / IN_A_ROW
