"""Kernels that start before the one ahead of them has ended (CUDA's programmatic dependent launch).

A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. Until a chained kernel has
called `wait_for_previous`, it may write nothing, and read only what the kernel just ahead of it does not write.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from . import is_hopper


def chained(x: Tensor) -> dict[str, bool]:
    """The launch options of a kernel that takes `CHAINED`."""
    return {"CHAINED": True, "launch_pdl": True} if is_hopper(x) else {"CHAINED": False}


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()  # only now, so that no more than two kernels overlap
