"""An optimizer's state by parameter name, so that it moves between layouts with the weights.

An item of the state has the key "optimizer/NAME/KIND", where a kind is such as "exp_avg". Tensors
go into the shards. Plain numbers go into the manifest, with the optimizer's class and groups.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..communication.mesh import Mesh
from ..sharding.inventory import Entry, local_part
from ..training.optimizers.copies import optimizers_in, parameters_of
from ..training.optimizers.whole import WholeTensorOptimizer
from .boxes import StoredTensors, TensorBox, box_of, is_partitioned, share_shape

# A group's keys that are not restored: its parameters, and how the step is computed. That belongs
# to this run's device, and not to the saved run's.
NOT_RESTORED = {"params", "param_names", "fused", "foreach", "capturable"}


def state_key(name: str, kind: str) -> str:
    return f"optimizer/{name}/{kind}"


def dealers_in(optimizer: Optimizer) -> dict[Tensor, WholeTensorOptimizer]:
    """For each parameter whose state is whole and on one rank, return who has dealt it out."""
    dealers = {}
    for inner in optimizers_in(optimizer):
        if isinstance(inner, WholeTensorOptimizer):
            for parameter in parameters_of(inner):
                dealers[parameter] = inner
    return dealers


def describe_optimizer(
    optimizer: Optimizer, saved_entries: list[Entry], mesh: Mesh
) -> tuple[dict[str, Any], dict[str, TensorBox]]:
    """Return the optimizer's part of the manifest, and its tensors by key.

    The "numbers" in the first are only those that this rank has.
    """
    groups = []
    all_names = _names_by_group(optimizer, saved_entries)
    for group, names in zip(optimizer.param_groups, all_names, strict=True):
        settings = {key: _as_json(key, value) for key, value in group.items() if key != "params"}
        groups.append(settings | {"params": names})
    _check_state_is_visible(optimizer)

    numbers = {}
    boxes = {}
    dealers = dealers_in(optimizer)
    for entry in saved_entries:
        has_whole_state = entry.tensor in dealers or _is_whole(entry)
        for kind, value in optimizer.state.get(entry.tensor, {}).items():
            key = state_key(entry.name, kind)
            if value is None or isinstance(value, int | float):
                numbers[key] = value
            elif isinstance(value, Tensor) and (value.ndim == 0 or has_whole_state):
                boxes[key] = TensorBox.all_of(local_part(value))
            elif isinstance(value, Tensor) and value.shape == entry.tensor.shape:
                boxes[key] = box_of(entry, mesh, value)
            else:
                raise ValueError(
                    f"the optimizer's {kind!r} is not element-wise, "
                    "so it cannot move between layouts"
                )
    return {"class": _class_name(optimizer), "groups": groups, "numbers": numbers}, boxes


def check_saved_optimizer(
    folder: Path, saved: dict[str, Any] | None, optimizer: Optimizer, saved_entries: list[Entry]
) -> None:
    """Raise a ValueError unless `saved` describes an optimizer of this class and these groups."""
    all_names = _names_by_group(optimizer, saved_entries)
    if saved is None:
        raise ValueError(f"{folder} was saved without an optimizer")
    if saved["class"] != _class_name(optimizer):
        raise ValueError(
            f"{folder} holds the state of {saved['class']}, not of {_class_name(optimizer)}"
        )
    saved_names = [group["params"] for group in saved["groups"]]
    optional = {entry.name for entry in saved_entries if entry.zero_if_missing}
    absent = optional.difference(*saved_names)
    expected_names = [[name for name in names if name not in absent] for names in all_names]
    if saved_names != expected_names:
        raise ValueError(
            f"the optimizer in {folder} has other parameters, or groups them differently"
        )


def empty_optimizer_boxes(
    optimizer: Optimizer, stored: StoredTensors, by_name: dict[str, Entry], mesh: Mesh
) -> dict[str, TensorBox]:
    """Make room for what this rank keeps of the optimizer's `stored` tensors."""
    boxes = {}
    dealers = dealers_in(optimizer)
    for key, tensor in stored.items():
        if not key.startswith("optimizer/"):
            continue
        _, name, kind = key.split("/")
        entry = by_name[name]
        dtype = tensor.properties.dtype
        is_scalar = len(tensor.size) == 0
        if entry.tensor in dealers:
            if dealers[entry.tensor].holds(entry.tensor):
                boxes[key] = TensorBox.all_of(torch.empty(tensor.size, dtype=dtype))
        elif is_scalar or _is_whole(entry):
            boxes[key] = TensorBox.all_of(torch.empty(tensor.size, dtype=dtype))
        elif tuple(tensor.size) == entry.shape:
            boxes[key] = box_of(entry, mesh, torch.empty(share_shape(entry), dtype=dtype))
        else:
            raise ValueError(
                f"the optimizer's {kind!r} cannot be cut into shards; "
                "use tpa.whole_tensor_optimizer"
            )
    return boxes


