"""What several benchmarks need."""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_attention.launch.ranks import Layout, run_on_ranks

_M_MMAP_THRESHOLD = -3


def on_cpu_ranks(tp: int, dp: int, work: Callable[..., Any], *args: Any, cp: int = 1) -> int:
    """With one thread each."""
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    return run_on_ranks(Layout(tp, dp, "cpu", 3600, cp), work, *args)


def peak_memory(work: Callable[[], Any]) -> int:
    """By how many bytes `work` raises this process's resident memory. Slows allocation for good: time things first."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
        )

    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor goes back to the system
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def check(name: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
    """Nothing is timed unless it computes the right thing."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise ValueError(f"{name} differs from the reference by {error:.1e} of its norm")
