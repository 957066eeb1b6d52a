"""The tuned twin of an RMS norm's `forward`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....kernels.cpu import rms_norm
from ....parallel.layers.replicas import sums_gradients
from ....parallel.layers.watchers import is_library_code
from ...architectures.families import Family
from ...compat import HFModule
from ..blocks import Piecewise


@dataclass(eq=False)
class TunedNorm:
    """In inference it takes one call, where transformers' code takes eight."""

    norm: HFModule
    offset: float
    original_forward: Callable[[Tensor], Tensor]
    piecewise: Piecewise  # the original keeps a float32 copy of its input

    def __call__(self, x: Tensor) -> Tensor:
        norm = self.norm
        weight = norm.weight
        if norm.training or torch.is_grad_enabled() or weight.dtype != x.dtype:
            return self.piecewise(self.original_forward, x)
        if self.offset:
            factor = self.offset + weight.float()  # in float32, where the sum loses nothing
            return F.rms_norm(x.float(), weight.shape, factor, norm.eps).to(x.dtype)
        return rms_norm(x, weight, norm.variance_epsilon)


def tune_norm(norm: nn.Module, family: Family, layer: nn.Module | None = None) -> None:
    """Give a norm the tuned `forward`, if it has the code that its family describes."""
    if family.norm_offset is None:
        return
    epsilon_name = "eps" if family.norm_offset else "variance_epsilon"
    # A `forward` that sums the gradients stays outermost, and calls the one that we replace.
    holder: Any = norm.forward if sums_gradients(norm) else norm
    is_own_code = getattr(holder.forward, "__func__", None) is type(norm).forward
    if is_own_code and is_library_code(holder.forward) and hasattr(norm, epsilon_name):
        holder.forward = TunedNorm(norm, family.norm_offset, holder.forward, Piecewise(layer))
