"""Let only one job at a time write to an output.

The kernel holds the lock, and frees it however the process ends. Where a file system has no locks,
a job keeps changing a marker file instead, and a marker that stands still is a dead job's.
"""

import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_PATIENCE = 5.0  # seconds for the ranks of a killed job to go
_BEAT = 1.0  # seconds between two changes of a marker
_SILENCE = 30.0  # seconds without a change, after which a marker's job counts as dead


@contextmanager
def locked(file: IO, place: str) -> Iterator[None]:
    """Hold the lock on `file`, which must stay open meanwhile.

    If another job holds it, raise an OSError that names the `place`.
    """
    busy = OSError(f"another job is running {place}; wait for it to end, or use another output")
    if _take_kernel_lock(file, busy):
        yield
        return
    path = Path(file.name)
    with _heartbeat(path.with_name(f".{path.name}.running"), busy):
        yield


def _take_kernel_lock(file: IO, busy: OSError) -> bool:
    """Lock the file, or return False if its file system has no locks."""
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
def _heartbeat(marker: Path, busy: OSError) -> Iterator[None]:
    """Make the marker, and keep changing it from a thread until the block ends."""
    if marker.exists():
        _remove_if_dead(marker, busy)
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


def _remove_if_dead(marker: Path, busy: OSError) -> None:
    """Watch another job's marker. Raise `busy` if it changes, and remove it if it does not."""
    deadline = time.monotonic() + _SILENCE
    with suppress(FileNotFoundError):
        # Compare contents and not times, since the clocks of two hosts may differ.
        first = marker.read_text()
        while time.monotonic() < deadline:
            time.sleep(_BEAT)
            if marker.read_text() != first:
                raise busy
        marker.unlink()
