"""The one path by which a plan shards a model."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from ..parallel.communication.mesh import Mesh
from .roles import Plan, Role, Several

# Takes a module, its role and the mesh, and returns the module that stands in its place.
Sharder = Callable[[Any, Any, Mesh], nn.Module]


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` is `path`, but for any parts of it that are `*`."""
    if not path:  # the model itself, which no `*` means
        return not pattern
    wanted = pattern.split(".")
    parts = path.split(".")
    if len(wanted) != len(parts):
        return False
    return all(each in ("*", part) for each, part in zip(wanted, parts, strict=True))


def resolve(model: nn.Module, plan: Plan) -> dict[str, Role]:
    """Return the role of each module of `model` that a pattern matches, by the module's path."""
    roles: dict[str, Role] = {}
    for path, _ in model.named_modules():
        for pattern, role in plan.items():
            if matches(pattern, path):
                roles[path] = role if isinstance(role, Role) else Several(tuple(role))
    return roles


def resolve_all(model: nn.Module, plan: Plan) -> dict[str, Role]:
    """Resolve a user's plan, in which every pattern must match a module and have a role."""
    paths = [path for path, _ in model.named_modules()]
    for pattern, value in plan.items():
        values = value if isinstance(value, list | tuple) else [value]
        if not isinstance(pattern, str) or not all(isinstance(each, Role) for each in values):
            raise ValueError(
                f"a plan maps paths to roles such as tpa.MLPParallel, got {pattern!r}: {value!r}"
            )
        if not any(matches(pattern, path) for path in paths):
            known = {re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths}
            closest = difflib.get_close_matches(pattern, sorted(known), n=3, cutoff=0)
            raise ValueError(
                f"the plan's pattern {pattern!r} matches no module of {type(model).__name__}; "
                f"the closest paths are {', '.join(map(repr, closest))}"
            )
    return resolve(model, plan)


def each_role(roles: Mapping[str, Role]) -> Iterator[tuple[str, Role]]:
    """Yield the paths and the roles of a resolved plan. A path with several comes once for each."""
    for path, role in roles.items():
        for each in role.roles if isinstance(role, Several) else [role]:
            yield path, each


def check_plan(model: nn.Module, roles: Mapping[str, Role]) -> None:
    """Raise a ValueError unless every role fits the module at its path. It changes nothing."""
    for path, role in each_role(roles):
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
    for path, role in each_role(roles):
        sharder = sharders.get(type(role))
        if sharder is None:
            continue
        module = model.get_submodule(path)
        sharded = sharder(module, role, mesh)
        if sharded is not module:
            model.set_submodule(path, sharded)
