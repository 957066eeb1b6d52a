"""An optimizer's state by parameter name, so that it moves between layouts with the weights."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from ..communication.mesh import Mesh
from ..sharding.inventory import Entry, local_part
from ..training.optimizers.copies import optimizers_in, parameters_of
from ..training.optimizers.whole import WholeTensorOptimizer
from .pieces import TensorBox, is_partitioned, piece_of, share_shape


def describe_optimizer(
    optimizer: Optimizer, found: list[Entry], mesh: Mesh, pieces: dict[str, TensorBox]
) -> dict[str, Any]:
    """Add its tensors to `pieces`, and return the rest. Its "numbers" are only those that this rank has."""
    groups = [
        {key: _as_json(key, value) for key, value in group.items() if key != "params"}
        | {"params": names}
        for group, names in zip(optimizer.param_groups, _group_names(optimizer, found), strict=True)
    ]
    numbers, dealers = {}, dealers_in(optimizer)
    _check_state_shows(optimizer)
    for entry in found:
        is_whole = entry.tensor in dealers or _is_uncut(entry)
        for name, value in optimizer.state.get(entry.tensor, {}).items():
            key = f"optimizer/{entry.name}/{name}"
            if value is None or isinstance(value, int | float):
                numbers[key] = value
            elif isinstance(value, Tensor) and (value.ndim == 0 or is_whole):
                pieces[key] = TensorBox.all_of(local_part(value))
            elif isinstance(value, Tensor) and value.shape == entry.tensor.shape:
                pieces[key] = piece_of(entry, mesh, value)
            else:
                raise ValueError(
                    f"the optimizer's {name!r} is not element-wise, so it cannot move between layouts"
                )
    return {"class": _class_name(optimizer), "groups": groups, "numbers": numbers}


def pieces_to_read(
    optimizer: Optimizer,
    stored: dict[str, TensorStorageMetadata],
    found: dict[str, Entry],
    mesh: Mesh,
) -> dict[str, TensorBox]:
    """Room for what this rank keeps of the optimizer's `stored` tensors."""
    pieces, dealers = {}, dealers_in(optimizer)
    for key, tensor in stored.items():
        if not key.startswith("optimizer/"):
            continue
        _, name, kind = key.split("/")
        entry, dtype = found[name], tensor.properties.dtype
        if dealer := dealers.get(entry.tensor):
            if dealer.holds(entry.tensor):
                pieces[key] = TensorBox.all_of(torch.empty(tensor.size, dtype=dtype))
        elif not tensor.size or _is_uncut(entry):
            pieces[key] = TensorBox.all_of(torch.empty(tensor.size, dtype=dtype))
        elif tuple(tensor.size) == entry.shape:
            pieces[key] = piece_of(entry, mesh, torch.empty(share_shape(entry), dtype=dtype))
        else:
            raise ValueError(
                f"the optimizer's {kind!r} cannot be cut into shards; use tpa.whole_tensor_optimizer"
            )
    return pieces


def check_optimizer(
    folder: Path, saved: dict[str, Any] | None, optimizer: Optimizer, found: list[Entry]
) -> None:
    names = _group_names(optimizer, found)
    if saved is None:
        raise ValueError(f"{folder} was saved without an optimizer")
    if saved["class"] != _class_name(optimizer):
        raise ValueError(
            f"{folder} holds the state of {saved['class']}, not of {_class_name(optimizer)}"
        )
    optional = {entry.name for entry in found if entry.zero_if_missing}
    stored = [group["params"] for group in saved["groups"]]
    absent = optional.difference(*stored)
    if stored != [[name for name in group if name not in absent] for group in names]:
        raise ValueError(
            f"the optimizer in {folder} has other parameters, or groups them differently"
        )


