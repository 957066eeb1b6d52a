"""Tensors in files, which are joined and dequantised only as far as a slice of them is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Index = tuple[slice, ...]  # with a start and a stop, for every dimension

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_RUN = 32  # numbers that share a scale
_EXPONENT_BIAS = 127.0  # of a scale that is stored as a byte


class Lazy(Protocol):
    """What safetensors' `get_slice` returns, as far as we use it."""

    def get_shape(self) -> list[int]: ...

    def __getitem__(self, index: Index, /) -> Tensor: ...


@dataclass
class Stacked:
    """`torch.stack` of the parts, such as experts."""

    parts: Sequence[Lazy]

    def get_shape(self) -> list[int]:
        return [len(self.parts), *self.parts[0].get_shape()]

    def __getitem__(self, index: Index) -> Tensor:
        return torch.stack([part[index[1:]] for part in self.parts[index[0]]])


@dataclass
class Joined:
    """`torch.cat` of the parts along `dim`."""

    parts: Sequence[Lazy]
    dim: int

    def get_shape(self) -> list[int]:
        shape = self.parts[0].get_shape()
        shape[self.dim] = sum(part.get_shape()[self.dim] for part in self.parts)
        return shape

    def __getitem__(self, index: Index) -> Tensor:
        wanted = index[self.dim]
        pieces = []
        offset = 0
        for part in self.parts:
            size = part.get_shape()[self.dim]
            start = max(0, wanted.start - offset)
            stop = min(size, wanted.stop - offset)
            if start < stop:
                pieces.append(part[_replaced(index, self.dim, slice(start, stop))])
            offset += size
        return torch.cat(pieces, self.dim)


@dataclass
class Narrowed:
    """The `part` of `whole` along `dim`."""

    whole: Lazy
    dim: int
    part: range

    def get_shape(self) -> list[int]:
        shape = self.whole.get_shape()
        shape[self.dim] = len(self.part)
        return shape

    def __getitem__(self, index: Index) -> Tensor:
        wanted = self.part[index[self.dim]]
        return self.whole[_replaced(index, self.dim, slice(wanted.start, wanted.stop))]


@dataclass
class Transposed:
    """`whole` with two dimensions swapped."""

    whole: Lazy
    first: int
    second: int

    def get_shape(self) -> list[int]:
        return self._swapped(self.whole.get_shape())

    def __getitem__(self, index: Index) -> Tensor:
        return self.whole[tuple(self._swapped(index))].transpose(self.first, self.second)

    def _swapped(self, items: Sequence) -> list:
        swapped = list(items)
        swapped[self.first] = items[self.second]
        swapped[self.second] = items[self.first]
        return swapped


@dataclass
class BlockFp8:
    """FP8 values with a factor for each block of the last two dimensions."""

    values: Lazy
    factors: Lazy
    block: Sequence[int]  # rows and columns

    def get_shape(self) -> list[int]:
        return self.values.get_shape()

    def __getitem__(self, index: Index) -> Tensor:
        row_blocks = _blocks_around(index[-2], self.block[0])
        column_blocks = _blocks_around(index[-1], self.block[1])
        factors = self.factors[*index[:-2], row_blocks, column_blocks]
        if factors.dtype == torch.uint8:
            factors = torch.exp2(factors - _EXPONENT_BIAS)
        factors = factors.float()
        # Repeat each block's factor for its elements.
        for dim, size in zip((-2, -1), self.block, strict=True):
            elements = torch.arange(index[dim].start, index[dim].stop, device="cpu")
            factors = factors.index_select(dim, elements // size - index[dim].start // size)
        return self.values[index].float().mul_(factors)


@dataclass
class Mxfp4:
    """Runs of 32 four-bit numbers along the last dimension, each run with a power of two."""

    blocks: Lazy  # (..., runs, 16), with two numbers in a byte and the low half first
    scales: Lazy  # (..., runs)

    def get_shape(self) -> list[int]:
        *shape, runs = self.scales.get_shape()
        return [*shape, runs * _FP4_RUN]

    def __getitem__(self, index: Index) -> Tensor:
        wanted = index[-1]
        runs = (*index[:-1], _blocks_around(wanted, _FP4_RUN))
        signed = [*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)]
        numbers = torch.tensor(signed, dtype=torch.bfloat16, device="cpu")  # which is exact
        pair_of_byte = torch.cartesian_prod(numbers, numbers).flip(1)  # (256, 2)

        packed = self.blocks[*runs, slice(0, _FP4_RUN // 2)]
        values = pair_of_byte[packed.int()].flatten(-2)  # (..., runs, 32)
        scales = torch.exp2(self.scales[runs] - _EXPONENT_BIAS)
        values = values.mul_(scales[..., None]).flatten(-2)
        skipped = wanted.start % _FP4_RUN
        return values[..., skipped : skipped + wanted.stop - wanted.start]


def _replaced(index: Index, dim: int, part: slice) -> Index:
    changed = list(index)
    changed[dim] = part
    return tuple(changed)


def _blocks_around(elements: slice, size: int) -> slice:
    return slice(elements.start // size, math.ceil(elements.stop / size))
