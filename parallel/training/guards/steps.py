"""Before any optimizer steps a shard, refuse an update that would not be one device's."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...communication.agreement import raise_on_all_ranks
from ...communication.group import Group
from ...sharding.inventory import local_part, locate, mesh_among
from ..clipping import norms_of
from ..optimizers.copies import parameters_of
from ..optimizers.trial import why_not_elementwise
from ..optimizers.whole import has_whole_tensors
from .accelerate import watch_accelerate
from .unsavable import UnsavableState, may_write_shards
from .weights import check_weights

_TOLERANCE = 1e-3  # of a gradient's norm. Replicas may add up their gradients in another order on each TP rank


@dataclass
class _Admitted:
    """An optimizer that may step the parameters that it had when it was last checked."""

    count: int
    group: Group  # silent if none of them is a shard
    replicated: list[Tensor]


_ADMITTED: WeakKeyDictionary[Optimizer, _Admitted] = WeakKeyDictionary()


@torch.compiler.disable
def check_step(optimizer: Optimizer, *_: object) -> None:
    """A hook for all optimizers. On one that has a shard, every rank of the TP group must call `step`."""
    admitted = check_optimizer(optimizer)
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if not (admitted.group.is_local or is_captured):
        _compare_ranks(optimizer, admitted)


def check_optimizer(optimizer: Optimizer) -> _Admitted:
    """Refuse an optimizer that would take shards for whole tensors. It is tried once, and again if it has grown."""
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if (known := _ADMITTED.get(optimizer)) and known.count == count:
        return known
    parameters = parameters_of(optimizer)
    places = locate(parameters)
    group = mesh_among(places).tp
    if any(places):
        watch_accelerate()
    if not group.is_local:
        check_weights(dict.fromkeys(place.layer for place in places if place))
        with raise_on_all_ranks(group):
            if reason := None if has_whole_tensors(optimizer) else why_not_elementwise(optimizer):
                raise ValueError(
                    f"{type(optimizer).__name__} would take each shard for a whole tensor: {reason}. Write "
                    "`optimizer = tpa.whole_tensor_optimizer(model, optimizer)`"
                )
        optimizer.register_state_dict_post_hook(_mark_state)
    replicated = [
        parameter for parameter, place in zip(parameters, places, strict=True) if place is None
    ]
    admitted = _ADMITTED[optimizer] = _Admitted(count, group, [] if group.is_local else replicated)
    return admitted


def _mark_state(_: Optimizer, state_dict: dict[str, Any]) -> None:
    if not may_write_shards():
        state_dict["state"] = UnsavableState(state_dict["state"])


def _compare_ranks(optimizer: Optimizer, admitted: _Admitted) -> None:
    """Parameters that every rank holds whole must get one update on all of them, or the model falls apart."""
    rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
    own = torch.tensor(
        [*rates, *_gradient_norms(admitted.replicated)], dtype=torch.float64, device="cpu"
    )
    rates_by_rank, norms = admitted.group.all_gather(own).split(
        [len(rates), len(admitted.replicated)], 1
    )
    if not torch.allclose(rates_by_rank, rates_by_rank[:1], rtol=1e-6, atol=0, equal_nan=True):
        raise ValueError(
            f"the ranks of a TP group have different learning rates, {rates_by_rank.tolist()}; step the scheduler "
            "on all of them, with the same arguments"
        )
    if not (
        admitted.replicated and norms.isfinite().all()
    ):  # after an overflow, a scaler skips the step
        return
    coarsest = max(
        torch.finfo(dtype).eps for dtype in {parameter.dtype for parameter in admitted.replicated}
    )
    sizes = norms.amax(0).clamp(
        min=0.01 * float(norms.max())
    )  # a gradient that is zero in theory is all rounding
    differs = norms.amax(0) - norms.amin(0) > max(_TOLERANCE, 4 * coarsest) * sizes
    if differs.any():
        index = int(differs.nonzero()[0])
        raise ValueError(
            "the ranks of a TP group have different gradients for a parameter that each holds whole, of shape "
            f"{tuple(admitted.replicated[index].shape)}, with the norms {norms[:, index].tolist()}. Likely causes: "
            "clipping by a norm that you computed from shards, in place of tpa.clip_grad_norm_; a loss computed from "
            "a sharded weight such as lm_head.weight, in place of calling the layer; different seeds on "
            "those ranks; or, with sequence parallelism, a module that needs tpa.parallel.sum_gradients"
        )


def _gradient_norms(parameters: list[Tensor]) -> list[float]:
    """0 where there is no gradient. It reads the device once."""
    gradients = {
        index: local_part(x.grad) for index, x in enumerate(parameters) if x.grad is not None
    }
    norms = [0.0] * len(parameters)
    if gradients:
        for index, norm in zip(
            gradients, norms_of(list(gradients.values()), 2).tolist(), strict=True
        ):
            norms[index] = norm
    return norms
