"""Put the guards into torch, once a process has joined other ranks.

No guard changes a call that involves no shard. torch has hooks for modules and optimizers. It has
none for its norm, its loss scaler and its `save`, so we wrap those.
"""

from collections.abc import Callable, Iterable
from functools import cache, wraps

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...sharding.inventory import locate, mesh_among
from ...torch_private import disable_aliasing_check, wrap_total_norm, wrap_unscaling
from ..clipping import whole_norm
from ..optimizers.copies import parameters_of
from .accelerate import watch_accelerate
from .steps import check_step
from .unsavable import holds_shards, refuse_shards
from .wrappers import check_adoption

Overflows = dict[torch.device, Tensor]  # For each device, 1 if a gradient on it is not finite.


@cache
def install_guards() -> None:
    """Install all guards, once in a process."""
    register_module_module_registration_hook(check_adoption)
    register_optimizer_step_pre_hook(check_step)
    watch_accelerate()
    wrap_total_norm(_over_all_shards)
    wrap_unscaling(_sharing_overflow)
    torch.save = _refusing_shards(torch.save)
    torch.serialization.save = torch.save
    disable_aliasing_check()  # It would fail on `RankLocal`.


def _over_all_shards(get_total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make torch's norm of shards the norm of the whole tensors."""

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


def _sharing_overflow(unscale: Callable[..., Overflows]) -> Callable[..., Overflows]:
    """Make all ranks skip the step and lower their scale when one rank's shard overflows."""

    @wraps(unscale)
    def wrapper(scaler: object, optimizer: Optimizer, *args: object, **kwargs: object) -> Overflows:
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        group = mesh_among(locate(parameters_of(optimizer))).tp
        if not group.is_local:
            for overflow in overflows.values():
                overflow.copy_(group.all_reduce(overflow).clamp(max=1))
        return overflows

    return wrapper


def _refusing_shards(save: Callable[..., None]) -> Callable[..., None]:
    """Refuse shards at once. They would refuse too, but only after torch has emptied the file."""

    @wraps(save)
    def wrapper(obj: object, *args: object, **kwargs: object) -> None:
        if holds_shards(obj):
            refuse_shards()
        save(obj, *args, **kwargs)

    return wrapper
