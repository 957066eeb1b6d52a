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

IN_A_ROW = 16


def time_transports(
    mesh: Mesh, sizes: Iterable[int], dtype: torch.dtype, repeats: int
) -> Iterator[dict[str, Any]]:
    """`sizes` are in elements. Every rank must call it."""
    use_peer_memory(mesh)
    for size in sizes:
        x = torch.zeros(size, dtype=dtype, device=mesh.device)
        for name, group in _by_transport(mesh.tp, x).items():
            yield {
                "transport": name,
                "bytes": x.nbytes,
                "median_ms": 1e3 * _seconds(mesh, group, x, repeats),
            }


def _by_transport(group: Group, x: Tensor) -> dict[str, Group]:
    """The one that is in use comes first."""
    if x.is_cpu:
        return ({"shared memory": group} if group.shared else {}) | {
            "gloo": replace(group, shared=None)
        }
    assert group.device is not None
    by_peers = isinstance(group.device, peer_memory.PeerMemory) and peer_memory.suits(x)
    plain = replace(group, device=ProcessGroupTransport(group.device.group))
    return ({"peer memory": group} if by_peers else {}) | {"NCCL": plain}


def _seconds(mesh: Mesh, group: Group, x: Tensor, repeats: int) -> float:
    def work() -> Tensor:
        for _ in range(IN_A_ROW):
            group.all_reduce(x, in_place=True)
        return x[:1]

    if graph.is_available(
        mesh.device
    ):  # as in decode: from Python, launching would take longer than sending
        recording = capture(work, mesh, group)
        return statistics.median(repeat(recording.replay, mesh, repeats)) / IN_A_ROW
    return statistics.median(repeat(work, mesh, repeats)) / IN_A_ROW
