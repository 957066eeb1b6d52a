"""Collectives between the CPU ranks of one host, some fifty times sooner than gloo can.

The memory is an anonymous file (memfd), so it goes with the last process however that ends. It
begins with a header for each rank. Two sets of slots follow, with one slot for each rank in each.

A collective takes one or more rounds. In a round, a rank copies its message into its own slot and
then raises the counter in its header. x86-64 makes stores visible in that order, so no fence and no
compiled code is needed. Even and odd rounds use different sets of slots, and that is enough: nobody
can be two rounds ahead of a rank that is still reading.
"""

import ctypes
import mmap
import os
import platform
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from . import Gather

SLOT_BYTES = 1 << 20  # The headers together get as much room as one slot.

# A header is one cache line of int64 words. The first is the counter of rounds. The label and the
# number each take two words, for even and for odd rounds.
_HEADER_WORDS = 8
_LABEL = 1
_NUMBER = 3

_SPIN_SECONDS = 0.02  # A rank that has waited longer sleeps between its looks.
_SLEEP_SECONDS = 2e-4
_CLOSE_ON_EXEC = 1


class SharedMemory:
    """A transport through the file `fd`, which all `ranks` map. `rank` is an index into them."""

    def __init__(self, fd: int, ranks: tuple[int, ...], rank: int, timeout: float) -> None:
        self._fd = fd
        self._ranks = ranks
        self._rank = rank
        self._timeout = timeout
        self._peers = [peer for peer in range(len(ranks)) if peer != rank]
        self._memory = mmap.mmap(fd, 0)
        self._headers = memoryview(self._memory)[:SLOT_BYTES].cast("q")
        self._round = 0
        self._slots = lru_cache(maxsize=64)(self._make_slots)
        # The kernel drops this lock when the process ends, which is how peers tell dead from slow.
        os.lseek(fd, rank, os.SEEK_SET)
        os.lockf(fd, os.F_LOCK, 1)

    @classmethod
    def connect(
        cls, ranks: tuple[int, ...], rank: int, timeout: float, gather: Gather
    ) -> "SharedMemory | None":
        """Map one file on all `ranks`, or return None on all of them. Every rank must call it."""
        is_supported = sys.platform == "linux" and platform.machine() == "x86_64"
        fd = None
        offer = None
        if is_supported and rank == 0:
            name = f"tp-attention-{uuid.uuid4().hex}"
            # A sandbox may forbid the call, and an old libc may lack it.
            with suppress(OSError, AttributeError):
                fd = _create_file(name, size=SLOT_BYTES * (1 + 2 * len(ranks)))
                offer = (f"/proc/{os.getpid()}/fd/{fd}", name)
        offer = gather(offer)[0]

        shared = None
        if is_supported and offer is not None:
            path, name = offer
            # On another host or in another container that path is missing, or leads to a file of
            # another name.
            with suppress(OSError):
                if name in os.readlink(path):
                    if fd is None:
                        fd = os.open(path, os.O_RDWR)
                    shared = cls(fd, ranks, rank, timeout)
        all_connected = all(gather(shared is not None))
        return shared if all_connected else None

    def all_reduce(self, out: Tensor) -> None:
        for chunk, by_rank in self._exchange_in_chunks("all_reduce", out):
            if len(by_rank) == 2:
                torch.add(by_rank[0], by_rank[1], out=chunk)
                continue
            # Add 16-bit numbers in float32, so that the sum is rounded once.
            dtype = torch.float32 if out.itemsize == 2 else out.dtype
            total = by_rank[0].to(dtype, copy=True)
            for term in by_rank[1:]:
                total += term
            chunk.copy_(total)

    def prepare_all_reduce(self, out: Tensor) -> Callable[[], None]:
        """Return a quicker `all_reduce` for a float32 buffer that fits a slot. It adds alike."""
        label = _label("all_reduce", out)
        total = out.numpy()
        both_sets = [[x.numpy() for x in slots] for slots in self._slots(out.shape, out.dtype)]

        def all_reduce() -> None:
            by_rank = both_sets[(self._round + 1) % 2]
            by_rank[self._rank][...] = total
            self._next_round(label)
            np.add(by_rank[0], by_rank[1], total)
            for term in by_rank[2:]:
                np.add(total, term, total)

        return all_reduce

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        if x.nbytes <= SLOT_BYTES:
            torch.stack(self._exchange(x, _label("all_gather", x)), out=out)
            return
        targets = out.view(len(out), -1).split(SLOT_BYTES // x.itemsize, 1)
        chunks = self._exchange_in_chunks("all_gather", x)
        for target, (_, by_rank) in zip(targets, chunks, strict=True):
            for row, message in zip(target, by_rank, strict=True):
                row.copy_(message)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        total = x.clone()
        self.all_reduce(total)
        out.copy_(total[self._rank])

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        by_rank = x.new_empty(len(x), *x.shape)
        self.all_gather(by_rank, x)
        out.copy_(by_rank[:, self._rank])

    def is_same_everywhere(self, number: int) -> bool:
        """Return whether all ranks pass the same 64-bit number, which travels in the headers."""
        word = _NUMBER + (self._round + 1) % 2
        self._headers[self._rank * _HEADER_WORDS + word] = number
        self._next_round("check of the inputs")
        return all([self._headers[peer * _HEADER_WORDS + word] == number for peer in self._peers])

    def dead_ranks(self) -> list[int]:
        """Return the global numbers of the ranks that have exited."""
        return [self._ranks[peer] for peer in self._peers if not self._is_alive(peer)]

    def _exchange_in_chunks(self, name: str, x: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yield each chunk of `x` that fits a slot, with every rank's version of it."""
        label = _label(name, x)
        chunks: Sequence[Tensor] = (x,)
        if x.nbytes > SLOT_BYTES:
            chunks = x.view(-1).split(SLOT_BYTES // x.itemsize)
        for chunk in chunks:
            yield chunk, self._exchange(chunk, label)

    def _exchange(self, x: Tensor, label: str) -> list[Tensor]:
        """Return every rank's `x`, which must fit a slot, as views that hold for this round."""
        slots = self._slots(x.shape, x.dtype)[(self._round + 1) % 2]
        slots[self._rank].copy_(x)
        self._next_round(label)
        return slots

    def _next_round(self, label: str) -> None:
        """Begin the next round, and wait until all ranks have begun it with the same label."""
        self._round += 1
        headers = self._headers
        label_word = _LABEL + self._round % 2
        checksum = zlib.crc32(label.encode())

        own = self._rank * _HEADER_WORDS
        headers[own + label_word] = checksum
        headers[own] = self._round  # This store comes last, since it lets the peers read the rest.

        for peer in self._peers:
            theirs = peer * _HEADER_WORDS
            if headers[theirs] < self._round:
                self._wait_for(peer)
            if headers[theirs + label_word] != checksum:
                raise RuntimeError(
                    f"rank {self._ranks[peer]} sent something other than this rank's {label}; "
                    "all ranks must make the same calls on inputs of one shape and dtype"
                )

    def _wait_for(self, peer: int) -> None:
        counter = peer * _HEADER_WORDS
        start = time.monotonic()
        while self._headers[counter] < self._round:
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()  # With more ranks than cores, the peer needs this core.
            # Look at the counter again, because the peer may have arrived and then exited.
            elif not self._is_alive(peer) and self._headers[counter] < self._round:
                raise RuntimeError(f"rank {self._ranks[peer]} has exited")
            elif waited > self._timeout:
                raise RuntimeError(
                    f"rank {self._ranks[peer]} did not arrive within {self._timeout:g} s"
                )
            else:
                time.sleep(_SLEEP_SECONDS)

    def _is_alive(self, peer: int) -> bool:
        """Return whether the peer still holds the lock on its byte of the file."""
        os.lseek(self._fd, peer, os.SEEK_SET)
        try:
            os.lockf(self._fd, os.F_TEST, 1)
        except OSError:
            return True
        return False

    def _make_slots(self, shape: torch.Size, dtype: torch.dtype) -> list[list[Tensor]]:
        """Return each rank's slot as a tensor of that shape, for even and for odd rounds."""
        with torch.inference_mode(False):  # These views outlive the caller's mode.
            memory = torch.frombuffer(self._memory, dtype=dtype, offset=SLOT_BYTES)
            both_sets = memory.view(2, len(self._ranks), -1)
            return [[slot[: shape.numel()].view(shape) for slot in slots] for slots in both_sets]


def _create_file(name: str, size: int) -> int:
    """Return the descriptor of a new anonymous file."""
    libc = ctypes.CDLL(None)  # conda's Python has no `os.memfd_create`.
    fd = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    os.ftruncate(fd, size)  # This also raises for the -1 of a failed call.
    return fd


def _label(name: str, x: Tensor) -> str:
    return f"{name} of {tuple(x.shape)} {x.dtype}"
