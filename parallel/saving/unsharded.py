"""Load the `state_dict()` of an optimizer that has trained the unsharded model."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..sharding.inventory import Entry, by_stored_name, entries, stored_shape
from ..sharding.model_state import own_state, state_of
from ..training.optimizers.copies import parameters_of
from .optimizer_state import dealers_in, restore_optimizer
from .pieces import TensorBox
from .whole import shares_of

# These settings differ between releases and schedulers, and do not tell one optimizer from another.
_INCIDENTAL = {
    "params",
    "param_names",
    "fused",
    "foreach",
    "capturable",
    "decoupled_weight_decay",
    "initial_lr",
}


def load_unsharded_state(model: nn.Module, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """`saved` knows a parameter only by its place in a group, so the groups must follow the model's order."""
    found = entries(model, buffers=False, ties=False)
    trained = set(parameters_of(optimizer))
    tensors = by_stored_name(
        [entry for entry in _in_original_order(model, found) if entry.tensor in trained]
    )
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise ValueError("its optimizer groups the parameters differently")

    state: dict[str, object] = {}
    for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if differing := (group.keys() ^ stored.keys()) - _INCIDENTAL:
            raise ValueError(
                f"its optimizer is of another kind: only one of the two has the setting {min(differing)}"
            )
        names = _names_in(group, stored, found, tensors)
        for index, name in zip(stored["params"], names, strict=True):
            for kind, value in saved["state"].get(index, {}).items():
                for entry, share in _shares(tensors[name], value, optimizer):
                    state[f"optimizer/{entry.name}/{kind}"] = share
    pieces = {
        key: TensorBox.all_of(value) for key, value in state.items() if isinstance(value, Tensor)
    }
    numbers = {key: value for key, value in state.items() if key not in pieces}
    by_name = {entry.name: entry for entry in found}
    restore_optimizer(
        optimizer, {"groups": saved["param_groups"], "numbers": numbers}, by_name, pieces
    )


def _names_in(
    group: dict[str, Any],
    stored: dict[str, Any],
    found: list[Entry],
    tensors: dict[str, list[Entry]],
) -> list[str]:
    """The unsharded model's name for each parameter of the `stored` group."""
    members = set(group["params"])
    names = [name for name, parts in tensors.items() if parts[0].tensor in members]
    if len(names) != len(stored["params"]):
        raise ValueError(
            f"its optimizer has a group of {len(stored['params'])} parameters, and this one of {len(names)}"
        )
    if "param_names" in stored and set(stored["param_names"]) == set(names):
        return stored["param_names"]
    if list(map(id, group["params"])) != [
        id(entry.tensor) for entry in found if entry.tensor in members
    ]:
        raise ValueError(
            "the optimizer's parameters are not in the model's order, so its state cannot be matched"
        )
    return names


def _shares(parts: list[Entry], value: object, optimizer: Optimizer) -> list[tuple[Entry, object]]:
    """Of one item in the state of a tensor."""
    if parts[0].tensor in dealers_in(optimizer):  # it keeps the whole, under the first part
        return [(parts[0], value)]
    if not isinstance(value, Tensor):
        return [(part, value) for part in parts]
    if not value.ndim:
        return [(part, value.clone()) for part in parts]
    if value.shape == stored_shape(parts):
        return [(part, share.contiguous().clone()) for part, share in shares_of(parts, value)]
    if len(parts) == 1 and parts[0].tensor.shape == parts[0].shape:
        return [(parts[0], value)]
    raise ValueError(
        f"its optimizer has a state of shape {tuple(value.shape)} for {parts[0].stored_name}"
    )


def _in_original_order(model: nn.Module, found: list[Entry]) -> list[Entry]:
    """Sharding replaces modules of a transformers model, and the new ones list their parts in another order."""
    ordered = list(found)
    for path, module in _outermost_with_state(model):
        prefix = f"{path}." if path else ""
        places = {
            prefix + each: place for place, each in enumerate(state_of(module).original_modules)
        }
        inside = [index for index, entry in enumerate(found) if entry.name.startswith(prefix)]
        by_place = sorted(inside, key=lambda index: _place(found[index].stored_name, places))
        for target, source in zip(inside, by_place, strict=True):
            ordered[target] = found[source]
    return ordered


def _outermost_with_state(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if (state := own_state(module)) and state.original_modules:
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _outermost_with_state(child, f"{path}.{name}".lstrip("."))


def _place(name: str, places: dict[str, int]) -> int:
    """That of the innermost original module around a parameter, which may be an adapter's."""
    while name and name not in places:
        name = name.rpartition(".")[0]
    return places.get(name, 0)
