"""Collectives between CPU ranks of one host, some fifty times sooner than gloo can.

The memory is an anonymous file (memfd), so it goes with the last process however that ends. A rank copies its
message into its own slot and then raises its counter; x86-64 makes stores visible in that order, so no fence and no
compiled code is needed. Two sets of slots alternate: nobody can be two rounds ahead of a rank that is still reading.
"""

import ctypes
import mmap
import os
import platform
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

SLOT_BYTES = 1 << 20
_LINE = 8  # int64 words in a cache line. Each rank has one: its counter, and a label and a number for each set of slots
_SPIN_SECONDS = 0.02
_CLOSE_ON_EXEC = 1


class SharedMemory:
    def __init__(self, fd: int, ranks: tuple[int, ...], rank: int, timeout: float) -> None:
        self._fd, self._ranks, self._rank, self._timeout = fd, ranks, rank, timeout
        self._peers = [peer for peer in range(len(ranks)) if peer != rank]
        self._memory = mmap.mmap(fd, 0)
        self._words = memoryview(self._memory)[:SLOT_BYTES].cast("q")
        self._round = 0
        self._slots = lru_cache(maxsize=64)(self._make_slots)
        # The kernel drops this lock when the process ends, which is how peers tell dead from slow.
        os.lseek(fd, rank, os.SEEK_SET)
        os.lockf(fd, os.F_LOCK, 1)

    @classmethod
    def connect(
        cls, ranks: tuple[int, ...], rank: int, timeout: float, gather: Callable[[Any], list[Any]]
    ) -> "SharedMemory | None":
        """Map one file on all `ranks`, or return None on all of them. `gather` collects an object from each."""
        fd, offer, shared = None, None, None
        usable = sys.platform == "linux" and platform.machine() == "x86_64"
        if usable and rank == 0:
            with suppress(
                OSError, AttributeError
            ):  # a sandbox may forbid it, and an old libc lack it
                name = f"tp-attention-{uuid.uuid4().hex}"
                fd = ctypes.CDLL(None).memfd_create(
                    name.encode(), _CLOSE_ON_EXEC
                )  # conda's `os` does not have it
                os.ftruncate(
                    fd, SLOT_BYTES * (1 + 2 * len(ranks))
                )  # also refuses the -1 of a failure
                offer = (f"/proc/{os.getpid()}/fd/{fd}", name)
        offer = gather(offer)[0]
        with suppress(OSError):
            # On another host or in another container that path is missing, or leads to a file of another name.
            if usable and offer and offer[1] in os.readlink(offer[0]):
                shared = cls(
                    os.open(offer[0], os.O_RDWR) if fd is None else fd, ranks, rank, timeout
                )
        return shared if all(gather(shared is not None)) else None

    def all_reduce(self, out: Tensor) -> None:
        for piece, parts in self._in_pieces("all_reduce", out):
            if len(parts) == 2:
                torch.add(parts[0], parts[1], out=piece)
                continue
            total = parts[0].to(torch.float32 if out.itemsize == 2 else out.dtype, copy=True)
            for part in parts[1:]:
                total += part
            piece.copy_(total)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        if x.nbytes <= SLOT_BYTES:
            torch.stack(self._exchange(x, _label("all_gather", x)), out=out)
            return
        targets = out.view(len(out), -1).split(SLOT_BYTES // x.itemsize, 1)
        for target, (_, parts) in zip(targets, self._in_pieces("all_gather", x), strict=True):
            for row, part in zip(target, parts, strict=True):
                row.copy_(part)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        self.all_reduce(total := x.clone())
        out.copy_(total[self._rank])

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        self.all_gather(every := x.new_empty(len(x), *x.shape), x)
        out.copy_(every[:, self._rank])

    def is_same_everywhere(self, number: int) -> bool:
        place = 3 + ((self._round + 1) & 1)
        self._words[self._rank * _LINE + place] = number
        self._meet("check of the inputs")
        return all([self._words[peer * _LINE + place] == number for peer in self._peers])

    def _in_pieces(self, name: str, x: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
        label = _label(name, x)
        for piece in (x,) if x.nbytes <= SLOT_BYTES else x.view(-1).split(SLOT_BYTES // x.itemsize):
            yield piece, self._exchange(piece, label)

    def _exchange(self, x: Tensor, label: str) -> list[Tensor]:
        """Every rank's `x` (at most SLOT_BYTES), as views that hold until the next exchange."""
        slots = self._slots(x.shape, x.dtype)[(self._round + 1) & 1]
        slots[self._rank].copy_(x)
        self._meet(label)
        return slots

    def _meet(self, label: str) -> None:
        """Begin the next round, and wait until all ranks have begun it with the same label."""
        self._round = turn = self._round + 1
        side = turn & 1
        words, checksum = self._words, zlib.crc32(label.encode())
        words[self._rank * _LINE + 1 + side] = checksum
        words[self._rank * _LINE] = turn
        for peer in self._peers:
            if words[peer * _LINE] < turn:
                self._wait(peer)
            if words[peer * _LINE + 1 + side] != checksum:
                raise RuntimeError(
                    f"rank {self._ranks[peer]} sent something other than this rank's {label}; "
                    "all ranks must make the same calls on inputs of one shape and dtype"
                )

    def dead_ranks(self) -> list[int]:
        return [self._ranks[peer] for peer in self._peers if not self._is_alive(peer)]

    def _is_alive(self, peer: int) -> bool:
        os.lseek(self._fd, peer, os.SEEK_SET)
        try:
            os.lockf(self._fd, os.F_TEST, 1)
        except OSError:
            return True
        return False

    def _wait(self, peer: int) -> None:
        start = time.monotonic()
        while self._words[peer * _LINE] < self._round:
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()  # with more ranks than cores, the peer needs this one
            elif not self._is_alive(peer) and self._words[peer * _LINE] < self._round:
                raise RuntimeError(f"rank {self._ranks[peer]} has exited")
            elif waited > self._timeout:
                raise RuntimeError(
                    f"rank {self._ranks[peer]} did not arrive within {self._timeout:g} s"
                )
            else:
                time.sleep(2e-4)

    def _make_slots(self, shape: torch.Size, dtype: torch.dtype) -> list[list[Tensor]]:
        with torch.inference_mode(False):  # these views outlive the caller's mode
            slots = torch.frombuffer(self._memory, dtype=dtype, offset=SLOT_BYTES).view(
                2, len(self._ranks), -1
            )
            return [[slot[: shape.numel()].view(shape) for slot in side] for side in slots]


def _label(name: str, x: Tensor) -> str:
    return f"{name} of {tuple(x.shape)} {x.dtype}"
