"""Run the user's code once for each replica, and give all of the replica's ranks the outcome."""

import pickle
from collections.abc import Callable

from torch import Tensor

from ..hf.training.trainer_resume import share_random_state
from ..parallel.communication.mesh import Mesh


def once_for_each_replica(mesh: Mesh, compute: Callable[[], Tensor]) -> Tensor:
    """Call `compute` on each replica's first rank. Every rank must call this function.

    Returns:
        The result of this rank's replica, on the CPU.

    Raises:
        Exception: On every rank of every replica, whatever `compute` has raised on any.
    """
    outcome: Tensor | Exception | None = None
    if mesh.cp_tp.rank == 0:
        try:
            outcome = compute().cpu()
        except Exception as error:
            mesh.world.gather_objects(_portable(error))
            raise

    outcomes = mesh.world.gather_objects(outcome)
    for rank, each in enumerate(outcomes):
        if isinstance(each, Exception):
            raise each from RuntimeError(f"this was raised on rank {rank}, which has the traceback")
    share_random_state(mesh)  # the first rank may have drawn numbers, and the others have not
    own = outcomes[mesh.cp_tp.ranks[0]]
    assert isinstance(own, Tensor)
    return own


def _portable(error: Exception) -> Exception:
    """Return the error, or its description if it cannot be sent to another process."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
