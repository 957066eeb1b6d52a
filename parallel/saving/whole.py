"""Whole weights and gradients into and out of a sharded model."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..communication.agreement import roll_call
from ..communication.mesh import Mesh
from ..sharding.inventory import Entry, by_stored_name, entries, stored_shape
from ..sharding.model_state import access_to, mesh_of
from ..sharding.shards import Sliceable
from ..training.guards.weights import note_origins


def whole_tensors(
    found: list[Entry], mesh: Mesh, read: Callable[[Tensor], Tensor | None]
) -> Iterator[tuple[str, Tensor]]:
    """Gather one tensor at a time, so that no device ever holds the model."""
    for name, parts in by_stored_name(found).items():
        wholes = []
        for part in parts:
            if (share := read(part.tensor)) is not None:
                wholes.append(part.shard.gather(share, mesh.tp) if part.shard else share)
        if len(wholes) == len(parts):
            yield name, torch.cat(wholes) if len(wholes) > 1 else wholes[0]


def full_state_dict(module: nn.Module, rank0_only: bool = False) -> dict[str, Tensor]:
    """The unsharded `state_dict()`, copied to the CPU; with `rank0_only`, empty elsewhere. Every rank must call it."""
    mesh = mesh_of(module)
    roll_call(mesh, mesh.tp, "full_state_dict")
    wanted = not rank0_only or mesh.rank == 0
    tensors = whole_tensors(entries(module), mesh, access_to(module).read)
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if wanted}


def full_gradients(module: nn.Module) -> dict[str, Tensor]:
    """The gradients that exist, on the CPU, by the unsharded `named_parameters()`. Every rank must call it."""
    mesh = mesh_of(module)
    roll_call(mesh, mesh.tp, "full_gradients")
    tensors = whole_tensors(
        entries(module, buffers=False, ties=False), mesh, access_to(module).gradient
    )
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors}


def load_full_state_dict(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copy in this rank's share of an unsharded state dict, which may give a tied weight once.

    Missing, unexpected and misshapen keys are refused before anything changes.
    """
    found = entries(module)
    if unexpected := sorted(state.keys() - {entry.stored_name for entry in found}):
        raise ValueError(f"the state dict has keys that the model lacks: {some(unexpected)}")
    load_shares(module, found, state, {name: tuple(tensor.shape) for name, tensor in state.items()})


def load_shares(
    module: nn.Module,
    found: list[Entry],
    source: Mapping[str, Sliceable],
    shapes: Mapping[str, tuple[int, ...]],
) -> None:
    """Fill `found` from whole tensors, reading only this rank's slices."""
    given = {id(entry.tensor) for entry in found if entry.stored_name in source}
    absent = [entry for entry in found if id(entry.tensor) not in given]
    if missing := [entry.stored_name for entry in absent if not entry.zero_if_missing]:
        raise ValueError(f"weights are missing for {some(missing)}")
    grouped = {name: parts for name, parts in by_stored_name(found).items() if name in source}
    for name, parts in grouped.items():
        if shapes[name] != stored_shape(parts):
            raise ValueError(
                f"{name} has shape {shapes[name]}, but the whole model needs {stored_shape(parts)}"
            )
    access = access_to(module)
    for name, parts in grouped.items():
        for part, share in shares_of(parts, source[name]):
            access.write(part.tensor, share)
    for entry in absent:
        zeros = torch.zeros(entry.shape)
        access.write(entry.tensor, entry.shard.take(zeros) if entry.shard else zeros)
    access.finish_writing()
    note_origins(module)


def shares_of(parts: list[Entry], whole: Sliceable) -> Iterator[tuple[Entry, Tensor]]:
    """This rank's share of each entry that one tensor of an unsharded model holds."""
    start = 0
    for part in parts:
        index = tuple(slice(0, size) for size in part.shape)
        if part.shard:
            yield part, part.shard.take(whole, start)
        else:
            yield part, whole[(slice(start, start + part.shape[0]), *index[1:]) if start else index]
        start += part.shape[0] if parts[1:] else 0


def some(names: list[str]) -> str:
    """The first few of many names, for an error message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
