"""Start ranks on this host or join a launcher's, and end them all quickly when one fails.

The command starts its own processes rather than going through torchrun, whose store listens on every interface.
"""

import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist
from tqdm import tqdm

from ..parallel.communication.group import CollectiveError
from ..parallel.communication.mesh import Mesh
from ..parallel.sharding.heads import split_evenly
from ..parallel.startup import init

_PR_SET_PDEATHSIG = 1
MOST_RANKS, _RANK_BYTES = (
    128,
    200 << 20,
)  # that the command starts itself, and the least memory that one needs
# Errors whose message says it all. Any other is our fault, and gets its traceback.
EXPLAINED = (ValueError, OSError, ImportError, CollectiveError, MemoryError, torch.OutOfMemoryError)


@dataclass
class Layout:
    tp: int
    dp: int
    device: str
    timeout: float
    cp: int = 1

    @property
    def size(self) -> int:
        return self.tp * self.cp * self.dp

    def join(self) -> Mesh:
        return init(self.tp, self.timeout, cp=self.cp, device=self.device)


def is_launched() -> bool:
    return "WORLD_SIZE" in os.environ or dist.is_initialized()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def choose_layout(
    tp: int | None, dp: int | None, device: str | None, timeout: float, cp: int | None = None
) -> Layout:
    """Fill in and check the layout, before any rank starts."""
    cp = cp or 1
    times_cp = f" × cp={cp}" * (cp > 1)
    if is_launched():
        size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        tp = tp or max(1, size // (cp * (dp or 1)))
        if size % (tp * cp) or (dp and tp * cp * dp != size):
            raise ValueError(
                f"tp={tp}{times_cp}{f' × dp={dp}' if dp else ''} does not fit the {size} ranks that were started"
            )
        dp, here = size // (tp * cp), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    else:
        tp, dp = tp or 1, dp or 1
        here, most = tp * cp * dp, min(MOST_RANKS, host_memory() // _RANK_BYTES)
        if here > most:
            raise ValueError(
                f"tp={tp}{times_cp} × dp={dp} is {here} processes, and the command starts at most {most} on this host"
            )
    device = device or ("cuda" if torch.cuda.device_count() else "cpu")
    if device == "cuda" and here > torch.cuda.device_count():
        raise ValueError(
            f"{here} ranks need a GPU each, and this host has {torch.cuda.device_count()}; use fewer, or --device cpu"
        )
    return Layout(tp, dp, device, timeout, cp)


def run_on_ranks(layout: Layout, work: Callable[..., int | None], *args: object) -> int:
    """Call `work(mesh, *args)` on every rank; returns the exit status."""
    if is_launched() or layout.size == 1:
        return _be_a_rank(layout, work, args)
    with started_ranks(
        f"from {__name__} import child; child()", [subprocess.PIPE] * layout.size
    ) as children:

        def pass_on(*_: object) -> None:
            for process in children:
                process.terminate()

        signal.signal(signal.SIGTERM, pass_on)
        for process in children:
            assert process.stdin is not None
            with process.stdin:
                pickle.dump((layout, work, args), process.stdin)
        return _watch(children)


@contextmanager
def started_ranks(
    code: str, inputs: Sequence[int | socket.socket]
) -> Iterator[list[subprocess.Popen]]:
    """A rank on this host for each standard input, running `code` until the block ends."""
    store, environment = host_store(len(inputs))
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    children: list[subprocess.Popen] = []
    try:
        for rank, share in enumerate(
            split_evenly(min(cores, torch.get_num_threads()), len(inputs))
        ):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            threads = {"OMP_NUM_THREADS": str(max(1, len(share)))}
            children.append(
                subprocess.Popen(
                    [
                        sys.executable,
                        "-c",
                        f"import sys; sys.path[:] = {list(map(str, sys.path))}; {code}",
                    ],
                    stdin=given if isinstance(given := inputs[rank], int) else given.fileno(),
                    env=threads | dict(os.environ) | environment | own,
                    process_group=0,  # Ctrl-C reaches only this process, which then ends the ranks
                )
            )
        yield children
    finally:
        for process in children:
            process.kill()
        for process in children:
            process.wait()
        del store


def host_store(size: int) -> tuple[dist.Store, dict[str, str]]:
    """A store on a free loopback port, and the environment with which `size` ranks of this host join it."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return store, {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def child() -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(
            _PR_SET_PDEATHSIG, signal.SIGKILL
        )  # no orphans, even if the command is killed
    sys.exit(_be_a_rank(*pickle.load(sys.stdin.buffer)))


def _watch(children: list[subprocess.Popen]) -> int:
    while True:
        statuses = [process.poll() for process in children]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                print(f"rank {rank}: {ending_of(status)}", file=sys.stderr)
                return 128 - status
        if 1 in statuses:  # that rank has said why
            return 1
        if None not in statuses:
            return max(status or 0 for status in statuses)
        time.sleep(0.05)


def ending_of(status: int | None) -> str:
    if status is None or status >= 0:
        return f"ended with status {status}"
    return f"killed by {signal.Signals(-status).name}" + " (out of memory?)" * (
        status == -signal.SIGKILL
    )


def _be_a_rank(layout: Layout, work: Callable[..., int | None], args: tuple) -> int:
    quieten_libraries()
    mesh = None
    try:
        mesh = layout.join()
        return work(mesh, *args) or 0
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        _fail(error, mesh, layout)


def _fail(error: Exception, mesh: Mesh | None, layout: Layout) -> NoReturn:
    """Say why and leave at once: an orderly exit would wait for ranks that may be waiting for us."""
    rank = int(os.environ.get("RANK", 0))
    gone = mesh.world.dead_ranks() if mesh else []
    expected = isinstance(error, EXPLAINED) or "can't allocate memory" in str(
        error
    )  # the CPU's has no class
    cause = describe(error) if expected else f"{type(error).__name__}: {describe(error)}"
    if gone:
        cause = f"rank {gone[0]} was killed or has failed, so this rank stops too ({cause})"
    if gone:
        time.sleep(
            0 if dist.is_torchelastic_launched() else 1
        )  # our own launcher knows how it ended
    elif isinstance(error, CollectiveError):
        time.sleep(1)  # the rank at fault speaks first
    elif expected and rank:
        time.sleep(0.5)  # bad input is the same on all ranks, and once is enough
    sys.stdout.flush()
    lines = [f"rank {rank}: {cause}\n" if layout.size > 1 else f"tp-attention: {cause}\n"]
    if not (expected or gone):
        lines += traceback.format_exception(error)
    start = "\r\x1b[K" if sys.stderr.isatty() else "\n"  # a progress bar may hold the line
    print(start + "".join(lines), end="", file=sys.stderr, flush=True)
    os._exit(1)


def describe(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def quieten_libraries() -> None:
    import transformers

    # Unless multiprocessing forks, tqdm's own lock is a file in /dev/shm, which a failing rank leaks with a warning.
    tqdm.set_lock(threading.RLock())
    transformers.logging.set_verbosity_error()
    if not (sys.stderr.isatty() and is_first_rank()):
        transformers.logging.disable_progress_bar()


def say(message: str) -> None:
    """To stderr, once for all ranks."""
    if is_first_rank():
        print(message, file=sys.stderr)
