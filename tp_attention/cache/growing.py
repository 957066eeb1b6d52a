"""Append to the plain tensors of `MultiHeadAttention`'s cache in amortised constant time.

The result is the front of a larger buffer, and carries the sole right to write the rest. Whatever
users make of it, by reordering or trimming, is a new tensor without that right, and is copied once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_MIN_SPARE_TOKENS = 16


class SpareRoom:
    """Remembers which buffer each cached tensor may grow into, for as long as that tensor lives."""

    def __init__(self) -> None:
        self._buffers = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple:
        """A copy starts empty, since only one owner may write to a buffer."""
        return SpareRoom, ()

    def append(self, old: Tensor | None, new: Tensor) -> Tensor:
        """Return the equal of `torch.cat([old, new], 2)`, for tensors of (B, H, length, D)."""
        if old is None:
            return new
        batch, heads, new_tokens, head_size = new.shape
        if old.ndim != 4 or old.shape[:2] != (batch, heads) or old.shape[3] != head_size:
            raise ValueError(
                f"kv_cache holds {tuple(old.shape)}; expected (batch, this rank's heads, ...) = "
                f"({batch}, {heads}, length, {head_size})"
            )
        if torch.compiler.is_compiling():
            return torch.cat([old, new], 2)

        length = old.shape[2] + new_tokens
        buffer = self._buffers.pop(old, None)
        starts_with_old = (
            buffer is not None
            and buffer.data_ptr() == old.data_ptr()
            and buffer.stride() == old.stride()
        )
        if not starts_with_old or buffer.shape[2] < length or buffer.dtype != new.dtype:
            capacity = length * 3 // 2 + _MIN_SPARE_TOKENS
            with torch.inference_mode(False):  # a later call may write to it outside that mode
                buffer = new.new_empty(batch, heads, capacity, head_size)
            buffer.data[:, :, : old.shape[2]] = old.detach()
        longer = _Append.apply(old, new, buffer)
        self._buffers[longer] = buffer
        return longer


class _Append(torch.autograd.Function):
    """Writes `new` into a `buffer` that starts with `old`. Its backward is that of `torch.cat`."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor, buffer: Tensor) -> Tensor:
        old_tokens = old.shape[2]
        new_tokens = new.shape[2]
        ctx.sizes = [old_tokens, new_tokens]
        # The write goes through `.data`, or autograd would think that the front, which earlier
        # steps saved, had changed.
        buffer.data.narrow(2, old_tokens, new_tokens).copy_(new)
        return buffer[:, :, : old_tokens + new_tokens].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_old, grad_new = gradient.split(ctx.sizes, 2)
        return grad_old, grad_new, None
