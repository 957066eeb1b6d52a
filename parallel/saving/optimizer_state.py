"""An optimizer's state by parameter name, so that it moves between layouts with the weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..inventory import Entry, local_part
from ..mesh import Mesh
from .pieces import Piece, is_cut, piece_of


def describe_optimizer(
    optimizer: Optimizer, found: list[Entry], mesh: Mesh, pieces: dict[str, Piece]
) -> dict[str, Any]:
    """Add its tensors to `pieces`, and return the rest."""
    groups = [
        {key: value.item() if isinstance(value, Tensor) else value for key, value in group.items()} | {"params": names}
        for group, names in zip(optimizer.param_groups, _group_names(optimizer, found), strict=True)
    ]
    numbers = {}
    for entry in found:
        for name, value in optimizer.state.get(entry.tensor, {}).items():
            key = f"optimizer/{entry.name}/{name}"
            if value is None or isinstance(value, int | float):
                numbers[key] = value
            elif isinstance(value, Tensor) and value.ndim == 0:
                pieces[key] = Piece.all_of(local_part(value))
            elif isinstance(value, Tensor) and value.shape == entry.tensor.shape:
                pieces[key] = piece_of(entry, mesh, value)
            else:
                raise ValueError(f"the optimizer's {name!r} is not element-wise, so it cannot move between layouts")
    return {"class": _class_name(optimizer), "groups": groups, "numbers": numbers}


def check_optimizer(folder: Path, saved: dict[str, Any] | None, optimizer: Optimizer, found: list[Entry]) -> None:
    names = _group_names(optimizer, found)
    if saved is None:
        raise ValueError(f"{folder} was saved without an optimizer")
    if saved["class"] != _class_name(optimizer):
        raise ValueError(f"{folder} holds the state of {saved['class']}, not of {_class_name(optimizer)}")
    if [group["params"] for group in saved["groups"]] != names:
        raise ValueError(f"the optimizer in {folder} has other parameters, or groups them differently")


def restore_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], found: dict[str, Entry], pieces: dict[str, Piece]
) -> None:
    by_name: dict[str | None, dict[str, object]] = {}
    for key, value in (saved["numbers"] | {key: piece.tensor for key, piece in pieces.items()}).items():
        if key.startswith("optimizer/"):
            _, name, kind = key.split("/")
            if isinstance(value, Tensor) and value.ndim and is_cut(found[name]):
                share, value = value, torch.empty_like(found[name].tensor, dtype=value.dtype)
                local_part(value).copy_(share)
            by_name.setdefault(name, {})[kind] = value
    state: dict[int, object] = {}
    groups = optimizer.state_dict()["param_groups"]
    for group, stored in zip(groups, saved["groups"], strict=True):
        state |= {
            i: by_name[name] for i, name in zip(group["params"], stored["params"], strict=True) if name in by_name
        }
        # How the step is computed belongs to this run's device, not to the saved one's.
        kept = stored.keys() - {"params", "param_names", "fused", "foreach", "capturable"}
        group.update({key: tuple(stored[key]) if isinstance(stored[key], list) else stored[key] for key in kept})
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _group_names(optimizer: Optimizer, found: list[Entry]) -> list[list[str | None]]:
    """The parameters of each group by name; None for a frozen one that the checkpoint leaves out."""
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise ValueError("DeepSpeed holds the optimizer's state; use engine.save_checkpoint and load_checkpoint")
    names = {id(entry.tensor): entry.name for entry in found}
    if any(p.requires_grad and id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimizer has parameters that the model lacks; build it after sharding and wrapping")
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def _class_name(optimizer: Optimizer) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__  # accelerate wraps it
