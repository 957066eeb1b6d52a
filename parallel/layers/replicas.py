"""Parameters that every rank holds whole but uses for only its own tokens or heads.

Each rank finds only a part of such a parameter's gradient, so the parts have to be added up.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from ..communication.collectives import paired, sum_gradient
from ..communication.group import Group
from ..communication.mesh import Mesh

Module = TypeVar("Module", bound=nn.Module)
Result = TypeVar("Result")
Substitutes = Mapping[tuple[nn.Module, str], Tensor]  # by a parameter's module and its name there


def call_with_parameters(
    substitutes: Substitutes, function: Callable[..., Result], /, *args: object, **kwargs: object
) -> Result:
    """Call `function` while some parameters read as other tensors, such as their casts.

    Unlike `torch.func.functional_call`, it runs no hooks, and it leaves `parameters()` as FSDP2
    and ZeRO-3 expect it: an entry in a module's `__dict__` only shadows the parameter.
    """
    try:
        for (module, name), tensor in substitutes.items():
            vars(module)[name] = tensor
        return function(*args, **kwargs)
    finally:
        for module, name in substitutes:
            vars(module).pop(name, None)


def call_with_summed_gradients(
    module: nn.Module,
    group: Group,
    function: Callable[..., Result],
    /,
    *args: object,
    **kwargs: object,
) -> Result:
    """Call `function`, and have backward sum over `group` what it finds for `module`'s weights."""
    if group.size == 1 or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    summing = {}
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            summing[owner, name] = sum_gradient(parameter, group)
    return call_with_parameters(summing, function, *args, **kwargs)


@dataclass(eq=False)
class SummingForward:
    """The `forward` of a module that `sum_gradients` has marked."""

    module: nn.Module
    group: Group
    forward: Callable[..., object]

    def __call__(self, *args: object, **kwargs: object) -> object:
        return call_with_summed_gradients(self.module, self.group, self.forward, *args, **kwargs)


def sum_gradients(module: Module, mesh: Mesh) -> Module:
    """Have backward sum a replicated module's gradients over the TP group.

    Use it on a module that sees only a part of its input on each rank, such as a norm under
    sequence parallelism. Every rank must call it.

    Args:
        module: A module whose parameters every rank holds whole.
        mesh: The mesh from `tpa.init`.

    Returns:
        The same `module`.
    """
    if not sums_gradients(module):
        # It cannot be a hook, because FSDP2 and ZeRO-3 gather the parameters in theirs.
        module.forward = SummingForward(module, mesh.tp, module.forward)
    return module


def sums_gradients(module: nn.Module) -> bool:
    """Whether `sum_gradients` has marked the module."""
    return isinstance(module.forward, SummingForward)


@dataclass(eq=False)
class _AveragingHook:
    group: Group

    def __call__(self, gradient: Tensor) -> Tensor:
        return paired(gradient, self.group, self._average, lambda x: x)

    def _average(self, gradient: Tensor) -> Tensor:
        return self.group.all_reduce(gradient).div_(self.group.size)


@torch.compiler.disable
def average_over_cp(module: nn.Module, mesh: Mesh, is_wrapped: bool = False) -> None:
    """See to it that gradients get averaged, before a pass on only this CP rank's tokens.

    DDP, FSDP2 and ZeRO do that averaging. Where none of them is known to, each parameter gets a
    hook that does it in backward. Averaging twice does no harm.
    """
    if not torch.is_grad_enabled():
        return
    if DistributedDataParallel._get_active_ddp_module() is not None:
        is_wrapped = True
    for parameter in module.parameters():
        hooks = parameter._backward_hooks or {}
        ours = [key for key, hook in hooks.items() if isinstance(hook, _AveragingHook)]
        if is_wrapped and ours:
            del hooks[ours[0]]
        elif not is_wrapped and not ours and parameter.requires_grad:
            parameter.register_hook(unserializable_hook(_AveragingHook(mesh.cp)))
