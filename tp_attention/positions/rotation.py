"""RoPE's tables for some positions, and two ways to apply them: a kernel, and its plain twin."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import trial
from ..kernels.chip import chip_of, why_no_triton
from ..kernels.route import Case, Route, Scratch, with_gradients


class Rotation(NamedTuple):
    """Rotates the first channels of a tensor of (B, H, Q, D) when it is called.

    Each channel in the first half of those is paired with the same channel in the second half.
    """

    cos: Tensor  # (B or 1, 1, Q, rotated channels)
    sin: Tensor  # of the same shape, with its first half negated

    @classmethod
    def at(
        cls, positions: Tensor, frequencies: Tensor, dtype: torch.dtype, factor: float = 1.0
    ) -> "Rotation":
        """Make the tables for `positions` (B or 1, Q), multiplied by `factor`."""
        # This is no matmul, since autocast would narrow that.
        angles = positions[:, None, :, None] * frequencies
        cos = angles.cos() * factor
        sin = angles.sin() * factor
        return cls(torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype))

    def __call__(self, x: Tensor) -> Tensor:
        if self._fits_kernel(x):
            route = RotaryRoute(x.device, x.dtype, x.shape[3], self.cos.shape[3])
            if trial.passes(route):
                return self.by_kernel(x)
        return self.by_twin(x)

    def by_kernel(self, x: Tensor) -> Tensor:
        """Rotate x with our Triton kernel."""
        from ..kernels.jit.rotary import rotate

        return rotate(x, self.cos, self.sin)

    def by_twin(self, x: Tensor) -> Tensor:
        """Rotate x with PyTorch's public operations."""
        width = self.cos.shape[-1]
        if width < x.shape[-1]:
            return torch.cat([self.by_twin(x[..., :width]), x[..., width:]], -1)
        scaled = x * self.cos
        # Unlike `roll`, `flip` keeps the projection's memory layout. That saves copies around SDPA.
        halves_swapped = torch.unflatten(x, -1, (2, -1)).flip(-2).flatten(-2)
        return torch.addcmul(scaled, halves_swapped, self.sin)

    def _fits_kernel(self, x: Tensor) -> bool:
        """Whether the kernel can take x.

        It broadcasts only over rows and heads, promotes no dtype, and gives the tables no gradient.
        """
        if not chip_of(x.device).runs_triton or trial.is_traced():
            return False
        if type(x) is not Tensor or x.ndim != 4 or x.numel() == 0:
            return False
        cos = self.cos
        fits_shape = cos.shape[2] == x.shape[2] and len(cos) in (1, len(x))
        is_alike = cos.dtype == x.dtype and cos.device == x.device
        return fits_shape and is_alike and not cos.requires_grad


def scratch_rotation(scratch: Scratch, rows: int, tokens: int, channels: int) -> Rotation:
    """Make tables of random angles, for a trial."""
    angles = scratch.normal(rows, 1, tokens, channels // 2)
    cos = angles.cos()
    sin = angles.sin()
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


@dataclass(frozen=True)
class RotaryRoute(Route):
    """One kind of call of the rotary kernel, and the cases on which it is tried."""

    name = "the rotary kernel"

    head_size: int
    rotated: int  # channels

    def why_not(self) -> str | None:
        return why_no_triton(self.device, self.dtype)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        heads = 11  # the kernel's tiles are of 8 heads of one token
        tokens = scratch.tokens // 2
        by_row = scratch_rotation(scratch, 2, tokens, self.rotated)
        x = scratch.heads(2, heads, tokens, self.head_size)
        gradient = scratch.heads(2, heads, tokens, self.head_size)
        run = partial(with_gradients, inputs=[x], for_result=gradient)
        yield Case(partial(run, by_row.by_kernel), partial(run, by_row.by_twin))

        shared = scratch_rotation(scratch, 1, 3, self.rotated)
        short = x[:, :, :3]
        yield Case(lambda: [shared.by_kernel(short)], lambda: [shared.by_twin(short)])
