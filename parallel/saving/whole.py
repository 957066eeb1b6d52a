"""Move whole weights and gradients into and out of a sharded model."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..communication.agreement import roll_call
from ..communication.mesh import Mesh
from ..sharding.inventory import Entry, by_stored_name, concatenate_parts, entries, stored_shape
from ..sharding.model_state import access_to, mesh_of
from ..sharding.shards import Sliceable
from ..training.guards.weights import note_origins

_NAMES_SHOWN = 3


def full_state_dict(module: nn.Module, rank0_only: bool = False) -> dict[str, Tensor]:
    """Gather the state dict that the module would have unsharded. Every rank must call it.

    Args:
        module: A sharded model or layer, which may be wrapped by `data_parallel` or DeepSpeed.
        rank0_only: Whether only rank 0 keeps the tensors, to save the other ranks' memory.

    Returns:
        Copies of the whole tensors on the CPU, by name. With `rank0_only` the dict is empty on the
        other ranks.

    Raises:
        RuntimeError: If a rank does not call it.
    """
    mesh = mesh_of(module)
    roll_call(mesh, mesh.tp, "full_state_dict")
    keeps_tensors = not rank0_only or mesh.rank == 0
    tensors = whole_tensors(entries(module), mesh, access_to(module).read)
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors if keeps_tensors}


def full_gradients(module: nn.Module) -> dict[str, Tensor]:
    """Gather the gradients that the module would have unsharded. Every rank must call it.

    Args:
        module: A sharded model or layer, which may be wrapped by `data_parallel` or DeepSpeed.

    Returns:
        Copies of the whole gradients on the CPU, under the names of the unsharded module's
        `named_parameters()`. A parameter without a gradient is left out.

    Raises:
        RuntimeError: If a rank does not call it.
    """
    mesh = mesh_of(module)
    roll_call(mesh, mesh.tp, "full_gradients")
    parameters = entries(module, buffers=False, ties=False)
    gradients = whole_tensors(parameters, mesh, access_to(module).gradient)
    return {name: gradient.to("cpu", copy=True) for name, gradient in gradients}


def load_full_state_dict(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copy this rank's share of an unsharded state dict into the module.

    Every rank must call it, with the same `state`.

    Args:
        module: A sharded model or layer, which may be wrapped by `data_parallel` or DeepSpeed.
        state: Whole tensors by name. A tied weight needs to be there under one name only.

    Raises:
        ValueError: If a key is missing or unexpected, or a tensor has the wrong shape. The module
            is then unchanged.
    """
    found = entries(module)
    unexpected = sorted(state.keys() - {entry.stored_name for entry in found})
    if unexpected:
        raise ValueError(f"the state dict has keys that the model lacks: {some(unexpected)}")
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    load_shares(module, found, state, shapes)


def whole_tensors(
    found: list[Entry], mesh: Mesh, read: Callable[[Tensor], Tensor | None]
) -> Iterator[tuple[str, Tensor]]:
    """Gather one tensor at a time, so that no device ever holds the model.

    Every rank must run through all of them.

    Args:
        found: The entries to gather.
        mesh: Their mesh.
        read: A function from an entry's tensor to this rank's share of what is wanted, such as its
            gradient. If it returns None, the tensor is left out.

    Yields:
        Each name in the unsharded model, with its whole tensor.
    """
    for name, parts in by_stored_name(found).items():
        wholes = []
        for part in parts:
            share = read(part.tensor)
            if share is None:
                continue
            wholes.append(share if part.shard is None else part.shard.gather(share, mesh.tp))
        if len(wholes) == len(parts):
            yield name, concatenate_parts(wholes)


def load_shares(
    module: nn.Module,
    found: list[Entry],
    source: Mapping[str, Sliceable],
    shapes: Mapping[str, tuple[int, ...]],
) -> None:
    """Fill entries of `module` from whole tensors, of which it reads only this rank's slices.

    Args:
        module: The sharded model.
        found: The entries to fill.
        source: The whole tensors, by their names in the unsharded model.
        shapes: The shape of each of those.

    Raises:
        ValueError: Before anything changes, if a tensor is missing or has the wrong shape.
    """
    given = {id(entry.tensor) for entry in found if entry.stored_name in source}
    absent = [entry for entry in found if id(entry.tensor) not in given]
    missing = [entry.stored_name for entry in absent if not entry.zero_if_missing]
    if missing:
        raise ValueError(f"weights are missing for {some(missing)}")
    to_load = {name: parts for name, parts in by_stored_name(found).items() if name in source}
    for name, parts in to_load.items():
        if shapes[name] != stored_shape(parts):
            raise ValueError(
                f"{name} has shape {shapes[name]}, but the whole model needs {stored_shape(parts)}"
            )

    access = access_to(module)
    for name, parts in to_load.items():
        for part, share in shares_of(parts, source[name]):
            access.write(part.tensor, share)
    for entry in absent:
        zeros = torch.zeros(entry.shape)
        if entry.shard is not None:
            zeros = entry.shard.take(zeros)
        access.write(entry.tensor, zeros)
    access.finish_writing()
    note_origins(module)


def shares_of(parts: list[Entry], whole: Sliceable) -> Iterator[tuple[Entry, Tensor]]:
    """Yield each of the `parts` of one tensor of the unsharded model, with this rank's share."""
    first_row = 0
    for part in parts:
        if part.shard is not None:
            yield part, part.shard.take(whole, first_row)
        else:
            index = [slice(0, size) for size in part.shape]
            if first_row:
                index[0] = slice(first_row, first_row + part.shape[0])
            yield part, whole[tuple(index)]
        if len(parts) > 1:  # A tensor that is not fused may be a scalar, without rows.
            first_row += part.shape[0]


def some(names: list[str]) -> str:
    """Return the first few of many names, for an error message."""
    shown = ", ".join(names[:_NAMES_SHOWN])
    if len(names) <= _NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - _NAMES_SHOWN} more"
