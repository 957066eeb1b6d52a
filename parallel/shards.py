"""The one description of sharding, from which loading, gathering, saving and norms all derive."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TypeVar, cast

from torch import Tensor, nn

from .group import Group
from .heads import split_evenly
from .mesh import Mesh
from .wrappers import check_deepspeed, watch_for_wrappers

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Shard:
    """How one parameter is cut. Ranks with equal slices hold copies, and the lowest of them owns the slice."""

    shape: tuple[int, ...]  # of the whole
    dim: int
    slices: tuple[range, ...]  # by TP rank
    rank: int

    @property
    def own(self) -> range:
        return self.slices[self.rank]

    @property
    def is_owner(self) -> bool:
        return self.slices.index(self.own) == self.rank

    @cached_property
    def index(self) -> tuple[slice, ...]:
        """Picks this rank's slice from the whole."""
        return (slice(None),) * self.dim + (slice(self.own.start, self.own.stop),)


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

    def cut(self, mesh: Mesh, dims: dict[str, int], slices: tuple[range, ...] | None = None) -> None:
        """Cut each named parameter along its dimension, into `slices` or else evenly."""
        if not mesh.tp.is_silent:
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
            shards[name] = shard = Shard(shape, dim, slices, mesh.tp_rank)
            if parameter.shape == shape and len(shard.own) < shape[dim]:  # a tied one may be cut already
                parameter.data, parameter.grad = parameter.data[shard.index].contiguous().clone(), None
        assert slices is not None
        copies = [list(ranks) for _, ranks in groupby(range(mesh.tp_size), slices.__getitem__)]
        self.mesh, self.shards = mesh, shards
        self.holders = mesh.subgroup(copies) if len(copies) < mesh.tp_size else Group()

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """DeepSpeed calls this on any module that has it, just before it broadcasts the weights."""
        check_deepspeed(self.mesh)

    def full_shape(self, name: str) -> tuple[int, ...]:
        return tuple(getattr(self, name).shape)

    def copy_share(self, whole: nn.Module) -> None:
        """Take this rank's share of the same layer's unsharded parameters."""
        for name, value in whole.named_parameters():
            share: Tensor = value[self.shards[name].index] if name in self.shards else value
            getattr(self, name).data.copy_(share)


def convert(module: object, cls: type[Kind]) -> Kind:
    """Turn a stock layer into our subclass of it, in place: its parameters, ties and hooks stay."""
    module.__class__ = cls
    return cast(Kind, module)
