"""A user's hook on a block's projection sees, and may change, the tensors that it would on one device.

On its own it would see a share of the features, or one term of a sum. So a hooked projection gets collectives of its
own, and every rank needs the same hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..communication.collectives import gather_slices, keep_slice, share_gradient, sum_gradient, sum_partials
from ..sharding.shards import Sharded
from .linear import added_once

# Their hooks gather weights or collect outputs, and know nothing of features. transformers decorates with `kernels`.
_LIBRARIES = ("torch.", "deepspeed.", "transformers.", "kernels.", "tp_attention.")


def users_hooks(module: nn.Module) -> int:
    """How many forward hooks the user has put on it."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return 0
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return sum(not is_a_librarys(hook) for hook in hooks)


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_patched(module: nn.Module) -> bool:
    """Whether the user has given this one module another `forward`."""
    forward = vars(module).get("forward")
    return forward is not None and not is_a_librarys(forward)


def has_hook_or_patch(module: nn.Module) -> bool:
    return bool(users_hooks(module)) or is_patched(module)


def call_column(layer: nn.Module, x: Tensor) -> Tensor:
    """This rank's columns of `layer(x)`, inside a block. `layer` may be an adapter around the sharded one."""
    base = _sharded_part(layer)
    group, shard = base.mesh.tp, base.shards["weight"]

    def whole(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        own = share_gradient(forward(sum_gradient(x, group)), base.holders)
        return gather_slices(own, group, -1, shard.slices)

    with _around_forward(layer, whole):
        out = layer(share_gradient(x, group))
    return sum_gradient(out, group)[..., shard.own.start : shard.own.stop].contiguous()


def call_row(layer: nn.Module, x: Tensor) -> Tensor:
    """A term of `layer(x)` that adds up over the ranks, inside a block."""
    base = _sharded_part(layer)
    group, slices = base.mesh.tp, base.shards["weight"].slices

    def whole(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        return sum_partials(forward(keep_slice(x, group, -1, slices)), group)

    with _around_forward(layer, whole):
        out = layer(gather_slices(x, group, -1, slices))
    term = added_once(out.clone(), base.mesh)  # the hook may keep `out`, and the sum is taken in place
    assert term is not None
    return term


def is_a_librarys(function: Any) -> bool:
    """By where its code was written, since `functools.wraps` lends a user's function the name of another."""
    if isinstance(function, partial):
        return is_a_librarys(function.func)
    if isinstance(function, MethodType):
        return is_a_librarys(function.__func__)
    if not isinstance(function, FunctionType):
        return type(function).__module__.startswith(_LIBRARIES)
    wrapped = getattr(function, "__wrapped__", None)
    is_inside = function.__globals__.get("__name__", "").startswith(_LIBRARIES)
    return is_inside and (wrapped is None or is_a_librarys(wrapped))


def take_hooks(module: nn.Module, original: nn.Module) -> None:
    """Give a module the hooks of the one that it replaces. Their handles go on working."""
    for name, table in vars(original).items():
        if "hook" in name and ("forward" in name or "backward" in name):
            vars(module)[name] = table


def _sharded_part(layer: nn.Module) -> Sharded:
    return next(part for part in layer.modules() if isinstance(part, Sharded))


@contextmanager
def _around_forward(layer: nn.Module, wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Hooks run outside `forward`, so this is the only place between them and the shards."""
    vars(layer)["forward"] = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        del vars(layer)["forward"]
