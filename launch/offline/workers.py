"""Ranks that an `LLM` starts and keeps. Between calls they wait on a pipe, so no timeout runs.

Threads do all the reading and writing, and a Ctrl-C therefore never cuts a message in two.
"""

import os
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from ...parallel.communication.group import CollectiveError
from ..ranks import EXPLAINED, Layout, describe, ending_of, quieten_libraries, started_ranks
from .replica import Call, Finished, Replica, Setup


class Workers:
    def __init__(self, layout: Layout, setup: Setup) -> None:
        self._layout, self._calls, ending = layout, 0, ExitStack()
        self._inbox: SimpleQueue[tuple[int, int, str, Any]] = SimpleQueue()
        self._outboxes: list[SimpleQueue] = [SimpleQueue() for _ in range(layout.size)]
        self.close = weakref.finalize(self, _end, os.getpid(), ending)
        try:
            pairs = [socket.socketpair() for _ in self._outboxes]
            code = f"from {__name__} import be_a_worker; be_a_worker({os.getpid()})"
            self._processes = ending.enter_context(
                started_ranks(code, [theirs for _, theirs in pairs])
            )
            for rank, ((ours, theirs), outbox) in enumerate(
                zip(pairs, self._outboxes, strict=True)
            ):
                theirs.close()
                ending.callback(outbox.put, None)
                connection = Connection(ours.detach())
                threading.Thread(target=_send, args=(connection, outbox), daemon=True).start()
                threading.Thread(
                    target=_listen, args=(connection, rank, self._inbox), daemon=True
                ).start()
                outbox.put((layout, setup))
            self.limits = [self._receive()[1] for _ in self._outboxes][0]  # noqa: RUF015
        except BaseException:
            self.close()
            raise

    def run(self, call: Call) -> Iterator[Finished]:
        self._calls += 1
        busy = self._layout.dp
        try:
            self._post(call.shares(busy))
            while busy:
                kind, finished = self._receive()
                busy -= kind == "done"
                yield finished
        finally:
            if busy:  # any message ends the work on the one before
                self._post([None] * self._layout.dp)

    def _post(self, shares: list) -> None:
        """Every rank gets the same sequence of messages, or none lives on."""
        try:
            for rank, outbox in enumerate(self._outboxes):
                outbox.put((self._calls, shares[rank // (self._layout.tp * self._layout.cp)]))
        except BaseException:
            self.close()
            raise

    def _receive(self) -> tuple[str, Any]:
        while True:
            rank, number, kind, value = self._inbox.get()
            if kind in ("failed", "gone"):
                self._fail(rank, value)
            if number == self._calls:
                return kind, value

    def _fail(self, rank: int, report: tuple | None) -> NoReturn:
        deadline = time.monotonic() + 2
        with suppress(Empty):  # the rank at fault may not be the first to speak
            while report and report[0] is CollectiveError:
                other, _, kind, value = self._inbox.get(timeout=max(0, deadline - time.monotonic()))
                rank, report = (other, value) if kind in ("failed", "gone") else (rank, report)
        with suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(0 if report else 5)
        status = self._processes[rank].returncode
        self.close()
        if report is None:
            raise CollectiveError(f"rank {rank}: {ending_of(status)}")
        error_class, message, trace = report
        raise error_class(f"rank {rank}: {message}") from RuntimeError(f"on rank {rank}:\n{trace}")


def _end(owner: int, ending: ExitStack) -> None:
    if os.getpid() == owner:  # and not a fork of it
        ending.close()


def _send(connection: Connection, outbox: SimpleQueue) -> None:
    with suppress(OSError):
        while (message := outbox.get()) is not None:
            connection.send(message)


def _listen(connection: Connection, rank: int, inbox: SimpleQueue) -> None:
    with suppress(EOFError, OSError):
        while True:
            inbox.put((rank, *connection.recv()))
    inbox.put((rank, 0, "gone", None))


def be_a_worker(parent: int) -> NoReturn:
    connection, inbox = Connection(sys.stdin.fileno()), SimpleQueue[Any]()

    def listen() -> None:
        # The kernel's signal for a parent's death would come when the thread ends that made the `LLM`.
        with suppress(EOFError, OSError):
            while os.getppid() == parent:
                if connection.poll(0.5):
                    inbox.put(connection.recv())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        layout, setup = inbox.get()
        quieten_libraries()
        replica = Replica(layout.join(), setup)
        connection.send((0, "ready", replica.limits))
        speaks = replica.mesh.cp_tp.rank == 0
        while True:
            number, share = inbox.get()
            for finished in replica.work(share) if share else ():
                if finished and speaks:
                    connection.send((number, "finished", finished))
                if replica.on_any_rank(not inbox.empty()):
                    break
            if share and speaks:
                connection.send((number, "done", []))
    except BaseException as error:
        error_class = next(
            (each for each in (FileNotFoundError, *EXPLAINED) if isinstance(error, each)), None
        )
        message = describe(error) if error_class else f"{type(error).__name__}: {describe(error)}"
        connection.send(
            (0, "failed", (error_class or RuntimeError, message, traceback.format_exc()))
        )
    while True:  # until the parent, which knows why, ends all ranks
        time.sleep(60)
