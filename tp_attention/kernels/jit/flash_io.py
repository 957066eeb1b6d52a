"""How the flash kernels read and write tiles of a (B, H, length, D) tensor.

A tile is a run of tokens of one head, with all their channels. Beyond the tensor's ends it reads as
zeros, and nothing is written. In every flash kernel, the grid's last axis is the row of the batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..chip import chip_of
from . import dot_size, empty_by_token
from .flash_tiles import uses_descriptors

_ALIGNMENT_BYTES = 16
_ALIGNMENT_ELEMENTS = 8  # the same, in a 16-bit dtype


class StridedTiles(NamedTuple):
    """What a descriptor says, for chips whose tiles are read through pointers."""

    base: Tensor
    row_stride: int
    head_stride: int
    token_stride: int
    head_size: tl.constexpr
    tokens: tl.constexpr  # of a tile
    width: tl.constexpr  # of a tile: the head size, rounded up to a power of two


def as_tiles(x: Tensor, tile_tokens: int) -> TensorDescriptor | StridedTiles:
    """Describe `x` as a kernel's argument, for `load_tile` and `store_tile`.

    A tensor that is not aligned is copied, so results must come from `empty_by_token`.
    """
    head_size = x.shape[3]
    if not _is_aligned(x):
        x = empty_by_token(x, head_size).copy_(x)
    tile_width = dot_size(head_size)
    if uses_descriptors(chip_of(x.device)):
        return TensorDescriptor.from_tensor(x, [1, 1, tile_tokens, tile_width])
    row_stride, head_stride, token_stride, _ = x.stride()
    return StridedTiles(
        base=x,
        row_stride=row_stride,
        head_stride=head_stride,
        token_stride=token_stride,
        head_size=tl.constexpr(head_size),
        tokens=tl.constexpr(tile_tokens),
        width=tl.constexpr(tile_width),
    )


def _is_aligned(x: Tensor) -> bool:
    """Whether each vector is contiguous, starts at an aligned address, and is not broadcast."""
    *outer_strides, channel_stride = x.stride()
    if channel_stride != 1 or x.data_ptr() % _ALIGNMENT_BYTES != 0:
        return False
    return all(stride != 0 and stride % _ALIGNMENT_ELEMENTS == 0 for stride in outer_strides)


@triton.jit
def load_tile(x: tl.tensor, head: int, first_token: int, length: int) -> tl.tensor:
    """Read a tile, (tokens, width), from one head of this program's row."""
    if isinstance(x, tl.tensor_descriptor):
        block = x.load([tl.program_id(2), head, first_token, 0])
        tile = block.reshape(block.shape[2], block.shape[3])
    else:
        pointers, is_inside = _tile_pointers(x, head, first_token, length)
        tile = tl.load(pointers, mask=is_inside, other=0.0)
    return tile


@triton.jit
def store_tile(x: tl.tensor, first_token: int, length: int, tile: tl.tensor) -> None:
    """Write a tile, (tokens, width), to this program's own head of its row."""
    if isinstance(x, tl.tensor_descriptor):
        block = tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
        x.store([tl.program_id(2), tl.program_id(1), first_token, 0], block)
    else:
        pointers, is_inside = _tile_pointers(x, tl.program_id(1), first_token, length)
        tl.store(pointers, tile, mask=is_inside)


@triton.jit
def _tile_pointers(x: StridedTiles, head: tl.tensor, first_token: tl.tensor, length: int) -> tuple:
    """Return the pointers to a tile's elements, and which of them are inside `x`."""
    tokens = tl.arange(0, x.tokens)[:, None]
    channels = tl.arange(0, x.width)[None, :]
    corner = x.base + tl.program_id(2).to(tl.int64) * x.row_stride
    corner += head.to(tl.int64) * x.head_stride
    corner += first_token.to(tl.int64) * x.token_stride
    pointers = corner + (tokens * x.token_stride + channels)
    is_inside = (tokens < length - first_token) & (channels < x.head_size)
    return pointers, is_inside
