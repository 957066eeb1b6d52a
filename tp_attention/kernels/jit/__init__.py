"""The Triton kernels and their launches.

The files of this folder import Triton, so ask `chip.why_no_triton` before importing one.

The files of flash attention start with `flash`, and those of the decode kernel with `decode`. Begin
with `flash.py` or `decode.py`, which launch them. In a kernel, an argument in capitals is known at
compile time, and so is whether an argument is None: such branches cost nothing.
"""

import triton
from torch import Tensor

MIN_DOT_SIZE = 16  # the shortest side that `tl.dot` takes


def dot_size(channels: int) -> int:
    """Return the shortest side that holds that many channels and that `tl.dot` takes."""
    return max(MIN_DOT_SIZE, triton.next_power_of_2(channels))


def empty_by_token(like: Tensor, head_size: int) -> Tensor:
    """Allocate (B, H, length, head_size) with the heads of each token side by side in memory.

    That is the layout that a projection reads and writes. B, H and the length are those of `like`.
    """
    batch, heads, length, _ = like.shape
    token_stride = heads * head_size
    return like.new_empty_strided(
        size=(batch, heads, length, head_size),
        stride=(length * token_stride, head_size, token_stride, 1),
    )
