"""Put the guards into torch, once a process has joined other ranks. None changes a call that involves no shard.

torch has hooks for modules and optimizers. It has none for its norm, its loss scaler and its `save`, so we wrap those.
"""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...sharding.inventory import locate, mesh_among
from ..clipping import whole_norm
from ..optimizers.copies import parameters_of
from .accelerate import watch_accelerate
from .steps import check_step
from .unsavable import holds_shards, refuse_shards
from .wrappers import check_adoption


@cache
def install_guards() -> None:
    nn.modules.module.register_module_module_registration_hook(check_adoption)
    register_optimizer_step_pre_hook(check_step)
    watch_accelerate()
    # `clip_grad_norm_` looks this name up at each call, so it is right however it was imported.
    clip_grad._get_total_norm = nn.utils.get_total_norm = _over_all_shards(
        clip_grad._get_total_norm
    )
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = _sharing_overflow(scaler._unscale_grads_)
    torch.save = torch.serialization.save = _refusing_shards(torch.save)
    # This lint of custom ops, on a compiled graph's first call, fails on any subclass of Tensor, such as `RankLocal`.
    if hasattr(functorch_config, "check_custom_op_aliasing"):
        functorch_config.check_custom_op_aliasing = False


def _over_all_shards(get_total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(get_total_norm)
    def wrapper(
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        places = locate(tensors)
        if mesh_among(places).tp.is_local:
            return get_total_norm(tensors, norm_type, error_if_nonfinite, foreach)
        return whole_norm(tensors, places, norm_type, error_if_nonfinite)

    return wrapper


def _sharing_overflow(
    unscale: Callable[..., dict[torch.device, Tensor]],
) -> Callable[..., dict[torch.device, Tensor]]:
    """An overflow in one rank's shard makes all ranks skip the step and lower their scale."""

    @wraps(unscale)
    def wrapper(
        scaler: object, optimizer: Optimizer, *args: object, **kwargs: object
    ) -> dict[torch.device, Tensor]:
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        group = mesh_among(locate(parameters_of(optimizer))).tp
        for overflow in () if group.is_local else overflows.values():
            overflow.copy_(group.all_reduce(overflow).clamp(max=1))
        return overflows

    return wrapper


def _refusing_shards(save: Callable[..., None]) -> Callable[..., None]:
    """The shards would refuse by themselves, but only after torch has emptied the file."""

    @wraps(save)
    def wrapper(obj: object, *args: object, **kwargs: object) -> None:
        if holds_shards(obj):
            refuse_shards()
        save(obj, *args, **kwargs)

    return wrapper
