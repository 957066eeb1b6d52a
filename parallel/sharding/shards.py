"""The one description of sharding, from which loading, gathering, saving and norms all derive."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..communication.collectives import pad_to
from ..communication.group import Group
from ..communication.mesh import Mesh
from ..training.guards.repeats import Origin
from ..training.guards.unsavable import UnsavableShard, as_plain, may_write_shards, refuse_shards
from ..training.guards.wrappers import check_deepspeed
from .heads import split_evenly, widened

Layer = TypeVar("Layer")

# Optimizers and clipping are given bare tensors. Only this set leads from those back to the layers
# that describe them.
LIVE_LAYERS: "weakref.WeakSet[Sharded]" = weakref.WeakSet()


class Sliceable(Protocol):
    """A whole tensor, in memory or in a file."""

    def __getitem__(self, index: tuple[slice, ...], /) -> Tensor: ...


Section = tuple[range, ...]  # Each TP rank's range of one dimension of a whole tensor.


@dataclass(frozen=True)
class Shard:
    """How one parameter is split among the TP ranks.

    Two ranks hold either copies of one share, or nothing in common. The lowest rank with a share
    owns it: it alone counts the share in a norm and saves it.

    Attributes:
        shape: The shape of the whole parameter.
        dim: The dimension that is split.
        sections: A rank's share is its range of each section, end to end. Most parameters have one
            section. A fused one has several, such as for q, k and v.
        rank: This process's TP rank.
    """

    shape: tuple[int, ...]
    dim: int
    sections: tuple[Section, ...]
    rank: int

    @property
    def slices(self) -> Section:
        """Each TP rank's range, of a parameter that has one section."""
        (section,) = self.sections
        return section

    @property
    def own(self) -> range:
        """This rank's range, of a parameter that has one section."""
        return self.slices[self.rank]

    @property
    def is_whole(self) -> bool:
        """Whether every rank holds all of the parameter."""
        return self.ranges_of(0) == self.ranges_of(-1)

    @property
    def is_owner(self) -> bool:
        return self.rank == 0 or self.ranges_of(self.rank - 1) != self.ranges_of(self.rank)

    @property
    def ranges(self) -> list[range]:
        """Where this rank's share lies along `dim` of the whole."""
        return self.ranges_of(self.rank)

    def ranges_of(self, rank: int) -> list[range]:
        return [section[rank] for section in self.sections]

    def shape_of(self, rank: int) -> tuple[int, ...]:
        """Return the shape of that rank's share."""
        shape = list(self.shape)
        shape[self.dim] = sum(len(own) for own in self.ranges_of(rank))
        return tuple(shape)

    def take(self, whole: Sliceable, start: int = 0) -> Tensor:
        """Read this rank's share, and no more, where the parameter begins at row `start`."""
        parts = []
        for own in self.ranges:
            index = [slice(0, size) for size in self.shape]
            index[self.dim] = slice(own.start, own.stop)
            index[0] = slice(start + index[0].start, start + index[0].stop)
            parts.append(whole[tuple(index)])
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts, self.dim)

    def join(self, shares: Sequence[Tensor]) -> Tensor:
        """Put the whole together, as a new tensor, from every rank's share."""
        parts: dict[int, Tensor] = {}  # by where they begin
        for rank, share in enumerate(shares):
            start = 0
            for own in self.ranges_of(rank):
                if len(own) > 0:
                    parts.setdefault(own.start, share.narrow(self.dim, start, len(own)))
                start += len(own)
        return torch.cat([parts[start] for start in sorted(parts)], self.dim)

    def gather(self, share: Tensor, group: Group) -> Tensor:
        """Gather the whole from the ranks' shares. Every rank must call it."""
        longest = max(self.shape_of(rank)[self.dim] for rank in range(group.size))
        return self.join(group.all_gather(pad_to(share, self.dim, longest)).unbind())


def repeated(section: Section, count: int) -> tuple[Section, ...]:
    """Return `count` sections like this one, end to end."""
    size = section[-1].stop
    return tuple(shifted(section, index * size) for index in range(count))


def shifted(section: Section, offset: int) -> Section:
    return tuple(range(own.start + offset, own.stop + offset) for own in section)


