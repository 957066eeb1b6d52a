"""Exchange tensors between CPU ranks of one host, some fifty times sooner than gloo can.

The memory is an anonymous file (memfd), so it goes with the last process however that ends. A rank copies its
message into its own slot and then raises its counter; x86-64 makes stores visible in that order, so no fence and no
compiled code is needed. Two sets of slots alternate: nobody can be two rounds ahead of a rank that is still reading.
"""

import mmap
import os
import platform
import sys
import time
import uuid
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

SLOT_BYTES = 1 << 20
_LINE = 8  # int64 words in a cache line; each rank has one: its counter, then a label for each set of slots
_SPIN_SECONDS = 0.02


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
            name = f"tp-attention-{uuid.uuid4().hex}"
            fd = os.memfd_create(name)
            os.ftruncate(fd, SLOT_BYTES * (1 + 2 * len(ranks)))
            offer = (f"/proc/{os.getpid()}/fd/{fd}", name)
        offer = gather(offer)[0]
        try:
            # On another host or in another container that path is missing, or leads to a file of another name.
            if usable and offer and offer[1] in os.readlink(offer[0]):
                shared = cls(os.open(offer[0], os.O_RDWR) if fd is None else fd, ranks, rank, timeout)
        except OSError:
            pass
        return shared if all(gather(shared is not None)) else None

    def exchange(self, x: Tensor, label: str) -> list[Tensor]:
        """Every rank's `x` (at most SLOT_BYTES), as views that hold until the next exchange."""
        self._round = turn = self._round + 1
        side = turn & 1
        slots = self._slots(x.shape, x.dtype)[side]
        slots[self._rank].copy_(x)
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
        return slots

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
                raise RuntimeError(f"rank {self._ranks[peer]} did not arrive within {self._timeout:g} s")
            else:
                time.sleep(2e-4)

    def _make_slots(self, shape: torch.Size, dtype: torch.dtype) -> list[list[Tensor]]:
        with torch.inference_mode(False):  # these views outlive the caller's mode
            slots = torch.frombuffer(self._memory, dtype=dtype, offset=SLOT_BYTES).view(2, len(self._ranks), -1)
            return [[slot[: shape.numel()].view(shape) for slot in side] for side in slots]
