"""Graphs that hold collectives: the ranks capture them together, and bound the wait for a replay themselves."""

import time
from collections.abc import Callable

from torch import Tensor

from ...kernels import graph
from ...kernels.transfer import HostCopy
from ...parallel.communication.group import CollectiveError, Group
from ...parallel.communication.mesh import Mesh

_SPIN_SECONDS = 0.1


def capture(
    work: Callable[[], Tensor], mesh: Mesh, group: Group, sibling: graph.Graph | None = None
) -> graph.Graph:
    """A graph of `work`, or a `CaptureError` on all ranks if any has none. Every rank of `group` must call it."""
    failure = None
    try:
        recording = graph.Graph(work, sibling)
        mesh.graphs.add(recording)
    except graph.CaptureError as error:
        failure = f"its capture failed: {error}"
    if reason := next(filter(None, group.gather_objects(failure)), None):
        raise graph.CaptureError(reason)
    return recording


def wait_for(work: graph.Graph | HostCopy, mesh: Mesh) -> None:
    """NCCL's watchdog never sees replayed work, so a stalled peer would hold this rank for ever."""
    start = time.monotonic()
    while not (mesh.cp_tp.is_local or work.is_done()):
        if (waited := time.monotonic() - start) > mesh.timeout:
            mesh.abort()
            raise CollectiveError(
                f"a decode step among ranks {list(mesh.cp_tp.ranks)} failed: "
                f"a rank did not arrive within {mesh.timeout:g} s"
            )
        time.sleep(0 if waited < _SPIN_SECONDS else 0.001)
