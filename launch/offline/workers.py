"""Ranks that an `LLM` starts and keeps, and both ends of its conversation with them.

Between calls the ranks wait on a pipe and not in a collective, so no timeout runs. Threads do all
the parent's reading and writing, so that a Ctrl-C never leaves half a message in a pipe.

The parent first sends each rank `(layout, setup)`, and from then on `_Order`s. The ranks answer
with `_Report`s.
"""

import os
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple, NoReturn

from ...inference.limits import Limits
from ...inference.requests import Finished
from ...parallel.communication.group import CollectiveError
from ..ranks import EXPLAINED, Layout, describe, ending_of, quieten_libraries, started_ranks
from .replica import Call, Replica, Setup

_CULPRIT_SECONDS = 2  # to wait for the rank at fault, after another has missed it in a collective
_EXIT_SECONDS = 5  # to wait for the exit status of a rank whose pipe has closed
_PARENT_POLL_SECONDS = 0.5


class _Order(NamedTuple):
    """A rank's next work. Any order ends the work on the one before."""

    call_number: int
    share: Call | None  # None: only end that work


class _Failure(NamedTuple):
    """An error on a rank, in a form that can always be pickled."""

    error_class: type[BaseException]
    message: str
    traceback: str


class _Report(NamedTuple):
    """A message from a rank. Its `kind` says what the `value` is.

    - "ready": the model is loaded, and these are its `Limits`.
    - "finished": these requests have finished.
    - "done": the replica has ended its share of the call. The value is an empty list.
    - "failed": a `_Failure`, or None if the rank is gone without a word.
    """

    kind: Literal["ready", "finished", "done", "failed"]
    value: Any
    call_number: int = 0


