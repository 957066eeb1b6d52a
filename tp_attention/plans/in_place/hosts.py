"""What runs around the `forward` of a module that has a role, or that holds a part of one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.communication.collectives import sum_gradient
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.replicas import call_with_parameters
from ...parallel.layers.watchers import has_users_hook_or_patch
from ...parallel.sharding.shards import Sharded
from ..parts import find
from .mixins import mix_in
from .projections import Entrance, Projection


@dataclass(frozen=True)
class Argument:
    """An argument of `forward` that has to be changed on its way in."""

    name: str
    position: int | None  # None if it can only be a keyword
    change: Callable[[Tensor], Tensor]


class Host(Sharded):
    """What we add to such a module. `super().forward` is the module's own.

    Attributes:
        summed_parameters: Its own parameters of which each rank finds a term of the gradient, with
            the ranks that add those up.
        changed_arguments: The arguments that its heads get a share of.
        paths_on_shares: Its submodules that take or give only a rank's share.
        projection_paths: Those of them that are its blocks' projections.
        entrances: Those of its blocks.
    """

    summed_parameters: Mapping[str, Group] = {}
    changed_arguments: tuple[Argument, ...] = ()
    paths_on_shares: tuple[str, ...] = ()
    projection_paths: tuple[str, ...] = ()
    entrances: tuple[Entrance, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parts = {path: find(self, path) for path in self.paths_on_shares}
        self._refuse_hooks(parts)
        self._refuse_unsharded_adapters(parts)
        for entrance in self.entrances:
            entrance.forget()  # a pass may have ended early, as a recomputation does
            entrance.may_drop = any([getattr(part, "training", False) for part in parts.values()])

        values = list(args)
        for argument in self.changed_arguments:
            if isinstance(kwargs.get(argument.name), Tensor):
                kwargs[argument.name] = argument.change(kwargs[argument.name])
            elif argument.position is not None and argument.position < len(values):
                value = values[argument.position]
                if isinstance(value, Tensor):
                    values[argument.position] = argument.change(value)

        substitutes: dict[tuple[nn.Module, str], Tensor] = {}
        if torch.is_grad_enabled():
            for name, group in self.summed_parameters.items():
                substitutes[self, name] = sum_gradient(getattr(self, name), group)
        return call_with_parameters(substitutes, super().forward, *values, **kwargs)

    def _refuse_hooks(self, parts: Mapping[str, object]) -> None:
        for path, part in parts.items():
            if isinstance(part, nn.Module) and has_users_hook_or_patch(part):
                raise ValueError(
                    f"{path} in a {type(self).__name__} has a hook or a patched `forward`, which "
                    f"would see only this rank's share; hook the {type(self).__name__} itself"
                )

    def _refuse_unsharded_adapters(self, parts: Mapping[str, Any]) -> None:
        for path in self.projection_paths:
            part = parts[path]
            if isinstance(part, Projection):
                continue
            layers = [layer for layer in part.modules() if layer._parameters]
            sharded = sum(isinstance(layer, Projection) for layer in layers)
            # Beside the projection itself, each adapter has one sharded factor and one whole one.
            if len(layers) != 2 * sharded - 1:
                raise ValueError(
                    f"{path} in a {type(self).__name__} was replaced, or has an adapter that is "
                    "not sharded; use tpa.get_peft_model or tpa.load_adapter"
                )


def as_host(module: nn.Module, mesh: Mesh) -> Host:
    host = mix_in(module, Host)
    host.mesh = mesh
    return host


def sum_parameter(owner: nn.Module, name: str, mesh: Mesh, group: Group) -> None:
    """Have backward add up over `group` the gradient of one of the owner's own parameters."""
    host = as_host(owner, mesh)
    host.summed_parameters = {**host.summed_parameters, name: group}


def change_argument(host: Host, name: str, change: Callable[[Tensor], Tensor]) -> None:
    """Apply `change` to that argument of the module's `forward`, if it has one of that name."""
    own_forward = super(Host, host).forward
    for position, parameter in enumerate(inspect.signature(own_forward).parameters.values()):
        if parameter.name == name:
            is_keyword = parameter.kind is parameter.KEYWORD_ONLY
            argument = Argument(name, None if is_keyword else position, change)
            host.changed_arguments = (*host.changed_arguments, argument)
