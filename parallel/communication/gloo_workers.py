"""Let gloo's worker threads finish before Python exits.

A worker lets go of a collective's tensors after it has woken the caller, and needs the GIL to free
them. If Python has begun to exit by then, the process aborts with "terminate called without an
active exception". Destroying a process group ends its workers only if nothing else refers to it,
and DeepSpeed, for one, keeps its groups. torch has no call that waits for the workers, so this
module watches them in /proc.
"""

import atexit
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_WORKER_NAME = "pt_gloo_runloop"  # as torch names them
_MOST_SECONDS = 10
# A thread that waits for the GIL wakes every 5 ms, so it cannot sleep through this pause.
_PAUSE_SECONDS = 0.02


class _Worker(NamedTuple):
    is_asleep: bool
    times_slept: int


def wait_for_workers_at_exit() -> None:
    """Make this process wait as it exits, after any exit handler that is registered later."""
    atexit.register(_wait_until_idle)


def _wait_until_idle() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    workers = _workers()
    while workers and time.monotonic() < deadline:
        before = workers
        time.sleep(_PAUSE_SECONDS)
        workers = _workers()
        if workers == before and all(worker.is_asleep for worker in workers):
            return


def _workers() -> list[_Worker]:
    workers = []
    for thread in sorted(Path("/proc/self/task").glob("*")):
        with suppress(OSError):  # The thread may have ended meanwhile.
            lines = (thread / "status").read_text(errors="replace").splitlines()
            status = dict(line.split(":", 1) for line in lines)
            if status["Name"].strip() == _WORKER_NAME:
                is_asleep = "sleeping" in status["State"]
                workers.append(_Worker(is_asleep, int(status["voluntary_ctxt_switches"])))
    return workers
