"""Kernels that start before the one ahead of them has ended (CUDA's programmatic dependent launch).

A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. Until a chained kernel has
called `wait_for_previous`, it may write nothing, and read only what the kernel just ahead of it does not write.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from .. import trial
from ..chip import chip_of
from ..route import Case, Route, Scratch

_CHAINED = {"CHAINED": True, "launch_pdl": True}
_BLOCK = 1024


def chained(x: Tensor) -> dict[str, bool]:
    """The launch options of a kernel that takes `CHAINED`."""
    return _CHAINED if trial.admits(ChainRoute(x.device, x.dtype)) else {"CHAINED": False}


def add(x: Tensor, y: Tensor) -> Tensor:
    """`x + y`, both contiguous, without breaking the chain."""
    return _chained_add(x, y) if chained(x)["CHAINED"] else x + y


def _chained_add(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    add_kernel[triton.cdiv(x.numel(), _BLOCK),](x, y, out, x.numel(), BLOCK=_BLOCK, **_CHAINED)
    return out


@dataclass(frozen=True)
class ChainRoute(Route):
    name = "chained launches"

    def why_not(self) -> str | None:
        return (
            None
            if chip_of(self.device).chains_launches
            else "they need a GPU of compute capability 9.0"
        )

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Sums of which each reads the last, so that a kernel that does not wait gives another result."""
        for size in (8 * _BLOCK, 512 * _BLOCK + 16):
            yield self._case(scratch.normal(9, size // 16, 16).unbind())

    def _case(self, terms: tuple[Tensor, ...]) -> Case:
        return Case(lambda: [reduce(_chained_add, terms)], lambda: [reduce(torch.add, terms)])


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()  # only now, so that no more than two kernels overlap


@triton.jit
def add_kernel(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    size: int,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each block of elements."""
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(CHAINED)
    tl.store(out + n, tl.load(x + n, n < size) + tl.load(y + n, n < size), n < size)
