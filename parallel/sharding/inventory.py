"""List a model's tensors with the descriptions of their shards, through whatever wraps it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..communication.mesh import Mesh
from ..layers.block import Block
from ..torch_private import own_parameters, persistent_buffers
from .shards import LIVE_LAYERS, Shard, Sharded

# What torch.compile and checkpoint_wrapper put into the paths of the modules that they wrap.
_WRAPPER_PATHS = ("_orig_mod.", "_checkpoint_wrapped_module.")


@dataclass(frozen=True)
class Entry:
    """A parameter or a buffer of a model.

    Attributes:
        name: Its name in the sharded model.
        tensor: This rank's share of it.
        shard: How it is sharded, or None if every rank holds all of it.
        stored_name: Its name in the unsharded model. Several entries have the same one where that
            model fuses them along dimension 0.
        zero_if_missing: Whether it becomes zero if the weights that are loaded lack it.
    """

    name: str
    tensor: Tensor
    shard: Shard | None
    stored_name: str
    zero_if_missing: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        if self.shard is not None:
            return self.shard.shape
        return tuple(getattr(self.tensor, "ds_shape", self.tensor.shape))  # ZeRO-3 empties it.

    def nbytes_on(self, tp_rank: int) -> int:
        """Return the size of that TP rank's share."""
        shape = self.shape if self.shard is None else self.shard.shape_of(tp_rank)
        return math.prod(shape) * self.tensor.itemsize

    def is_owned(self, mesh: Mesh) -> bool:
        """Return whether this is the rank of its TP group that counts and saves these elements."""
        if self.shard is not None:
            return self.shard.is_owner
        return mesh.tp_rank == 0


@dataclass(frozen=True)
class Place:
    """The layer that has a sharded parameter, and the parameter's name in it."""

    layer: Sharded
    name: str

    @property
    def shard(self) -> Shard:
        return self.layer.shards[self.name]


def locate(tensors: Sequence[Tensor]) -> list[Place | None]:
    """Return the place of each tensor that is a sharded parameter or its gradient, or else None.

    It looks through every model that this process shares with other ranks.
    """
    by_id: dict[int, tuple[Sharded, str]] = {}
    for layer in list(LIVE_LAYERS):
        parameters = own_parameters(layer)
        for name in layer.shards:
            parameter = parameters.get(name)
            if parameter is None:
                continue
            by_id[id(parameter)] = (layer, name)
            if parameter.is_leaf and parameter.grad is not None:
                by_id[id(parameter.grad)] = (layer, name)
    return [Place(*by_id[id(x)]) if id(x) in by_id else None for x in tensors]


def mesh_among(places: Sequence[Place | None]) -> Mesh:
    """Return the mesh of the first shard among `places`, or else a mesh of one rank."""
    for place in places:
        if place is not None:
            return place.layer.mesh
    return Sharded.mesh


def local_part(tensor: Tensor) -> Tensor:
    """Return what this process stores of a tensor that FSDP2 may have partitioned, detached."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, a DeepSpeed engine or `torch.compile`."""
    while True:
        class_names = {cls.__name__ for cls in type(model).__mro__}
        if class_names & {"DistributedDataParallel", "DeepSpeedEngine"}:
            model = model.get_submodule("module")
        elif "OptimizedModule" in class_names:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def entries(model: nn.Module, *, buffers: bool = True, ties: bool = True) -> list[Entry]:
    """List what the model's `state_dict()` holds, in its order.

    Args:
        model: A model, which may be wrapped.
        buffers: Whether to list buffers as well as parameters.
        ties: Whether to list a tied tensor under each of its names, or under the first only.

    Raises:
        ValueError: If tied tensors are not sharded alike.
    """
    model = unwrap(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # After a forward pass without a backward, the gathered parameters are still in place.
            module.reshard()

    listed = []
    first_entries: dict[int, Entry] = {}
    for entry in _all_entries(model, buffers):
        first = first_entries.setdefault(id(entry.tensor), entry)
        if first.shard != entry.shard:
            raise ValueError(
                f"{first.name} and {entry.name} are tied but not sharded alike; use parallel layers"
            )
        if ties or first is entry:
            listed.append(entry)
    return listed


def _all_entries(model: nn.Module, buffers: bool) -> Iterator[Entry]:
    # From the prefix of each projection of the latest block to that of the fused one that stores
    # it. This holds for everything below the projection, and so for an adapter's layers too.
    fused_prefixes: dict[str, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = _prefix_without_wrappers(path)
        if isinstance(module, Block) and module.stored_as:
            fused_prefixes = {
                f"{prefix}{part}.": f"{prefix}{fused}." for part, fused in module.stored_as.items()
            }
        stored_prefix = _stored_prefix(prefix, fused_prefixes)

        tensors = dict(own_parameters(module).items())
        if buffers:
            tensors |= persistent_buffers(module)
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            shard = None
            zero_if_missing = False
            if isinstance(module, Sharded):
                shard = module.shards.get(name)
                zero_if_missing = name in module.zero_if_missing
            yield Entry(
                name=prefix + name,
                tensor=tensor,
                shard=shard,
                stored_name=stored_prefix + name,
                zero_if_missing=zero_if_missing,
            )


def _prefix_without_wrappers(path: str) -> str:
    prefix = f"{path}." if path else ""
    for wrapper in _WRAPPER_PATHS:
        prefix = prefix.replace(wrapper, "")
    return prefix


def _stored_prefix(prefix: str, fused_prefixes: dict[str, str]) -> str:
    for part, fused in fused_prefixes.items():
        if prefix.startswith(part):
            return fused + prefix.removeprefix(part)
    return prefix


def by_stored_name(found: list[Entry]) -> dict[str, list[Entry]]:
    """Group entries by their names in the unsharded model. A fused tensor has several parts."""
    grouped: dict[str, list[Entry]] = {}
    for entry in found:
        parts = grouped.setdefault(entry.stored_name, [])
        if not any(part.tensor is entry.tensor for part in parts):
            parts.append(entry)
    return grouped


def stored_shape(parts: list[Entry]) -> tuple[int, ...]:
    """Return the shape of the unsharded model's tensor that holds these `parts`."""
    if len(parts) == 1:
        return parts[0].shape
    rows = sum(part.shape[0] for part in parts)
    return (rows, *parts[0].shape[1:])


def concatenate_parts(wholes: list[Tensor]) -> Tensor:
    """Return the unsharded model's tensor from the wholes of its parts. One part needs no copy."""
    return wholes[0] if len(wholes) == 1 else torch.cat(wholes)