def restore_optimizer(
    optimizer: Optimizer,
    saved: dict[str, Any],
    found: dict[str, Entry],
    pieces: dict[str, TensorBox],
) -> None:
    by_name: dict[str | None, dict[str, object]] = {}
    dealers = dealers_in(optimizer)
    for key, value in (
        saved["numbers"] | {key: piece.tensor for key, piece in pieces.items()}
    ).items():
        if not key.startswith("optimizer/"):
            continue
        _, name, kind = key.split("/")
        parameter = found[name].tensor
        if parameter in dealers and not dealers[parameter].holds(parameter):
            continue
        if (
            isinstance(value, Tensor)
            and value.ndim
            and is_partitioned(found[name])
            and parameter not in dealers
        ):
            share, value = value, torch.empty_like(parameter, dtype=value.dtype)
            local_part(value).copy_(share)
        by_name.setdefault(name, {})[kind] = value
    state: dict[int, object] = {}
    groups = optimizer.state_dict()["param_groups"]
    for group, names, stored in zip(
        groups, _group_names(optimizer, [*found.values()]), saved["groups"], strict=True
    ):
        state |= {
            i: by_name[name]
            for i, name in zip(group["params"], names, strict=True)
            if name in by_name
        }
        # How the step is computed belongs to this run's device, not to the saved one's.
        kept = stored.keys() - {"params", "param_names", "fused", "foreach", "capturable"}
        group.update({key: _like(group.get(key), stored[key]) for key in kept})
    _load_in_place(optimizer, {"state": state, "param_groups": groups})


def _load_in_place(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """torch's loading makes a new `state` and new groups, and an optimizer inside this one would keep the old ones."""
    state, groups = optimizer.state, optimizer.param_groups
    optimizer.load_state_dict(state_dict)
    loaded = dict(optimizer.state)
    state.clear()
    state.update(loaded)
    for group, new in zip(groups, optimizer.param_groups, strict=True):
        group.update(new)
    optimizer.state, optimizer.param_groups = state, groups


def _as_json(key: str, value: object) -> Any:
    """A setting of a parameter group. Tensors and numpy's numbers may stand anywhere in it."""

    def plain(x: Any) -> object:
        if not hasattr(x, "tolist"):
            raise ValueError(
                f"the optimizer's setting {key!r} has a {type(x).__name__}, which a checkpoint cannot hold"
            )
        return x.tolist()

    return json.loads(json.dumps(value, default=plain))


def _like(current: object, stored: Any) -> object:
    """A stored setting, with tensors where the optimizer has them now."""
    if isinstance(current, Tensor):
        return torch.as_tensor(stored, dtype=current.dtype, device=current.device)
    if not isinstance(stored, list | tuple):
        return stored
    if isinstance(current, list | tuple) and len(current) == len(stored):
        return tuple(map(_like, current, stored))
    return tuple(stored)


def _group_names(optimizer: Optimizer, found: list[Entry]) -> list[list[str | None]]:
    """The parameters of each group by name; None for a frozen one that the checkpoint leaves out."""
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise ValueError(
            "DeepSpeed holds the optimizer's state; use engine.save_checkpoint and load_checkpoint"
        )
    names = {id(entry.tensor): entry.name for entry in found}
    if any(
        p.requires_grad and id(p) not in names
        for group in optimizer.param_groups
        for p in group["params"]
    ):
        raise ValueError(
            "the optimizer has parameters that the model lacks; build it after sharding and wrapping"
        )
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def _class_name(optimizer: Optimizer) -> str:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    return (
        optimizer.wrapped_name
        if isinstance(optimizer, WholeTensorOptimizer)
        else type(optimizer).__name__
    )


def dealers_in(optimizer: Optimizer) -> dict[Tensor, WholeTensorOptimizer]:
    """For each parameter whose state is whole and on one rank, the optimizer that has dealt it out."""
    dealers = (each for each in optimizers_in(optimizer) if isinstance(each, WholeTensorOptimizer))
    return {parameter: dealer for dealer in dealers for parameter in parameters_of(dealer)}


def _is_uncut(entry: Entry) -> bool:
    return not is_partitioned(entry) and share_shape(entry) == entry.shape


def _check_state_shows(optimizer: Optimizer) -> None:
    """A wrapper of the user's may keep the state in an optimizer inside it, where a checkpoint would miss it."""
    for inner in optimizers_in(optimizer):
        if any(inner.state.get(x) and not optimizer.state.get(x) for x in parameters_of(optimizer)):
            raise ValueError(
                f"{_class_name(optimizer)} keeps its state in an inner {type(inner).__name__}, and a checkpoint "
                "would lose it; let the two share one `state`"
            )