def restore_optimizer(
    optimizer: Optimizer,
    saved: dict[str, Any],
    saved_entries: list[Entry],
    boxes: dict[str, TensorBox],
) -> None:
    """Give the optimizer the settings and the numbers in `saved`, and the tensors in `boxes`."""
    by_name = {entry.name: entry for entry in saved_entries}
    items = saved["numbers"] | {key: box.tensor for key, box in boxes.items()}
    state_by_name = _state_by_name(optimizer, items, by_name)

    state = {}
    groups = optimizer.state_dict()["param_groups"]  # Their "params" are indices.
    all_names = _names_by_group(optimizer, saved_entries)
    for group, names, saved_group in zip(groups, all_names, saved["groups"], strict=True):
        for index, name in zip(group["params"], names, strict=True):
            if name in state_by_name:
                state[index] = state_by_name[name]
        for key in saved_group.keys() - NOT_RESTORED:
            group[key] = _from_json(group.get(key), saved_group[key])
    _load_in_place(optimizer, {"state": state, "param_groups": groups})


def _state_by_name(
    optimizer: Optimizer, items: dict[str, object], by_name: dict[str, Entry]
) -> dict[str, dict[str, object]]:
    """Sort the items that this rank keeps by parameter, and then by kind."""
    state: dict[str, dict[str, object]] = {}
    dealers = dealers_in(optimizer)
    for key, value in items.items():
        if not key.startswith("optimizer/"):
            continue
        _, name, kind = key.split("/")
        parameter = by_name[name].tensor
        if parameter in dealers:
            if not dealers[parameter].holds(parameter):
                continue
        elif is_partitioned(by_name[name]) and isinstance(value, Tensor) and value.ndim > 0:
            # Under FSDP2 the state must be a DTensor, like the parameter.
            partitioned = torch.empty_like(parameter, dtype=value.dtype)
            local_part(partitioned).copy_(value)
            value = partitioned
        state.setdefault(name, {})[kind] = value
    return state


def _load_in_place(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load `state_dict` into the optimizer's existing `state` and groups.

    torch's loading makes new ones, and an optimizer inside this one would keep the old.
    """
    state = optimizer.state
    groups = optimizer.param_groups
    optimizer.load_state_dict(state_dict)

    loaded = dict(optimizer.state)
    state.clear()
    state.update(loaded)
    for group, loaded_group in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded_group)
    optimizer.state = state
    optimizer.param_groups = groups


def _as_json(key: str, setting: object) -> Any:
    """Convert a group's setting for JSON. Tensors and numpy's numbers may stand anywhere in it."""

    def convert(value: object) -> object:
        if not hasattr(value, "tolist"):
            raise ValueError(
                f"the optimizer's setting {key!r} has a {type(value).__name__}, "
                "which a checkpoint cannot hold"
            )
        return value.tolist()

    return json.loads(json.dumps(setting, default=convert))


def _from_json(current: object, stored: object) -> object:
    """Return a `stored` setting, with tensors wherever the `current` one has them."""
    if isinstance(current, Tensor):
        return torch.as_tensor(stored, dtype=current.dtype, device=current.device)
    if not isinstance(stored, list | tuple):
        return stored
    if isinstance(current, list | tuple) and len(current) == len(stored):
        return tuple(map(_from_json, current, stored))
    return tuple(stored)


def _names_by_group(optimizer: Optimizer, saved_entries: list[Entry]) -> list[list[str | None]]:
    """Return the names of each group's parameters, with None for a frozen one that is not saved."""
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise ValueError(
            "DeepSpeed holds the optimizer's state; use engine.save_checkpoint and load_checkpoint"
        )
    names = {id(entry.tensor): entry.name for entry in saved_entries}
    for parameter in parameters_of(optimizer):
        if parameter.requires_grad and id(parameter) not in names:
            raise ValueError(
                "the optimizer has parameters that the model lacks; "
                "build it after sharding and wrapping"
            )
    return [
        [names.get(id(parameter)) for parameter in group["params"]]
        for group in optimizer.param_groups
    ]


def _class_name(optimizer: Optimizer) -> str:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it.
    if isinstance(optimizer, WholeTensorOptimizer):
        return optimizer.wrapped_name
    return type(optimizer).__name__


def _is_whole(entry: Entry) -> bool:
    """Return whether this process holds all of the entry's tensor."""
    return not is_partitioned(entry) and share_shape(entry) == entry.shape


def _check_state_is_visible(optimizer: Optimizer) -> None:
    """Refuse a wrapper of the user's that keeps the state in an optimizer inside it."""
    for inner in optimizers_in(optimizer):
        for parameter in parameters_of(optimizer):
            if inner.state.get(parameter) and not optimizer.state.get(parameter):
                raise ValueError(
                    f"{_class_name(optimizer)} keeps its state in an inner {type(inner).__name__}, "
                    "and a checkpoint would lose it; let the two share one `state`"
                )
