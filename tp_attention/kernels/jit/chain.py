"""Kernels that start before the one ahead of them has ended (CUDA's programmatic dependent launch).

A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. Until a
chained kernel has called `wait_for_previous`, it may write nothing, and read only what the kernel
just ahead of it does not write.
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
_UNCHAINED = {"CHAINED": False}
_BLOCK = 1024  # the elements that one program adds


def chain_options(x: Tensor) -> dict[str, bool]:
    """Return the launch options of a kernel that takes `CHAINED` and works on `x`."""
    if trial.passes(ChainRoute(x.device, x.dtype)):
        return _CHAINED
    return _UNCHAINED


def add(x: Tensor, y: Tensor) -> Tensor:
    """Add two contiguous tensors of one shape, without breaking the chain as PyTorch would."""
    if trial.passes(ChainRoute(x.device, x.dtype)):
        return _chained_add(x, y)
    return x + y


def _chained_add(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    size = x.numel()
    grid = (triton.cdiv(size, _BLOCK),)
    add_kernel[grid](x=x, y=y, out=out, size=size, BLOCK=_BLOCK, **_CHAINED)
    return out


@dataclass(frozen=True)
class ChainRoute(Route):
    """Chained launches of any kernel. The trial uses the simplest one, `add_kernel`."""

    name = "chained launches"

    def why_not(self) -> str | None:
        if not chip_of(self.device).chains_launches:
            return "they need a GPU of compute capability 9.0"
        return None

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Each sum reads the last, so that a kernel that does not wait gives another result."""
        for size in (8 * _BLOCK, 512 * _BLOCK + 16):
            terms = scratch.normal(9, size // 16, 16).unbind()
            yield self._case(terms)

    def _case(self, terms: tuple[Tensor, ...]) -> Case:
        return Case(
            fast=lambda: [reduce(_chained_add, terms)],
            twin=lambda: [reduce(torch.add, terms)],
        )


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    """Wait until the kernel ahead of this one has ended, and let the next one start."""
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
    """Write `x + y` to `out`.

    The grid is (blocks of elements,). One program adds `BLOCK` elements.
    """
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(CHAINED)
    is_inside = offsets < size
    x_block = tl.load(x + offsets, mask=is_inside)
    y_block = tl.load(y + offsets, mask=is_inside)
    tl.store(out + offsets, x_block + y_block, mask=is_inside)
