"""Append to the plain tensors of `MultiHeadAttention`'s cache in amortised constant time.

The result is the front of a larger buffer, and carries the sole right to write the rest. Whatever users make of it,
by reordering or trimming, is a new tensor without that right, and is copied once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class SpareRoom:
    def __init__(self) -> None:
        self._buffers = WeakIdKeyDictionary()  # by the tensor that may grow into it

    def __reduce__(self) -> tuple:
        return SpareRoom, ()

    def append(self, old: Tensor | None, new: Tensor) -> Tensor:
        """`torch.cat([old, new], 2)` for (B, H, length, D)."""
        if old is None:
            return new
        if old.ndim != 4 or old.shape[:2] != new.shape[:2] or old.shape[3] != new.shape[3]:
            expected = f"({new.shape[0]}, {new.shape[1]}, length, {new.shape[3]})"
            raise ValueError(
                f"kv_cache holds {tuple(old.shape)}; expected (batch, this rank's heads, ...) = {expected}"
            )
        if torch.compiler.is_compiling():
            return torch.cat([old, new], 2)
        length = old.shape[2] + new.shape[2]
        buffer = self._buffers.pop(old, None)
        usable = (
            buffer is not None
            and buffer.data_ptr() == old.data_ptr()
            and buffer.stride() == old.stride()
        )
        if not usable or buffer.shape[2] < length or buffer.dtype != new.dtype:
            with torch.inference_mode(False):
                buffer = new.new_empty(*new.shape[:2], length * 3 // 2 + 16, new.shape[3])
            buffer.data[:, :, : old.shape[2]] = old.detach()
        longer = _Append.apply(old, new, buffer)
        self._buffers[longer] = buffer
        return longer


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor, buffer: Tensor) -> Tensor:
        ctx.sizes = [old.shape[2], new.shape[2]]
        # Through `.data`, or autograd would think that the front, which earlier steps saved, had changed.
        buffer.data.narrow(2, *ctx.sizes).copy_(new)
        return buffer[:, :, : sum(ctx.sizes)].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *gradient.split(ctx.sizes, 2), None
