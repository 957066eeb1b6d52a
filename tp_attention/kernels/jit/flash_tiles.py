"""The tile sizes of the flash kernels for each chip.

They are large ones that leave room in shared memory and hardly spill registers. They were found by
compiling ahead of time, and have not been tuned for speed.
"""

from typing import Literal, NamedTuple

from ..chip import Chip

KernelName = Literal["forward", "grad_q", "grad_kv"]


class Tile(NamedTuple):
    """A program owns a block of queries and walks over the keys in steps, or the other way."""

    block: int  # the tokens that a program owns
    step: int  # the tokens of the other side that it takes at a time
    stages: int  # how many steps are on their way through shared memory
    warps: int = 8


# By kernel, and by the widest head that the tile serves.
_LARGE = {
    "forward": {64: Tile(128, 128, 3), 128: Tile(128, 64, 3), 256: Tile(128, 32, 3)},
    "grad_q": {64: Tile(128, 64, 3), 128: Tile(128, 64, 3), 256: Tile(64, 32, 2)},
    "grad_kv": {64: Tile(128, 32, 3), 128: Tile(128, 32, 2), 256: Tile(64, 16, 2)},
}
_SMALL = {
    "forward": {64: Tile(128, 64, 3), 128: Tile(128, 32, 3), 256: Tile(64, 32, 2)},
    "grad_q": {64: Tile(128, 64, 3), 128: Tile(128, 32, 2), 256: Tile(64, 16, 2)},
    "grad_kv": {64: Tile(128, 32, 3), 128: Tile(64, 32, 2), 256: Tile(32, 16, 2)},
}


def uses_descriptors(chip: Chip) -> bool:
    """Whether tiles travel by descriptor, through the Tensor Memory Accelerator.

    Before sm_90 Triton would read those two bytes at a time, and on sm_120 it spills registers for
    them.
    """
    return chip.capability[0] in (9, 10)


def tile_for(chip: Chip, kernel: KernelName, head_size: int) -> Tile:
    """Look up the tile of a kernel, for heads of up to 256 channels."""
    table = _LARGE if uses_descriptors(chip) else _SMALL
    tiles = table[kernel]
    widest_head = min(size for size in tiles if size >= head_size)
    return tiles[widest_head]