class Sharded(nn.Module):
    """A module that is built whole, and can then keep one rank's share of its parameters.

    The description lives here and not on the parameters, since FSDP2, `.to()` and deepcopy replace
    those. The defaults stand in the class, because `convert` runs no constructor.

    Attributes:
        mesh: The mesh that the module is sharded over.
        shards: How each parameter is split, by name. Any others are whole on every rank. The dict
            is replaced, and never changed.
        holders: The ranks that hold the same slice as this one.
        sequence_parallel: Whether each rank has only a part of the tokens outside the module.
        zero_if_missing: The parameters that stored weights may lack, as a layer without a bias
            does.
        origin: What the shards were when they were last taken from whole weights. Only a module
            that has been sharded has it.
        is_under_deepspeed: Whether a DeepSpeed engine has taken the module.
    """

    mesh: Mesh = Mesh()
    shards: dict[str, Shard] = {}  # noqa: RUF012
    holders: Group = Group()
    sequence_parallel: bool = False
    zero_if_missing: tuple[str, ...] = ()
    origin: Origin
    is_under_deepspeed: bool = False

    def shard(self, mesh: Mesh) -> None:
        """Keep this rank's share of the parameters, in place. Every rank must call it."""
        raise NotImplementedError

    def full_shape(self, name: str) -> tuple[int, ...]:
        """Return the whole shape of the parameter `name`, which is about to be sharded."""
        return tuple(getattr(self, name).shape)

    def shard_parameters(
        self,
        mesh: Mesh,
        dims: dict[str, int],
        slices: tuple[range, ...] | None = None,
        sections: Mapping[str, int] = {},
        widths: Mapping[str, int] = {},
    ) -> None:
        """Keep this rank's share of the named parameters. Every rank must call it.

        Args:
            mesh: The mesh over whose TP ranks they are split.
            dims: For each parameter, the dimension to split. One that is None is skipped.
            slices: Each TP rank's range of items. The default splits the first parameter evenly.
            sections: For some parameters, the number of equal sections that are split alike.
            widths: For some parameters, the number of elements that each item has.
        """
        shards = {}
        for name, dim in dims.items():
            parameter = getattr(self, name)
            if parameter is None:
                continue
            shape = self.full_shape(name)
            if slices is None:
                slices = self._even_slices(shape[dim], mesh.tp_size)
            section = widened(slices, widths.get(name, 1))
            shards[name] = Shard(shape, dim, repeated(section, sections.get(name, 1)), mesh.tp_rank)

        assert slices is not None
        self.holders = mesh.holders_of(slices)
        self.keep_shares(mesh, shards)

    def keep_shares(self, mesh: Mesh, shards: Mapping[str, Shard]) -> None:
        """Keep this rank's share of the parameters that `shards` describes, by their names."""
        for name, shard in shards.items():
            parameter = getattr(self, name)
            is_still_whole = parameter.shape == shard.shape  # A tied one may be sharded already.
            if is_still_whole and shard.shape_of(shard.rank) != shard.shape:
                parameter.data = shard.take(parameter.data).contiguous().clone()
                parameter.grad = None
        self.mesh = mesh
        self.shards = {**self.shards, **shards}
        self.origin = Origin()
        self.note_origin()
        self._add_to_live_layers()

    def _even_slices(self, features: int, tp_size: int) -> tuple[range, ...]:
        if features < tp_size:
            raise ValueError(
                f"{self} has {features} features to split, fewer than the {tp_size} ranks"
            )
        return split_evenly(features, tp_size)

    def copy_share(self, whole: nn.Module) -> None:
        """Copy in this rank's share of the parameters of the same layer, unsharded."""
        for name, parameter in whole.named_parameters():
            share: Tensor = parameter
            if name in self.shards:
                share = self.shards[name].take(parameter)
            getattr(self, name).data.copy_(share)

    def note_origin(self) -> None:
        """Record that the shards, as they are now, are the parts of whole weights."""
        if self.mesh.tp.is_local:
            return
        for name in self.shards:
            self.origin.note(name, getattr(self, name))

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Apply `fn` to every submodule, as `nn.Module.apply` does. Every rank must call it.

        `fn` sees whole weights, so an initialiser draws what it does on one device.

        Args:
            fn: A function that takes a module, and may change its parameters.

        Returns:
            This module.
        """
        for child in self.children():
            child.apply(fn)
        with ExitStack() as stack:
            for layer in self.modules():
                if isinstance(layer, Sharded) and not layer.mesh.tp.is_local:
                    stack.enter_context(layer._made_whole())
            fn(self)
        return self

    @contextmanager
    def _made_whole(self) -> Iterator[None]:
        """Gather the sharded parameters, and afterwards keep this rank's share of their values."""
        shards = self.shards
        parameters = {}
        for name, shard in shards.items():
            if getattr(self, name).shape != shard.shape:  # A tied one may be whole already.
                parameters[name] = getattr(self, name)
        if not all(_has_values(parameter) for parameter in parameters.values()):
            yield
            return

        old_shares = {name: parameter.data for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            parameter.data = shards[name].gather(old_shares[name], self.mesh.tp)
        self.shards = {}
        try:
            yield
        finally:
            self.shards = shards
            for name, old in old_shares.items():
                parameter = getattr(self, name)  # It may have been replaced.
                new = shards[name].take(parameter.data)
                if new.dtype == old.dtype and new.device == old.device:
                    # Keep the old storage, which may be a part of a block's buffer.
                    parameter.data = old.copy_(new)
                else:
                    parameter.data = new.clone()
            self.note_origin()

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """Check DeepSpeed's groups. DeepSpeed calls this just before it broadcasts the weights."""
        check_deepspeed(self.mesh)
        self.is_under_deepspeed = True

    def _add_to_live_layers(self) -> None:
        if not self.mesh.cp_tp.is_local:
            LIVE_LAYERS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._add_to_live_layers()  # This is how a copy of the module is made.

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars or may_write_shards():
            return
        for name, shard in self.shards.items():
            if shard.is_whole:
                continue
            share = destination[prefix + name]
            if isinstance(share, DTensor):  # It would lose the mark on its way to a file.
                refuse_shards()
            destination[prefix + name] = share.as_subclass(UnsavableShard)

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in self.shards:
            share = state_dict.get(prefix + name)
            if isinstance(share, UnsavableShard):
                # With `assign=True` this tensor becomes the parameter.
                state_dict[prefix + name] = as_plain(share)
        if prefix + "weight" in state_dict:
            for name in self.zero_if_missing:
                state_dict.setdefault(prefix + name, torch.zeros_like(getattr(self, name)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _has_values(parameter: Tensor) -> bool:
    """Return False where FSDP2 or ZeRO-3 keeps the parameter's values, or nobody does."""
    return not isinstance(parameter, DTensor) and not parameter.is_meta and parameter.numel() > 0


def convert(module: object, cls: type[Layer]) -> Layer:
    """Turn a stock layer into our subclass of it, in place. Its parameters, ties and hooks stay."""
    module.__class__ = cls
    return cast(Layer, module)
