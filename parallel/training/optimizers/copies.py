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

# A copy leaves out what others attach to an optimizer: a scheduler's wrapper of `step`, which would
# step the original, and what GradScaler has found.
_ATTACHED = ("step", "found_inf", "grad_scale")
# A copy refers to the same objects of these types as the original does.
_NOT_COPIED = type | ModuleType | FunctionType | logging.Logger | Mesh | Group


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_in(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield `optimizer`, and then those that it wraps, at any depth."""
    yield optimizer
    for attribute in vars(optimizer).values():
        for item in _items_of(attribute):
            if isinstance(item, Optimizer) and item is not optimizer:
                yield from optimizers_in(item)


def _items_of(attribute: object) -> Iterable[object]:
    """Return what a container holds, or else the attribute alone."""
    if isinstance(attribute, dict):
        return attribute.values()
    if isinstance(attribute, list | tuple):
        return attribute
    return [attribute]


def keep_only(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Take all other parameters out of the optimizer, and out of those that it wraps."""
    kept = {id(parameter) for parameter in parameters}
    for inner in optimizers_in(optimizer):
        for group in inner.param_groups:
            group["params"][:] = [x for x in group["params"] if id(x) in kept]


def copy_onto(optimizer: Optimizer, replace: Callable[[Tensor], Tensor]) -> Optimizer:
    """Return a copy without hooks, in which each tensor `x` is `replace(x)`.

    Stepping the copy leaves the original alone. No constructor runs, since we cannot know its
    arguments, and `copy.deepcopy` would drop all attributes but torch's own.
    """
    return _Copier(replace).copy(optimizer)


class _Copier:
    """Makes a deep copy in which whatever the original shares is shared too."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self._replace = replace
        self._copies: dict[int, Any] = {}  # By the id of the original.

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = self._new_copy(value)
        return self._copies[id(value)]

    def _new_copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._replace(value)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__))
        if type(value) in (list, tuple, set):
            return type(value)(self.copy(item) for item in value)
        if type(value) in (dict, OrderedDict, defaultdict):
            return self._copy_dict(value)
        if isinstance(value, _NOT_COPIED) or not hasattr(value, "__dict__"):
            return value
        return self._copy_object(value)

    def _copy_dict(self, original: dict) -> dict:
        twin = copy.copy(original)  # This keeps a defaultdict's factory.
        twin.clear()
        self._copies[id(original)] = twin  # Its items may refer back to it.
        for key, item in original.items():
            twin_key = self.copy(key)
            twin[twin_key] = self.copy(item)
        return twin

    def _copy_object(self, original: object) -> object:
        cls: Any = type(original)
        is_optimizer = isinstance(original, Optimizer)
        if is_optimizer and hasattr(cls, "__del__"):
            # The copy's destructor would free what the original still uses.
            cls = type(cls.__name__, (cls,), {"__del__": lambda _: None})
        elif hasattr(cls, "__del__") or cls.__new__ is not object.__new__:
            return original  # It stands for something outside Python's objects, such as a file.

        twin = object.__new__(cls)
        self._copies[id(original)] = twin  # Its attributes may refer back to it.
        for name, attribute in vars(original).items():
            if is_optimizer and name.endswith("_hooks"):
                vars(twin)[name] = OrderedDict()
            elif not (is_optimizer and _is_attached(name, attribute)):
                vars(twin)[name] = self.copy(attribute)
        return twin


def _is_attached(name: str, attribute: object) -> bool:
    # A plain number under such a name is the optimizer's own, such as its count of steps.
    return name in _ATTACHED and (callable(attribute) or isinstance(attribute, Tensor))
