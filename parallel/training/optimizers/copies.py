"""Copy any optimizer, with its settings and the optimizers inside it, onto other tensors."""

import copy
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...communication.group import Group
from ...communication.mesh import Mesh

# What others attach to an optimizer: a scheduler's wrapper, which steps the original; and GradScaler's verdict.
_ATTACHED = ("step", "found_inf", "grad_scale")
_SHARED = type | ModuleType | FunctionType | logging.Logger | Mesh | Group


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_in(optimizer: Optimizer) -> Iterator[Optimizer]:
    """`optimizer`, and then those that it wraps, at any depth."""
    yield optimizer
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, Optimizer) and item is not optimizer:
                yield from optimizers_in(item)


def keep_only(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Take all other parameters out of its groups, and of those of the optimizers that it wraps."""
    kept = set(map(id, parameters))
    for each in optimizers_in(optimizer):
        for group in each.param_groups:
            group["params"][:] = [
                parameter for parameter in group["params"] if id(parameter) in kept
            ]


def copy_onto(optimizer: Optimizer, replace: Callable[[Tensor], Tensor]) -> Optimizer:
    """A copy without hooks, in which each tensor `x` is `replace(x)`. Stepping it leaves the original alone.

    No constructor runs, since we cannot know its arguments. `copy.deepcopy` would drop all attributes but torch's own.
    """
    return _Copier(replace).copy(optimizer)


class _Copier:
    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self._replace = replace
        self._copies: dict[int, Any] = {}  # by the original's id, so that what was shared is shared

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = self._make(value)
        return self._copies[id(value)]

    def _make(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._replace(value)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__))
        if type(value) in (list, tuple, set):
            return type(value)(map(self.copy, value))
        if type(value) in (dict, OrderedDict, defaultdict):
            twin = self._copies[id(value)] = copy.copy(value)
            twin.clear()
            twin.update((self.copy(key), self.copy(item)) for key, item in value.items())
            return twin
        if isinstance(value, _SHARED) or not hasattr(value, "__dict__"):
            return value
        return self._make_object(value)

    def _make_object(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Optimizer) and hasattr(
            kind, "__del__"
        ):  # it would free what the original still uses
            kind = type(kind.__name__, (kind,), {"__del__": lambda _: None})
        elif hasattr(kind, "__del__") or kind.__new__ is not object.__new__:
            return value  # it stands for something outside Python's objects, such as a file
        twin = self._copies[id(value)] = object.__new__(kind)
        for name, item in vars(value).items():
            if not isinstance(value, Optimizer):
                vars(twin)[name] = self.copy(item)
            elif name.endswith("_hooks"):
                vars(twin)[name] = OrderedDict()
            elif name not in _ATTACHED or not (callable(item) or isinstance(item, Tensor)):
                vars(twin)[name] = self.copy(item)
        return twin
