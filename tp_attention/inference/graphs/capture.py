"""Capture and wait for graphs that hold collectives, which all ranks must do together."""

import time
from collections.abc import Callable

from torch import Tensor

from ...kernels import graph
from ...kernels.transfer import HostCopy
from ...parallel.communication.group import CollectiveError, Group
from ...parallel.communication.mesh import Mesh

_SPIN_SECONDS = 0.1  # of a wait, before it begins to sleep
_SLEEP_SECONDS = 0.001


def capture(
    work: Callable[[], Tensor], mesh: Mesh, group: Group, sibling: graph.Graph | None = None
) -> graph.Graph:
    """Record `work` as a graph that shares its memory with `sibling`.

    Every rank of `group` must call it. If any of them fails, all raise a `CaptureError`.
    """
    failure = None
    try:
        recording = graph.Graph(work, sibling)
        mesh.graphs.add(recording)
    except graph.CaptureError as error:
        failure = f"its capture failed: {error}"
    for reason in group.gather_objects(failure):
        if reason:
            raise graph.CaptureError(reason)
    return recording


def wait_for(work: graph.Graph | HostCopy, mesh: Mesh) -> None:
    """Wait for replayed work, for at most the mesh's timeout.

    NCCL's watchdog never sees such work, so a stalled peer would otherwise hold this rank for
    ever. A single rank has no peer, and does not wait.
    """
    if mesh.cp_tp.is_local:
        return
    start = time.monotonic()
    while not work.is_done():
        waited = time.monotonic() - start
        if waited > mesh.timeout:
            mesh.abort()
            raise CollectiveError(
                f"a decode step among ranks {list(mesh.cp_tp.ranks)} failed: "
                f"a rank did not arrive within {mesh.timeout:g} s"
            )
        time.sleep(0 if waited < _SPIN_SECONDS else _SLEEP_SECONDS)
