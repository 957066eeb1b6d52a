"""The one place that asks what runs around a module's `forward`: hooks, and a patch.

There are two questions. A shortcut that skips a module's call needs to know whether *anyone*
watches it. A guard needs to know whether *the user* does, since the hooks of FSDP2, DeepSpeed and
transformers know nothing of features and so are right on shards.
"""

from functools import partial
from types import FunctionType, MethodType

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

# transformers decorates some of its modules with `kernels`.
_LIBRARIES = ("torch.", "deepspeed.", "transformers.", "kernels.", "tp_attention.")


def has_forward_hook(module: nn.Module) -> bool:
    """Whether anyone has a hook before or after the module's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_forward_pre_hook(module: nn.Module) -> bool:
    """Whether anyone has a hook before the module's `forward`."""
    return bool(module._forward_pre_hooks)


def has_backward_hook(module: nn.Module) -> bool:
    """Whether anyone has a hook before or after the module's backward."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_own_forward(module: nn.Module) -> bool:
    """Whether anyone has given this one module another `forward` than its class has."""
    return "forward" in module.__dict__


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling the module would run its class's `forward` and nothing else."""
    # Written out, because a decode step asks this of every projection.
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def has_global_forward_hook() -> bool:
    """Whether a forward hook is registered for all modules."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_global_hook() -> bool:
    """Whether a hook of any kind is registered for all modules."""
    return bool(torch_module._has_any_global_hook())


def hook_count() -> int:
    """Return how many hooks have ever been registered in this process."""
    return RemovableHandle.next_id


def has_users_hook(module: nn.Module) -> bool:
    """Whether the user has a hook before or after the module's `forward`."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(is_library_code(hook) for hook in hooks)


def has_users_patch(module: nn.Module) -> bool:
    """Whether the user has given this one module another `forward`."""
    forward = module.__dict__.get("forward")
    return forward is not None and not is_library_code(forward)


def has_users_hook_or_patch(module: nn.Module) -> bool:
    """Whether any code of the user's runs when the module is called."""
    return has_users_hook(module) or has_users_patch(module)


def output_hooks(module: nn.Module) -> list[object]:
    """The hooks that see the output of the module, or of any module inside it."""
    return [hook for part in module.modules() for hook in part._forward_hooks.values()]


def is_library_code(code: object) -> bool:
    """Whether a function or a callable object comes from us or from a library that we know.

    A function is judged by where it was written, since `functools.wraps` lends a user's function
    the name of another.
    """
    if isinstance(code, partial):
        return is_library_code(code.func)
    if isinstance(code, MethodType):
        return is_library_code(code.__func__)
    if not isinstance(code, FunctionType):
        return type(code).__module__.startswith(_LIBRARIES)
    if not code.__globals__.get("__name__", "").startswith(_LIBRARIES):
        return False
    wrapped = getattr(code, "__wrapped__", None)
    return wrapped is None or is_library_code(wrapped)


def take_hooks(module: nn.Module, original: nn.Module) -> None:
    """Give a module the hooks of the one that it replaces. Their handles go on working."""
    for name, table in vars(original).items():
        if "hook" in name and ("forward" in name or "backward" in name):
            vars(module)[name] = table


def remove_output_hooks_from(module: nn.Module, source: str) -> None:
    """Remove the module's output hooks that were written in the Python module `source`."""
    for key, hook in list(module._forward_hooks.items()):
        if getattr(hook, "__module__", None) == source:
            del module._forward_hooks[key]
