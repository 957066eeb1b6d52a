"""PyTorch's private names that this package relies on, so that a new release changes one file.

What a module keeps about its hooks is in `layers/watchers.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

# These are aliases and not functions of ours, because torch.compile knows them by identity.
# Inside the first, operations treat a subclass of Tensor as a plain tensor.
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
# The second stops the run from the device, without the host waiting for the condition.
assert_on_device = torch._assert_async


def default_store() -> dist.Store:
    """Return the store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    """End every process group without waiting for its collectives."""
    dist.distributed_c10d._abort_process_group()


def nvlink_counts(index: int) -> list[int]:
    """Return the number of NVLinks from GPU `index` to each GPU, or nothing if that is unknown."""
    c10d: Any = torch._C._distributed_c10d
    try:
        links = c10d._detect_dma_connectivity(torch.autograd.DeviceType.CUDA, "nvlink")
    except (RuntimeError, AttributeError):  # It needs NVML, and a build with symmetric memory.
        return []
    return links.matrix[index]


def symmetric_memory() -> ModuleType:
    """Import the module for memory that the GPUs of one host share. Some builds lack it."""
    import torch.distributed._symmetric_memory as module

    return module


def storage_id(x: Tensor) -> int:
    """Return a number that all views of one storage share, even of an empty or a meta one."""
    return x.untyped_storage()._cdata


def foreach_norm(tensors: list[Tensor], norm_type: float, dtype: torch.dtype) -> Sequence[Tensor]:
    """Return each tensor's norm in `dtype`. A GPU needs only a few kernels for all of them."""
    return torch._foreach_norm(tensors, norm_type, dtype)


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return the parameters of `module` itself, even where an attribute shadows one."""
    return module._parameters


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the buffers of `module` itself that its state dict holds."""
    transient = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name not in transient}


def wrap_total_norm(wrap: Wrapper) -> None:
    """Wrap `torch.nn.utils.get_total_norm`, also where torch's `clip_grad_norm_` calls it."""
    wrapped = wrap(clip_grad._get_total_norm)
    # `clip_grad_norm_` looks this name up at each call, so it is right however it was imported.
    clip_grad._get_total_norm = wrapped
    nn.utils.get_total_norm = wrapped


def wrap_unscaling(wrap: Wrapper) -> None:
    """Wrap the method in which `GradScaler` unscales gradients and looks for an overflow."""
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = wrap(scaler._unscale_grads_)


def disable_aliasing_check() -> None:
    """Turn off a check of custom operators that fails on any subclass of Tensor.

    It runs on a compiled graph's first call, in the releases that have it.
    """
    from torch._functorch import config

    if hasattr(config, "check_custom_op_aliasing"):
        config.check_custom_op_aliasing = False
