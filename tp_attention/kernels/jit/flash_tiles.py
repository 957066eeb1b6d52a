"""The tiles of `flash.py` for each chip: large ones that leave room in shared memory and hardly spill registers.

They were found by compiling ahead of time, and have not been tuned for speed.
"""

from typing import NamedTuple

from ..chip import Chip


class Tile(NamedTuple):
    block: int  # the tokens that a program owns
    step: int  # those of the other side that it takes at a time
    stages: int  # how many steps are on their way through shared memory
    warps: int = 8


# By kernel, and by the widest head.
_LARGE = {
    "forward": {64: Tile(128, 128, 3), 128: Tile(128, 64, 3), 256: Tile(128, 32, 3)},
    "queries": {64: Tile(128, 64, 3), 128: Tile(128, 64, 3), 256: Tile(64, 32, 2)},
    "keys": {64: Tile(128, 32, 3), 128: Tile(128, 32, 2), 256: Tile(64, 16, 2)},
}
_SMALL = {
    "forward": {64: Tile(128, 64, 3), 128: Tile(128, 32, 3), 256: Tile(64, 32, 2)},
    "queries": {64: Tile(128, 64, 3), 128: Tile(128, 32, 2), 256: Tile(64, 16, 2)},
    "keys": {64: Tile(128, 32, 3), 128: Tile(64, 32, 2), 256: Tile(32, 16, 2)},
}


def uses_copy_engine(chip: Chip) -> bool:
    """Whether tiles travel by descriptor, through the Tensor Memory Accelerator.

    Before sm_90 Triton would read those two bytes at a time, and on sm_120 it spills registers for them.
    """
    return chip.capability[0] in (9, 10)


def tile_for(chip: Chip, kernel: str, head_size: int) -> Tile:
    tiles = (_LARGE if uses_copy_engine(chip) else _SMALL)[kernel]
    return next(tile for widest, tile in tiles.items() if head_size <= widest)
