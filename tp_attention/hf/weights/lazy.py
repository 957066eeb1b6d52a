"""Tensors in files, joined and dequantised only as far as a slice of them is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Index = tuple[slice, ...]  # with a start and a stop, for every dimension
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_BLOCK = 32


class Lazy(Protocol):
    """As safetensors' slices."""

    def get_shape(self) -> list[int]: ...
    def __getitem__(self, index: Index, /) -> Tensor: ...


@dataclass
class Stacked:
    parts: Sequence[Lazy]

    def get_shape(self) -> list[int]:
        return [len(self.parts), *self.parts[0].get_shape()]

    def __getitem__(self, index: Index) -> Tensor:
        return torch.stack([part[index[1:]] for part in self.parts[index[0]]])


@dataclass
class Joined:
    parts: Sequence[Lazy]
    dim: int

    def get_shape(self) -> list[int]:
        shape = self.parts[0].get_shape()
        shape[self.dim] = sum(part.get_shape()[self.dim] for part in self.parts)
        return shape

    def __getitem__(self, index: Index) -> Tensor:
        pieces, start, own = [], 0, list(index)
        for part in self.parts:
            size = part.get_shape()[self.dim]
            own[self.dim] = at = slice(
                max(0, index[self.dim].start - start), min(size, index[self.dim].stop - start)
            )
            pieces += [part[tuple(own)]] if at.start < at.stop else []
            start += size
        return torch.cat(pieces, self.dim)


@dataclass
class Narrowed:
    whole: Lazy
    dim: int
    part: range

    def get_shape(self) -> list[int]:
        shape = self.whole.get_shape()
        shape[self.dim] = len(self.part)
        return shape

    def __getitem__(self, index: Index) -> Tensor:
        own, at = list(index), self.part[index[self.dim]]
        own[self.dim] = slice(at.start, at.stop)
        return self.whole[tuple(own)]


@dataclass
class Transposed:
    whole: Lazy
    first: int
    second: int

    def get_shape(self) -> list[int]:
        return self._swapped(self.whole.get_shape())

    def __getitem__(self, index: Index) -> Tensor:
        return self.whole[tuple(self._swapped(index))].transpose(self.first, self.second)

    def _swapped(self, items: Sequence) -> list:
        items = list(items)
        items[self.first], items[self.second] = items[self.second], items[self.first]
        return items


@dataclass
class BlockFp8:
    """Each block of the last two dimensions has a factor."""

    values: Lazy
    factors: Lazy
    block: Sequence[int]

    def get_shape(self) -> list[int]:
        return self.values.get_shape()

    def __getitem__(self, index: Index) -> Tensor:
        factors = self.factors[*index[:-2], *map(_blocks, index[-2:], self.block)]
        factors = torch.exp2(factors - 127.0) if factors.dtype == torch.uint8 else factors.float()
        for dim, size in zip((-2, -1), self.block, strict=True):
            own = torch.arange(index[dim].start, index[dim].stop, device="cpu")
            factors = factors.index_select(dim, own // size - index[dim].start // size)
        return self.values[index].float().mul_(factors)


@dataclass
class Mxfp4:
    """Runs of 32 along the last dimension: two numbers a byte, the low half first, and a power of two for the run."""

    blocks: Lazy  # (..., runs, 16)
    scales: Lazy  # (..., runs)

    def get_shape(self) -> list[int]:
        *shape, runs = self.scales.get_shape()
        return [*shape, runs * _FP4_BLOCK]

    def __getitem__(self, index: Index) -> Tensor:
        runs, skipped = (*index[:-1], _blocks(index[-1], _FP4_BLOCK)), index[-1].start % _FP4_BLOCK
        numbers = torch.tensor(
            [*_FP4, *(-x for x in _FP4)], dtype=torch.bfloat16, device="cpu"
        )  # which is exact
        pairs = torch.cartesian_prod(numbers, numbers).flip(1)  # by byte
        values = pairs[self.blocks[*runs, slice(0, _FP4_BLOCK // 2)].int()].flatten(-2)
        values = values.mul_(torch.exp2(self.scales[runs] - 127.0)[..., None]).flatten(-2)
        return values[..., skipped : skipped + index[-1].stop - index[-1].start]


def _blocks(elements: slice, size: int) -> slice:
    return slice(elements.start // size, -(-elements.stop // size))
