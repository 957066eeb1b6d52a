"""Replicated parameters that each rank uses for only its own tokens or heads, so that their gradients are partial."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from ..communication.collectives import paired, sum_gradient
from ..communication.group import Group
from ..communication.mesh import Mesh

Module = TypeVar("Module", bound=nn.Module)
Result = TypeVar("Result")


def call_with_summed_gradients(
    module: nn.Module,
    group: Group,
    function: Callable[..., Result],
    /,
    *args: object,
    **kwargs: object,
) -> Result:
    """Call `function` while each parameter of `module` reads as one whose gradient is summed over `group`."""
    if group.size == 1 or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # An entry in a module's `__dict__` shadows the parameter, and leaves `parameters()` as wrappers expect it.
    places = [
        (vars(owner), *named)
        for owner in module.modules()
        for named in owner.named_parameters(recurse=False)
    ]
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


@dataclass(eq=False)
class _Average:
    group: Group

    def __call__(self, gradient: torch.Tensor) -> torch.Tensor:
        return paired(
            gradient,
            self.group,
            lambda x: self.group.all_reduce(x).div_(self.group.size),
            lambda x: x,
        )


@torch.compiler.disable
def average_over_cp(module: nn.Module, mesh: Mesh, is_wrapped: bool = False) -> None:
    """Before a pass in which `module` sees only this rank's tokens: see to it that its gradients get averaged.

    DDP, FSDP2 and ZeRO do that. Where none is known to, each parameter does it in backward; twice does no harm.
    """
    if not torch.is_grad_enabled():
        return
    is_wrapped |= DistributedDataParallel._get_active_ddp_module() is not None
    for parameter in module.parameters():
        hooks = parameter._backward_hooks or {}
        ours = [key for key, hook in hooks.items() if isinstance(hook, _Average)]
        if is_wrapped and ours:
            del hooks[ours[0]]
        elif not (is_wrapped or ours) and parameter.requires_grad:
            parameter.register_hook(unserializable_hook(_Average(mesh.cp)))
