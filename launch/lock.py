"""One job at a time on an output. The kernel holds the lock, and frees it however the process ends.

Where a file system has no locks, a job keeps changing a marker file instead, and one that stands still is a dead job's.
"""

import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

_PATIENCE = 5.0  # seconds for the ranks of a killed job to go
_BEAT, _SILENCE = 1.0, 30.0  # seconds between two changes of a marker, and until it counts as dead


@contextmanager
def locked(file: IO, place: str) -> Iterator[None]:
    """`file` must stay open meanwhile."""
    busy = OSError(f"another job is running {place}; wait for it to end, or use another output")
    path = Path(file.name)
    with (
        nullcontext()
        if _lock(file, busy)
        else _beating(path.with_name(f".{path.name}.running"), busy)
    ):
        yield


def _lock(file: IO, busy: OSError) -> bool:
    """False if the file system has no locks."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise busy from None
            time.sleep(0.1)
        except OSError:
            return False
        else:
            return True


@contextmanager
def _beating(marker: Path, busy: OSError) -> Iterator[None]:
    if marker.exists():
        _wait_for_silence(marker, busy)
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        raise busy from None
    has_ended = threading.Event()

    def beat() -> None:
        while not has_ended.wait(_BEAT):
            with suppress(OSError):  # a full disk is for the job's own writes to report
                marker.write_text(uuid.uuid4().hex)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        marker.unlink(missing_ok=True)


def _wait_for_silence(marker: Path, busy: OSError) -> None:
    """It compares contents and not times, since the clocks of two hosts may differ."""
    deadline = time.monotonic() + _SILENCE
    with suppress(FileNotFoundError):
        first = marker.read_text()
        while time.monotonic() < deadline:
            time.sleep(_BEAT)
            if marker.read_text() != first:
                raise busy
        marker.unlink()
