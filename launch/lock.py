"""One job at a time on an output. The kernel holds the lock, and frees it however the process ends."""

import fcntl
import time
from typing import IO

from .ranks import say

_PATIENCE = 5.0  # seconds for the ranks of a killed job to go


def lock(file: IO, place: str) -> None:
    """Until `file` is closed."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise OSError(f"another job is running {place}; wait for it to end, or use another output") from None
            time.sleep(0.1)
        except OSError as error:
            reason = error.strerror
            return say(f"warning: this file system has no locks ({reason}), so a second job on this output goes unseen")
