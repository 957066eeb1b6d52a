"""The one path by which a plan shards a model."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..parallel.communication.mesh import Mesh
from .roles import Plan, Role

# Takes a module, its role and the mesh, and returns the module that stands in its place.
Sharder = Callable[[Any, Any, Mesh], nn.Module]


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` is `path`, but for any parts of it that are `*`."""
    wanted = pattern.split(".")
    parts = path.split(".")
    if len(wanted) != len(parts):
        return False
    return all(each in ("*", part) for each, part in zip(wanted, parts, strict=True))


def resolve(model: nn.Module, plan: Plan) -> dict[str, Role]:
    """Return the role of each module of `model` that a pattern matches, by the module's path."""
    roles = {}
    for path, _ in model.named_modules():
        for pattern, role in plan.items():
            if matches(pattern, path):
                roles[path] = role
    return roles


def check_plan(model: nn.Module, roles: Mapping[str, Role]) -> None:
    """Raise a ValueError unless every role fits the module at its path. It changes nothing."""
    for path, role in roles.items():
        role.check(path, model.get_submodule(path))


def apply_plan(
    model: nn.Module, roles: Mapping[str, Role], mesh: Mesh, sharders: Mapping[type[Role], Sharder]
) -> None:
    """Shard `model` in place. Every rank must call it.

    Args:
        model: A model that has passed `check_plan`.
        roles: The resolved plan.
        mesh: The ranks to shard over.
        sharders: What shards a module, for each kind of role. A kind that has none stays whole.
    """
    for path, role in roles.items():
        sharder = sharders.get(type(role))
        if sharder is not None:
            model.set_submodule(path, sharder(model.get_submodule(path), role, mesh))
