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
from .weights import check_places

# As a share of a gradient's norm. Replicas may add up their gradients in another order on each TP
# rank.
_TOLERANCE = 1e-3


@dataclass
class _CheckedOptimizer:
    """What was found when an optimizer last passed `check_optimizer`.

    Attributes:
        parameter_count: The number of parameters that it had.
        group: The TP group of its shards, or a single rank if it has none.
        replicated: Its parameters that every rank of that group holds whole.
    """

    parameter_count: int
    group: Group
    replicated: list[Tensor]


_CHECKED: WeakKeyDictionary[Optimizer, _CheckedOptimizer] = WeakKeyDictionary()


@torch.compiler.disable
def check_step(optimizer: Optimizer, *_: object) -> None:
    """Run as a hook before the step of every optimizer.

    If the optimizer has a shard, every rank of the TP group must call its `step`.
    """
    checked = check_optimizer(optimizer)
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if not checked.group.is_local and not is_capturing:
        _compare_ranks(optimizer, checked)


def check_optimizer(optimizer: Optimizer) -> _CheckedOptimizer:
    """Refuse an optimizer that would take shards for whole tensors. Every rank must call it.

    The optimizer is tried once, and again if it has got more parameters.
    """
    parameter_count = sum(len(group["params"]) for group in optimizer.param_groups)
    checked = _CHECKED.get(optimizer)
    if checked is not None and checked.parameter_count == parameter_count:
        return checked

    parameters = parameters_of(optimizer)
    places = locate(parameters)
    sharded = [(place.layer, place.name) for place in places if place is not None]
    if sharded:
        watch_accelerate()

    group = mesh_among(places).tp
    replicated = []
    if not group.is_local:
        check_places(sharded)
        with raise_on_all_ranks(group):
            _check_may_step_shards(optimizer)
        optimizer.register_state_dict_post_hook(_make_state_unsavable)
        replicated = [x for x, place in zip(parameters, places, strict=True) if place is None]

    checked = _CheckedOptimizer(parameter_count, group, replicated)
    _CHECKED[optimizer] = checked
    return checked


def _check_may_step_shards(optimizer: Optimizer) -> None:
    if has_whole_tensors(optimizer):
        return
    reason = why_not_elementwise(optimizer)
    if reason is not None:
        raise ValueError(
            f"{type(optimizer).__name__} would take each shard for a whole tensor: {reason}. "
            "Write `optimizer = tpa.whole_tensor_optimizer(model, optimizer)`"
        )


def _make_state_unsavable(_: Optimizer, state_dict: dict[str, Any]) -> None:
    if not may_write_shards():
        state_dict["state"] = UnsavableState(state_dict["state"])


def _compare_ranks(optimizer: Optimizer, checked: _CheckedOptimizer) -> None:
    """Check in one collective that all ranks will update their replicated parameters alike.

    Otherwise the copies would drift apart, and the ranks would no longer run one model.
    """
    own_rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
    own_norms = _gradient_norms(checked.replicated)
    own = torch.tensor(own_rates + own_norms, dtype=torch.float64, device="cpu")
    rates, norms = checked.group.all_gather(own).split([len(own_rates), len(own_norms)], 1)
    _check_same_rates(rates)
    _check_same_gradients(norms, checked.replicated)


def _check_same_rates(rates: Tensor) -> None:
    """Compare the learning rates, (ranks, groups)."""
    if not torch.allclose(rates, rates[:1], rtol=1e-6, atol=0, equal_nan=True):
        raise ValueError(
            f"the ranks of a TP group have different learning rates, {rates.tolist()}; "
            "step the scheduler on all of them, with the same arguments"
        )


def _check_same_gradients(norms: Tensor, parameters: list[Tensor]) -> None:
    """Compare the norms of the gradients, (ranks, parameters)."""
    if not parameters or not norms.isfinite().all():  # After an overflow, a scaler skips the step.
        return
    dtypes = {parameter.dtype for parameter in parameters}
    coarsest_epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
    tolerance = max(_TOLERANCE, 4 * coarsest_epsilon)

    largest = norms.amax(0)
    # A gradient that is zero in theory is all rounding, so it is measured against the others.
    scale = largest.clamp(min=0.01 * float(norms.max()))
    differs = largest - norms.amin(0) > tolerance * scale
    if differs.any():
        index = int(differs.nonzero()[0])
        raise ValueError(
            "the ranks of a TP group have different gradients for a parameter that each holds "
            f"whole, of shape {tuple(parameters[index].shape)}, "
            f"with the norms {norms[:, index].tolist()}. Likely causes: "
            "clipping by a norm that you computed from shards, in place of tpa.clip_grad_norm_; "
            "a loss computed from a sharded weight such as lm_head.weight, "
            "in place of calling the layer; "
            "different seeds on those ranks; "
            "or, with sequence parallelism, a module that needs tpa.parallel.sum_gradients"
        )


def _gradient_norms(parameters: list[Tensor]) -> list[float]:
    """Return the norm of each gradient, or 0 where there is none. It reads the device once."""
    gradients = {
        index: local_part(parameter.grad)
        for index, parameter in enumerate(parameters)
        if parameter.grad is not None
    }
    norms = [0.0] * len(parameters)
    if gradients:
        computed = norms_of(list(gradients.values()), norm_type=2).tolist()
        for index, norm in zip(gradients, computed, strict=True):
            norms[index] = norm
    return norms
