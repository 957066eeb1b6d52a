"""The tables of RoPE for some positions, and the two ways to apply them: a kernel, and its plain twin."""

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
    """Half-split rotation of the first channels of (B, H, Q, D). The first half of `sin` is negated."""

    cos: Tensor  # (B or 1, 1, Q, rotated channels)
    sin: Tensor

    @classmethod
    def at(
        cls, positions: Tensor, frequencies: Tensor, dtype: torch.dtype, factor: float = 1.0
    ) -> "Rotation":
        angles = positions[:, None, :, None] * frequencies  # no matmul, which autocast would narrow
        cos, sin = angles.cos() * factor, angles.sin() * factor
        return cls(torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype))

    def __call__(self, x: Tensor) -> Tensor:
        if self._fits_kernel(x) and trial.admits(
            RotaryRoute(x.device, x.dtype, x.shape[3], self.cos.shape[3])
        ):
            return self.by_kernel(x)
        return self.by_twin(x)

    def by_kernel(self, x: Tensor) -> Tensor:
        from ..kernels.jit.rotary import rotate

        return rotate(x, self.cos, self.sin)

    def by_twin(self, x: Tensor) -> Tensor:
        width = self.cos.shape[-1]
        if width < x.shape[-1]:
            return torch.cat([self.by_twin(x[..., :width]), x[..., width:]], -1)
        # Flipping, unlike `roll`, keeps the projection's memory layout, which saves copies around SDPA.
        return torch.addcmul(
            x * self.cos, torch.unflatten(x, -1, (2, -1)).flip(-2).flatten(-2), self.sin
        )

    def _fits_kernel(self, x: Tensor) -> bool:
        """The kernel broadcasts only over rows and heads, promotes nothing, and gives the tables no gradient."""
        if not chip_of(x.device).runs_triton or trial.is_traced():
            return False
        if type(x) is not Tensor or x.ndim != 4 or x.numel() == 0:
            return False
        cos = self.cos
        is_alike = (cos.shape[2], cos.dtype, cos.device) == (x.shape[2], x.dtype, x.device)
        return is_alike and len(cos) in (1, len(x)) and not cos.requires_grad


def scratch_rotation(scratch: Scratch, rows: int, tokens: int, channels: int) -> Rotation:
    angles = scratch.normal(rows, 1, tokens, channels // 2)
    return Rotation(angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], 3))


@dataclass(frozen=True)
class RotaryRoute(Route):
    name = "the rotary kernel"

    head_size: int
    rotated: int  # channels

    def why_not(self) -> str | None:
        return why_no_triton(self.device, self.dtype)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """The kernel's tiles are of 8 heads of one token."""
        tokens = scratch.tokens // 2
        by_row = scratch_rotation(scratch, 2, tokens, self.rotated)
        x = scratch.heads(2, 11, tokens, self.head_size)
        run = partial(
            with_gradients, inputs=[x], for_result=scratch.heads(2, 11, tokens, self.head_size)
        )
        yield Case(partial(run, by_row.by_kernel), partial(run, by_row.by_twin))

        shared = scratch_rotation(scratch, 1, 3, self.rotated)
        yield Case(lambda: [shared.by_kernel(x[:, :, :3])], lambda: [shared.by_twin(x[:, :, :3])])
