"""The one description of sharding, from which loading, gathering, saving and norms all derive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from .collectives import concatenate
from .group import Group
from .heads import split_evenly, widened
from .mesh import Mesh
from .wrappers import check_deepspeed, watch_for_wrappers

Kind = TypeVar("Kind")


class Sliceable(Protocol):
    """A whole tensor, or one in a file."""

    def __getitem__(self, index: tuple[slice, ...], /) -> Tensor: ...


@dataclass(frozen=True)
class Shard:
    """How one parameter is cut. Ranks with equal slices hold copies, and the lowest of them owns the slice."""

    shape: tuple[int, ...]  # of the whole
    dim: int
    slices: tuple[range, ...]  # by TP rank
    rank: int
    sections: int = 1  # equal ones along `dim`, such as an expert's gate and up; `slices` cut each of them

    @property
    def own(self) -> range:
        return self.slices[self.rank]

    @property
    def is_owner(self) -> bool:
        return self.slices.index(self.own) == self.rank

    @property
    def ranges(self) -> list[slice]:
        """Where this rank's share lies along `dim` of the whole."""
        starts = range(0, self.shape[self.dim], self.shape[self.dim] // self.sections)
        return [slice(start + self.own.start, start + self.own.stop) for start in starts]

    def take(self, whole: Sliceable, start: int = 0) -> Tensor:
        """Read this rank's share and no more, from a `whole` in which this parameter begins at row `start`."""
        index, parts = [slice(0, size) for size in self.shape], []
        for own in self.ranges:
            index[self.dim] = own
            parts.append(whole[slice(start + index[0].start, start + index[0].stop), *index[1:]])
        return torch.cat(parts, self.dim) if parts[1:] else parts[0]

    def join(self, shares: Sequence[Tensor]) -> Tensor:
        """The whole, from the shares of the ranks that own one."""
        sections = [share.unflatten(self.dim, (self.sections, -1)) for share in shares]
        return torch.cat(sections, self.dim + 1).flatten(self.dim, self.dim + 1)

    def gather(self, share: Tensor, group: Group) -> Tensor:
        sections = share.unflatten(self.dim, (self.sections, -1))
        return concatenate(sections, group, self.dim + 1, self.slices).flatten(self.dim, self.dim + 1)


class Sharded(nn.Module):
    """A module that is built whole and can then keep one rank's share.

    The description lives here and not on the parameters, since FSDP2, `.to()` and deepcopy replace those.
    """

    mesh: Mesh = Mesh()
    shards: dict[str, Shard] = {}  # noqa: RUF012 - by parameter name; replaced, never changed. Others are replicated.
    holders: Group = Group()  # the ranks with this rank's slice
    sequence_parallel: bool = False

    def shard(self, mesh: Mesh) -> None:
        """Keep this rank's share, in place. Every rank must call it."""
        raise NotImplementedError

    def cut(
        self,
        mesh: Mesh,
        dims: dict[str, int],
        slices: tuple[range, ...] | None = None,
        sections: Mapping[str, int] = {},
        widths: Mapping[str, int] = {},
    ) -> None:
        """Cut each named parameter along its dimension, into `slices` or else evenly.

        One may have several `sections` that are cut alike, or a `width` of several elements for each that they count.
        """
        if not mesh.cp_tp.is_silent:
            watch_for_wrappers()
        shards = {}
        for name, dim in dims.items():
            if (parameter := getattr(self, name)) is None:
                continue
            shape = self.full_shape(name)
            if slices is None:
                if shape[dim] < mesh.tp_size:
                    raise ValueError(f"{self} has {shape[dim]} features to split, fewer than the {mesh.tp_size} ranks")
                slices = split_evenly(shape[dim], mesh.tp_size)
            own = widened(slices, widths.get(name, 1))
            shards[name] = shard = Shard(shape, dim, own, mesh.tp_rank, sections.get(name, 1))
            if parameter.shape == shape and len(shard.own) * shard.sections < shape[dim]:  # a tied one may be cut
                parameter.data, parameter.grad = shard.take(parameter.data).contiguous().clone(), None
        assert slices is not None
        self.mesh, self.shards, self.holders = mesh, shards, mesh.holders_of(slices)

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """DeepSpeed calls this on any module that has it, just before it broadcasts the weights."""
        check_deepspeed(self.mesh)

    def full_shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self, name).shape)

    def copy_share(self, whole: nn.Module) -> None:
        """Take this rank's share of the same layer's unsharded parameters."""
        for name, value in whole.named_parameters():
            share: Tensor = self.shards[name].take(value) if name in self.shards else value
            getattr(self, name).data.copy_(share)


def convert(module: object, cls: type[Kind]) -> Kind:
    """Turn a stock layer into our subclass of it, in place: its parameters, ties and hooks stay."""
    module.__class__ = cls
    return cast(Kind, module)
