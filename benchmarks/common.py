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

_M_MMAP_THRESHOLD = -3  # from <malloc.h>
_RESET_PEAK = "5"  # for /proc/self/clear_refs


def on_cpu_ranks(tp: int, dp: int, work: Callable[..., Any], *args: Any, cp: int = 1) -> int:
    """Call `work(mesh, *args)` on CPU ranks of one thread each, and return the exit status."""
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    layout = Layout(tp=tp, dp=dp, cp=cp, device="cpu", timeout=3600)
    return run_on_ranks(layout, work, *args)


def peak_memory(work: Callable[[], Any]) -> int:
    """Return by how many bytes `work` raises this process's resident memory.

    This slows allocation for good, so time things first.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # so that a freed tensor goes back to the system
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    kibibytes = re.findall(rf"{field}:\s+(\d+)", status)[0]
    return 1024 * int(kibibytes)


def check(name: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
    """Raise unless the two agree, since nothing is timed that computes the wrong thing."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise ValueError(f"{name} differs from the reference by {error:.1e} of its norm")