class Workers:
    """Starts the ranks of `layout`. They end with `close`, with this object or with the process."""

    def __init__(self, layout: Layout, setup: Setup) -> None:
        self._layout = layout
        self._call_number = 0
        self._inbox: SimpleQueue[tuple[int, _Report]] = SimpleQueue()  # each with its rank
        self._outboxes: list[SimpleQueue] = [SimpleQueue() for _ in range(layout.size)]
        cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, _clean_up, os.getpid(), cleanup)
        try:
            self._processes = self._start(cleanup)
            for outbox in self._outboxes:
                outbox.put((layout, setup))
            reports = [self._receive() for _ in range(layout.size)]
        except BaseException:
            self.close()
            raise
        self.limits: Limits = reports[0].value  # all ranks report the same

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def close(self) -> None:
        """End all ranks. A second call does nothing."""
        self._finalizer()

    def run(self, call: Call) -> Generator[Finished, None, None]:
        """Share a call among the replicas, and yield its results as they arrive."""
        self._call_number += 1
        busy_replicas = self._layout.dp
        try:
            self._send_to_all(call.shares(self._layout.dp))
            while busy_replicas:
                report = self._receive()
                if report.kind == "done":
                    busy_replicas -= 1
                yield report.value
        finally:
            if busy_replicas:  # the caller has given up
                self._send_to_all([None] * self._layout.dp)

    def _start(self, cleanup: ExitStack) -> list[subprocess.Popen]:
        """Start each rank with a socket for its standard input, and two threads to serve that."""
        sockets = [socket.socketpair() for _ in range(self._layout.size)]
        code = f"from {__name__} import worker_main; worker_main({os.getpid()})"
        processes = cleanup.enter_context(started_ranks(code, [theirs for _, theirs in sockets]))
        for rank, (ours, theirs) in enumerate(sockets):
            theirs.close()
            connection = Connection(ours.detach())
            outbox = self._outboxes[rank]
            cleanup.callback(outbox.put, None)
            # The threads hold no reference to `self`, which could otherwise never be collected.
            threading.Thread(target=_send, args=(connection, outbox), daemon=True).start()
            threading.Thread(
                target=_listen, args=(connection, rank, self._inbox), daemon=True
            ).start()
        return processes

    def _send_to_all(self, shares: Sequence[Call | None]) -> None:
        """Send each rank its replica's share. All get the same orders, or else all are ended."""
        ranks_per_replica = self._layout.tp * self._layout.cp
        try:
            for rank, outbox in enumerate(self._outboxes):
                outbox.put(_Order(self._call_number, shares[rank // ranks_per_replica]))
        except BaseException:
            self.close()
            raise

    def _receive(self) -> _Report:
        """Return the next report on the present call. Those on abandoned calls are dropped."""
        while True:
            rank, report = self._inbox.get()
            if report.kind == "failed":
                self._raise_failure(rank, report.value)
            if report.call_number == self._call_number:
                return report

    def _raise_failure(self, rank: int, failure: _Failure | None) -> NoReturn:
        """End all ranks, and raise the error of the one at fault."""
        rank, failure = self._find_culprit(rank, failure)
        process = self._processes[rank]
        if failure is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            status = process.returncode  # before `close` kills it
            self.close()
            raise CollectiveError(f"rank {rank}: {ending_of(status)}")
        self.close()
        cause = RuntimeError(f"on rank {rank}:\n{failure.traceback}")
        raise failure.error_class(f"rank {rank}: {failure.message}") from cause

    def _find_culprit(self, rank: int, failure: _Failure | None) -> tuple[int, _Failure | None]:
        """The rank at fault may not be the first to speak, so look past errors of collectives."""
        deadline = time.monotonic() + _CULPRIT_SECONDS
        while failure is not None and failure.error_class is CollectiveError:
            try:
                sender, report = self._inbox.get(timeout=max(0, deadline - time.monotonic()))
            except Empty:
                break
            if report.kind == "failed":
                rank = sender
                failure = report.value
        return rank, failure


def _clean_up(owner_pid: int, cleanup: ExitStack) -> None:
    if os.getpid() == owner_pid:  # and not a fork of it
        cleanup.close()


def _send(connection: Connection, outbox: SimpleQueue) -> None:
    """Send one rank whatever is put into its outbox, until that is None."""
    with suppress(OSError):
        while (message := outbox.get()) is not None:
            connection.send(message)


def _listen(connection: Connection, rank: int, inbox: SimpleQueue) -> None:
    """Put one rank's reports into the inbox, until the rank is gone."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put((rank, connection.recv()))
    inbox.put((rank, _Report("failed", None)))


def worker_main(parent_pid: int) -> NoReturn:
    """Be one of the ranks: load the model, and follow orders until the parent ends the process."""
    connection = Connection(sys.stdin.fileno())
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(
        target=_listen_to_parent, args=(connection, parent_pid, inbox), daemon=True
    ).start()
    try:
        layout, setup = inbox.get()
        quieten_libraries()
        replica = Replica(layout.join(), setup)
        connection.send(_Report("ready", replica.limits))
        while True:
            _follow(inbox.get(), replica, connection, inbox)
    except BaseException as error:
        connection.send(_Report("failed", _failure_of(error)))
    while True:  # until the parent, which now knows why, ends all ranks
        time.sleep(60)


def _listen_to_parent(connection: Connection, parent_pid: int, inbox: SimpleQueue) -> None:
    """Put the parent's messages into the inbox, and exit once the parent is gone.

    It polls, since the kernel's signal for a parent's death would already come when the thread
    ends that made the `LLM`.
    """
    with suppress(EOFError, OSError):
        while os.getppid() == parent_pid:
            if connection.poll(_PARENT_POLL_SECONDS):
                inbox.put(connection.recv())
    os._exit(0)


def _follow(order: _Order, replica: Replica, connection: Connection, inbox: SimpleQueue) -> None:
    """Work on an order until it is done, or until any rank of the replica has got the next."""
    if order.share is None:
        return
    speaks_for_replica = replica.mesh.cp_tp.rank == 0
    for finished in replica.work(order.share):
        if finished and speaks_for_replica:
            connection.send(_Report("finished", finished, order.call_number))
        if replica.on_any_rank(not inbox.empty()):
            break
    if speaks_for_replica:
        connection.send(_Report("done", [], order.call_number))


def _failure_of(error: BaseException) -> _Failure:
    """Keep the class of an error whose message says it all. Any other becomes a `RuntimeError`."""
    trace = "".join(traceback.format_exception(error))
    for error_class in (FileNotFoundError, *EXPLAINED):
        if isinstance(error, error_class):
            return _Failure(error_class, describe(error), trace)
    return _Failure(RuntimeError, f"{type(error).__name__}: {describe(error)}", trace)
