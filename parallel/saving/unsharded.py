"""Load the `state_dict()` of an optimizer that has trained the unsharded model."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..sharding.inventory import Entry, by_stored_name, entries, stored_shape
from ..sharding.model_state import own_state, state_of
from ..training.optimizers.copies import parameters_of
from .boxes import TensorBox
from .optimizer_state import NOT_RESTORED, dealers_in, restore_optimizer, state_key
from .whole import shares_of

# These settings differ between releases and schedulers, and do not tell one optimizer from another.
_INCIDENTAL = NOT_RESTORED | {"decoupled_weight_decay", "initial_lr"}


def load_unsharded_state(model: nn.Module, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Give `optimizer` this rank's share of `saved`, the state dict of an unsharded one.

    `saved` knows a parameter only by its position in a group, so the optimizer's groups must follow
    the model's order.

    Raises:
        ValueError: If the two optimizers do not match. The message speaks of "its optimizer", for
            the caller to put the checkpoint's name in front.
    """
    parameters = entries(model, buffers=False, ties=False)
    trained = set(parameters_of(optimizer))
    in_order = _in_original_order(model, parameters)
    parts_by_name = by_stored_name([entry for entry in in_order if entry.tensor in trained])
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise ValueError("its optimizer groups the parameters differently")

    boxes = {}
    numbers = {}
    dealers = dealers_in(optimizer)
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        _check_same_settings(group, saved_group)
        names = _names_in(group, saved_group, parameters, parts_by_name)
        for index, name in zip(saved_group["params"], names, strict=True):
            parts = parts_by_name[name]
            for kind, value in saved["state"].get(index, {}).items():
                for part, share in _shares(parts, value, is_dealt_out=parts[0].tensor in dealers):
                    if isinstance(share, Tensor):
                        boxes[state_key(part.name, kind)] = TensorBox.all_of(share)
                    else:
                        numbers[state_key(part.name, kind)] = share

    description = {"groups": saved["param_groups"], "numbers": numbers}
    restore_optimizer(optimizer, description, parameters, boxes)


def _check_same_settings(group: dict[str, Any], saved_group: dict[str, Any]) -> None:
    in_one_only = (group.keys() ^ saved_group.keys()) - _INCIDENTAL
    if in_one_only:
        raise ValueError(
            "its optimizer is of another kind: "
            f"only one of the two has the setting {min(in_one_only)}"
        )


def _names_in(
    group: dict[str, Any],
    saved_group: dict[str, Any],
    parameters: list[Entry],
    parts_by_name: dict[str, list[Entry]],
) -> list[str]:
    """Return the unsharded model's name for each parameter of `saved_group`."""
    members = set(group["params"])
    names = [name for name, parts in parts_by_name.items() if parts[0].tensor in members]
    if len(names) != len(saved_group["params"]):
        raise ValueError(
            f"its optimizer has a group of {len(saved_group['params'])} parameters, "
            f"and this one of {len(names)}"
        )
    if "param_names" in saved_group and set(saved_group["param_names"]) == set(names):
        return saved_group["param_names"]

    groups_order = [id(parameter) for parameter in group["params"]]
    models_order = [id(entry.tensor) for entry in parameters if entry.tensor in members]
    if groups_order != models_order:
        raise ValueError(
            "the optimizer's parameters are not in the model's order, "
            "so its state cannot be matched"
        )
    return names


def _shares(parts: list[Entry], value: object, is_dealt_out: bool) -> list[tuple[Entry, object]]:
    """Return each part of a tensor with its share of `value`, an item in that tensor's state."""
    first = parts[0]
    if is_dealt_out:  # `WholeTensorOptimizer` keeps the whole, under the first part.
        return [(first, value)]
    if not isinstance(value, Tensor):
        return [(part, value) for part in parts]
    if value.ndim == 0:
        return [(part, value.clone()) for part in parts]
    if value.shape == stored_shape(parts):
        return [(part, share.contiguous().clone()) for part, share in shares_of(parts, value)]
    if len(parts) == 1 and first.tensor.shape == first.shape:  # It is not sharded.
        return [(first, value)]
    raise ValueError(
        f"its optimizer has a state of shape {tuple(value.shape)} for {first.stored_name}"
    )


def _in_original_order(model: nn.Module, parameters: list[Entry]) -> list[Entry]:
    """Sort the parameters as the unsharded model lists them.

    Sharding replaces modules of a transformers model, and the new ones list their parts in another
    order. Parameters outside such a model keep their positions.
    """
    ordered = list(parameters)
    for prefix, module in _transformers_models(model):
        paths = state_of(module).original_modules
        positions = {prefix + path: position for position, path in enumerate(paths)}
        indices = [index for index, entry in enumerate(parameters) if entry.name.startswith(prefix)]
        inside = [parameters[index] for index in indices]
        inside.sort(key=lambda entry: _original_position(entry.stored_name, positions))
        for index, entry in zip(indices, inside, strict=True):
            ordered[index] = entry
    return ordered


def _transformers_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost sharded transformers models in `module`, each after its prefix."""
    state = own_state(module)
    if state is not None and state.original_modules:
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _transformers_models(child, f"{prefix}{name}.")


def _original_position(name: str, positions: dict[str, int]) -> int:
    """Return the position of the innermost original module around the parameter `name`."""
    while name and name not in positions:
        name = name.rpartition(".")[0]
    return positions.get(name, 0)
