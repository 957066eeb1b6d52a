"""The one description of sharding, from which loading, gathering, saving and norms all derive."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..communication.collectives import concatenate
from ..communication.group import Group
from ..communication.mesh import Mesh
from ..training.guards.repeats import Origin
from ..training.guards.unsavable import UnsavableShard, may_write_shards, plain, refuse_shards
from ..training.guards.wrappers import check_deepspeed
from .heads import split_evenly, widened

Kind = TypeVar("Kind")

# Optimizers and clipping are given bare tensors. Only this leads from those back to the layers that describe them.
LIVE_LAYERS: "weakref.WeakSet[Sharded]" = weakref.WeakSet()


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
    sections: int = (
        1  # equal ones along `dim`, such as an expert's gate and up; `slices` cut each of them
    )

    @property
    def own(self) -> range:
        return self.slices[self.rank]

    @property
    def is_whole(self) -> bool:
        """Whether every rank holds all of it."""
        return self.slices[0] == self.slices[-1]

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
        return concatenate(sections, group, self.dim + 1, self.slices).flatten(
            self.dim, self.dim + 1
        )


class Sharded(nn.Module):
    """A module that is built whole and can then keep one rank's share.

    The description lives here and not on the parameters, since FSDP2, `.to()` and deepcopy replace those.
    """

    mesh: Mesh = Mesh()
    shards: dict[str, Shard] = {}  # noqa: RUF012 - by parameter name; replaced, never changed. Others are replicated.
    holders: Group = Group()  # the ranks with this rank's slice
    sequence_parallel: bool = False
    zero_if_missing: tuple[
        str, ...
    ] = ()  # parameters that stored weights may lack, as a layer without a bias does
    origin: Origin  # from `shard_parameters` on
    is_under_deepspeed: bool = False

    def shard(self, mesh: Mesh) -> None:
        """Keep this rank's share, in place. Every rank must call it."""
        raise NotImplementedError

    def shard_parameters(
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
        shards = {}
        for name, dim in dims.items():
            if (parameter := getattr(self, name)) is None:
                continue
            shape = self.full_shape(name)
            if slices is None:
                if shape[dim] < mesh.tp_size:
                    raise ValueError(
                        f"{self} has {shape[dim]} features to split, fewer than the {mesh.tp_size} ranks"
                    )
                slices = split_evenly(shape[dim], mesh.tp_size)
            own = widened(slices, widths.get(name, 1))
            shards[name] = shard = Shard(shape, dim, own, mesh.tp_rank, sections.get(name, 1))
            if (
                parameter.shape == shape and len(shard.own) * shard.sections < shape[dim]
            ):  # a tied one may be cut
                parameter.data, parameter.grad = (
                    shard.take(parameter.data).contiguous().clone(),
                    None,
                )
        assert slices is not None
        self.mesh, self.shards, self.holders = mesh, shards, mesh.holders_of(slices)
        self.origin = Origin()
        self.note_origin()
        self._enrol()

    def note_origin(self) -> None:
        """Say that the shards are, as they stand now, the parts of whole weights."""
        for name in () if self.mesh.tp.is_local else self.shards:
            self.origin.note(name, getattr(self, name))

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """`fn` sees whole weights, so that an initialiser draws what it does on one device. Every rank must call it."""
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
        shards, parameters = self.shards, {name: getattr(self, name) for name in self.shards}
        if any(
            isinstance(each, DTensor) or each.is_meta or not each.numel()
            for each in parameters.values()
        ):
            yield  # FSDP2 or ZeRO-3 has the values, or nobody has
            return
        shares = {name: parameter.data for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            parameter.data = shards[name].gather(shares[name], self.mesh.tp)
        self.shards = {}
        try:
            yield
        finally:
            self.shards = shards
            for name, share in shares.items():
                parameter = getattr(self, name)
                own = shards[name].take(parameter.data)
                fits = (own.dtype, own.device) == (share.dtype, share.device)
                parameter.data = (
                    share.copy_(own) if fits else own.clone()
                )  # the old storage may be part of a buffer
            self.note_origin()

    def _enrol(self) -> None:
        if not self.mesh.cp_tp.is_local:
            LIVE_LAYERS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enrol()  # a copy

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars or may_write_shards():
            return
        for key in (prefix + name for name, shard in self.shards.items() if not shard.is_whole):
            if isinstance(destination[key], DTensor):  # it would lose a mark on the way to a file
                refuse_shards()
            destination[key] = destination[key].as_subclass(UnsavableShard)

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for key in (prefix + name for name in self.shards):
            if isinstance(state_dict.get(key), UnsavableShard):
                state_dict[key] = plain(
                    state_dict[key]
                )  # with `assign=True` it becomes the parameter
        for name in self.zero_if_missing if prefix + "weight" in state_dict else ():
            state_dict.setdefault(prefix + name, torch.zeros_like(getattr(self, name)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """DeepSpeed calls this on any module that has it, just before it broadcasts the weights."""
        check_deepspeed(self.mesh)
        self.is_under_deepspeed = True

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
