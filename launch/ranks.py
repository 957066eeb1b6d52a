"""Start ranks on this host or join a launcher's, and end them all quickly when one fails.

The command starts its own processes, since torchrun's store listens on every interface.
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

MOST_RANKS = 128  # that the command starts itself
_RANK_BYTES = 200 << 20  # the least memory that a rank needs
_PR_SET_PDEATHSIG = 1  # from <sys/prctl.h>

# Errors whose message says it all. Any other is our fault, and gets its traceback.
EXPLAINED = (ValueError, OSError, ImportError, CollectiveError, MemoryError, torch.OutOfMemoryError)

Work = Callable[..., int | None]  # takes the mesh first, and may return an exit status


@dataclass
class Layout:
    """How many ranks a job has on each axis, and where they run."""

    tp: int
    dp: int
    device: str
    timeout: float  # seconds that a collective may wait
    cp: int = 1

    @property
    def size(self) -> int:
        return self.tp * self.cp * self.dp

    def join(self) -> Mesh:
        """Connect this rank to the others. Every rank must call it."""
        return init(self.tp, self.timeout, cp=self.cp, device=self.device)


def is_launched() -> bool:
    """Return whether this process is already a rank, as under torchrun."""
    return "WORLD_SIZE" in os.environ or dist.is_initialized()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def host_memory() -> int:
    """Return the bytes of this host's physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def choose_layout(
    tp: int | None, dp: int | None, device: str | None, timeout: float, cp: int | None = None
) -> Layout:
    """Fill in and check the layout, before any rank starts."""
    cp = cp or 1
    if is_launched():
        tp, dp = _fit_to_launcher(tp, cp, dp)
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    else:
        tp = tp or 1
        dp = dp or 1
        local_ranks = tp * cp * dp
        most = min(MOST_RANKS, host_memory() // _RANK_BYTES)
        if local_ranks > most:
            raise ValueError(
                f"{_as_product(tp, cp, dp)} is {local_ranks} processes, "
                f"and the command starts at most {most} on this host"
            )

    if not device:
        device = "cuda" if torch.cuda.device_count() else "cpu"
    if device == "cuda" and local_ranks > torch.cuda.device_count():
        raise ValueError(
            f"{local_ranks} ranks need a GPU each, and this host has {torch.cuda.device_count()}; "
            "use fewer, or --device cpu"
        )
    return Layout(tp=tp, dp=dp, device=device, timeout=timeout, cp=cp)


def _fit_to_launcher(tp: int | None, cp: int, dp: int | None) -> tuple[int, int]:
    """Return the tp and dp that use all of the launcher's ranks. If neither is given, dp is 1."""
    size = _world_size()
    tp = tp or max(1, size // (cp * (dp or 1)))
    replicas, left_over = divmod(size, tp * cp)
    if left_over or (dp and dp != replicas):
        raise ValueError(
            f"{_as_product(tp, cp, dp)} does not fit the {size} ranks that were started"
        )
    return tp, replicas


def _world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"])


def _as_product(tp: int, cp: int, dp: int | None) -> str:
    factors = [f"tp={tp}"]
    if cp > 1:
        factors.append(f"cp={cp}")
    if dp:
        factors.append(f"dp={dp}")
    return " × ".join(factors)


def run_on_ranks(layout: Layout, work: Work, *args: object) -> int:
    """Call `work(mesh, *args)` on every rank, and return the exit status."""
    if is_launched() or layout.size == 1:
        return _be_a_rank(layout, work, args)

    code = f"from {__name__} import child; child()"
    with started_ranks(code, [subprocess.PIPE] * layout.size) as children:

        def pass_on_sigterm(*_: object) -> None:
            for process in children:
                process.terminate()

        signal.signal(signal.SIGTERM, pass_on_sigterm)
        for process in children:
            assert process.stdin is not None
            with process.stdin:
                pickle.dump((layout, work, args), process.stdin)
        return _wait_for_status(children)


def child() -> NoReturn:
    """Be a rank that `run_on_ranks` has started. The work comes on standard input."""
    if sys.platform == "linux":
        # Leave no orphans, even if the command is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    layout, work, args = pickle.load(sys.stdin.buffer)
    sys.exit(_be_a_rank(layout, work, args))


@contextmanager
def started_ranks(
    code: str, inputs: Sequence[int | socket.socket]
) -> Iterator[list[subprocess.Popen]]:
    """Start a rank on this host for each standard input. They run `code` until the block ends."""
    store, shared = host_store(len(inputs))
    threads = split_evenly(min(_usable_cores(), torch.get_num_threads()), len(inputs))
    search_path = [str(entry) for entry in sys.path]
    program = f"import sys; sys.path[:] = {search_path}; {code}"
    children: list[subprocess.Popen] = []
    try:
        for rank, stdin in enumerate(inputs):
            defaults = {"OMP_NUM_THREADS": str(max(1, len(threads[rank])))}
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=stdin if isinstance(stdin, int) else stdin.fileno(),
                env=defaults | dict(os.environ) | shared | own,
                process_group=0,  # Ctrl-C reaches only this process, which then ends the ranks
            )
            children.append(process)
        yield children
    finally:
        for process in children:
            process.kill()
        for process in children:
            process.wait()
        del store


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def host_store(size: int) -> tuple[dist.Store, dict[str, str]]:
    """Return a store on a free loopback port, and the environment for `size` ranks to join it."""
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
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    return store, environment


def _wait_for_status(children: list[subprocess.Popen]) -> int:
    """Wait until all ranks have ended or one has failed, and return the command's exit status."""
    while True:
        statuses = [process.poll() for process in children]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                print(f"rank {rank}: {ending_of(status)}", file=sys.stderr)
                return 128 - status  # as a shell reports a signal
        if 1 in statuses:  # that rank has said why
            return 1
        if None not in statuses:
            return max(status or 0 for status in statuses)
        time.sleep(0.05)


def ending_of(status: int | None) -> str:
    """Say in words how a process with this return code has ended."""
    if status is None or status >= 0:
        return f"ended with status {status}"
    if status == -signal.SIGKILL:
        return "killed by SIGKILL (out of memory?)"
    return f"killed by {signal.Signals(-status).name}"


def _be_a_rank(layout: Layout, work: Work, args: tuple) -> int:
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
    """Say why, and leave at once: an orderly exit would wait for ranks that wait for this one."""
    rank = int(os.environ.get("RANK", 0))
    dead_ranks = mesh.world.dead_ranks() if mesh else []
    # Running out of memory on the CPU has no class of its own.
    is_explained = isinstance(error, EXPLAINED) or "can't allocate memory" in str(error)

    cause = describe(error)
    if not is_explained:
        cause = f"{type(error).__name__}: {cause}"
    if dead_ranks:
        cause = f"rank {dead_ranks[0]} was killed or has failed, so this rank stops too ({cause})"
    speaker = f"rank {rank}" if layout.size > 1 else "tp-attention"
    message = f"{speaker}: {cause}\n"
    if not is_explained and not dead_ranks:
        message += "".join(traceback.format_exception(error))

    # Whoever knows the cause best gets to speak first.
    if dead_ranks:
        if not dist.is_torchelastic_launched():
            time.sleep(1)  # our own launcher knows how that rank ended
    elif isinstance(error, CollectiveError):
        time.sleep(1)  # the rank at fault knows more
    elif is_explained and rank > 0:
        time.sleep(0.5)  # bad input is the same on all ranks, and once is enough

    sys.stdout.flush()
    fresh_line = "\r\x1b[K" if sys.stderr.isatty() else "\n"  # a progress bar may hold the line
    print(fresh_line + message, end="", file=sys.stderr, flush=True)
    os._exit(1)


def describe(error: BaseException) -> str:
    """Return the error's message as one line."""
    return " ".join(str(error).split()) or type(error).__name__


def quieten_libraries() -> None:
    """Silence transformers' warnings, and its progress bars but on the first rank's terminal."""
    import transformers

    # Unless multiprocessing forks, tqdm's own lock is a file in /dev/shm, which a failing rank
    # leaks with a warning.
    tqdm.set_lock(threading.RLock())
    transformers.logging.set_verbosity_error()
    if not (sys.stderr.isatty() and is_first_rank()):
        transformers.logging.disable_progress_bar()


def say(message: str) -> None:
    """Print to stderr, once for all ranks."""
    if is_first_rank():
        print(message, file=sys.stderr)
