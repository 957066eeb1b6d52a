"""Replicated parameters that each rank uses for only its own tokens or heads, so that their gradients are partial."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .collectives import Group, sum_gradient
from .mesh import Mesh


def call_with_summed_gradients(
    module: nn.Module, group: Group, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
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


def sum_gradients(module: nn.Module, mesh: Mesh) -> nn.Module:
    """Mark a replicated module that sees only a part of the input on each rank, such as a norm under sequence
    parallelism: the gradients of its parameters are summed over the TP group during backward. Returns `module`.
    """
    if not sums_gradients(module):
        # Inside `forward` rather than in a hook, because FSDP2 and ZeRO-3 gather the parameters in theirs.
        module.forward = partial(call_with_summed_gradients, module, mesh.tp, module.forward)
    return module


def sums_gradients(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) is call_with_summed_gradients
