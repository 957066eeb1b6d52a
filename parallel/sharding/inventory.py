"""List a model's tensors with their shard descriptions, through whatever wraps the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..communication.mesh import Mesh
from ..layers.block import Block
from .shards import LIVE_LAYERS, Shard, Sharded

_WRAPPER_PATHS = (
    "_orig_mod.",
    "_checkpoint_wrapped_module.",
)  # torch.compile and checkpoint_wrapper


@dataclass(frozen=True)
class Entry:
    name: str
    tensor: Tensor
    shard: Shard | None  # None: replicated
    stored_name: str  # differs where a checkpoint fuses several entries along dimension 0
    zero_if_missing: bool = False  # from what is loaded

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole."""
        return (
            self.shard.shape
            if self.shard
            else tuple(getattr(self.tensor, "ds_shape", self.tensor.shape))
        )

    def is_owned(self, mesh: Mesh) -> bool:
        """Whether this rank is the one of its TP group that counts and saves these elements."""
        return self.shard.is_owner if self.shard else mesh.tp_rank == 0


@dataclass(frozen=True)
class Place:
    """Where a sharded parameter stands."""

    layer: Sharded
    name: str

    @property
    def shard(self) -> Shard:
        return self.layer.shards[self.name]


def locate(tensors: Sequence[Tensor]) -> list[Place | None]:
    """The place of each tensor that is a sharded parameter or its gradient, in any model on several ranks."""
    known: dict[int, tuple[Sharded, str]] = {}
    for layer in list(LIVE_LAYERS):
        for name in layer.shards:
            if (parameter := layer._parameters.get(name)) is not None:
                known[id(parameter)] = layer, name
                if parameter.is_leaf and parameter.grad is not None:
                    known[id(parameter.grad)] = layer, name
    return [Place(*known[id(x)]) if id(x) in known else None for x in tensors]


def mesh_among(places: Sequence[Place | None]) -> Mesh:
    """The mesh of those that are shards, or else one of a single rank."""
    return next((place.layer.mesh for place in places if place), Sharded.mesh)


def local_part(tensor: Tensor) -> Tensor:
    """What this process stores of a tensor that FSDP2 may have cut."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP, a DeepSpeed engine or `torch.compile`."""
    while True:
        kinds = {cls.__name__ for cls in type(model).__mro__}
        if kinds & {"DistributedDataParallel", "DeepSpeedEngine"}:
            model = model.get_submodule("module")
        elif "OptimizedModule" in kinds:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def entries(model: nn.Module, *, buffers: bool = True, ties: bool = True) -> list[Entry]:
    """What `state_dict()` holds, in its order; without `ties`, each tensor under its first name only."""
    model = unwrap(model)
    found: list[Entry] = []
    first: dict[int, Entry] = {}
    fusions: dict[str, str] = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # after a forward with no backward, gathered stand-ins are still in place
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for wrapper in _WRAPPER_PATHS:
            prefix = prefix.replace(wrapper, "")
        if (
            isinstance(module, Block) and module.stored_as
        ):  # holds for all below each part, an adapter's layers too
            fusions = {
                f"{prefix}{part}.": f"{prefix}{fused}." for part, fused in module.stored_as.items()
            }
        stored_prefix = next(
            (fusions[p] + prefix[len(p) :] for p in fusions if prefix.startswith(p)), prefix
        )
        tensors: dict[str, Tensor | None] = dict(module._parameters.items())
        if buffers:
            tensors |= {
                k: v
                for k, v in module._buffers.items()
                if k not in module._non_persistent_buffers_set
            }
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            shard = module.shards.get(name) if isinstance(module, Sharded) else None
            is_optional = isinstance(module, Sharded) and name in module.zero_if_missing
            entry = Entry(
                prefix + name, tensor, shard, stored_prefix + name, zero_if_missing=is_optional
            )
            twin = first.setdefault(id(tensor), entry)
            if twin.shard != shard:
                raise ValueError(
                    f"{twin.name} and {entry.name} are tied but not sharded alike; use parallel layers"
                )
            if ties or twin is entry:
                found.append(entry)
    return found


def by_stored_name(found: list[Entry]) -> dict[str, list[Entry]]:
    """Entries under the names that an unsharded model gives them: several where it fuses them."""
    grouped: dict[str, list[Entry]] = {}
    for entry in found:
        parts = grouped.setdefault(entry.stored_name, [])
        if not any(part.tensor is entry.tensor for part in parts):
            parts.append(entry)
    return grouped


def stored_shape(parts: list[Entry]) -> tuple[int, ...]:
    return (
        parts[0].shape
        if len(parts) == 1
        else (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    )
