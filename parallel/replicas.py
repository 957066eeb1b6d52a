"""Replicated parameters that each rank uses for only its own tokens or heads, so that their gradients are partial."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from .collectives import sum_gradient
from .group import Group
from .mesh import Mesh

Module = TypeVar("Module", bound=nn.Module)
Result = TypeVar("Result")


def call_with_summed_gradients(
    module: nn.Module, group: Group, function: Callable[..., Result], /, *args: object, **kwargs: object
) -> Result:
    """Call `function` while each parameter of `module` reads as one whose gradient is summed over `group`."""
    if group.size == 1 or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # An entry in a module's `__dict__` shadows the parameter, and leaves `parameters()` as wrappers expect it.
    places = [(vars(owner), *named) for owner in module.modules() for named in owner.named_parameters(recurse=False)]
    try:
        for attributes, name, parameter in places:
            attributes[name] = sum_gradient(parameter, group)
        return function(*args, **kwargs)
    finally:
        for attributes, name, _ in places:
            attributes.pop(name, None)


@dataclass(eq=False)
class _SummingForward:
    module: nn.Module
    group: Group
    forward: Callable[..., object]

    def __call__(self, *args: object, **kwargs: object) -> object:
        return call_with_summed_gradients(self.module, self.group, self.forward, *args, **kwargs)


def sum_gradients(module: Module, mesh: Mesh) -> Module:
    """Mark a replicated module that sees only a part of the input on each rank, such as a norm under sequence
    parallelism: the gradients of its parameters are summed over the TP group during backward. Returns `module`.
    """
    if not sums_gradients(module):
        # Inside `forward` rather than in a hook, because FSDP2 and ZeRO-3 gather the parameters in theirs.
        module.forward = _SummingForward(module, mesh.tp, module.forward)
    return module


def sums_gradients(module: nn.Module) -> bool:
    return isinstance(module.forward, _SummingForward)
