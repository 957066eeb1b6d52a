"""Find out what an optimizer needs to see, by stepping small copies of it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .copies import copy_onto, keep_only, optimizers_in, parameters_of

_WHOLE, _PART = (
    12,
    7,
)  # the size of each dimension of a small parameter, and of the corner that stands for a shard
_TOLERANCE = 1e-3  # of an update's norm
_RATE = 0.05  # the optimizer's own may be 0, at the start of a warm-up

# By how much the gradients outside the corner exceed those within, step by step. Adam would hide a steady factor.
_CONTRASTS = (30.0, 0.1, 5.0, 1.0)


@dataclass
class _Outcome:
    updates: list[Tensor]  # of each parameter
    has_other_shapes: bool  # in its state, such as a preconditioner that comes into use only later
    has_double_state: bool  # for some parameter, both in a wrapper and in what that wraps


def why_not_elementwise(optimizer: Optimizer) -> str | None:
    """None if stepping a part of each tensor gives that part of the whole's step, so that shards may be stepped."""
    try:
        whole, part = _run(optimizer, _WHOLE), _run(optimizer, _PART)
    except Exception as error:  # the user's code can raise anything
        return f"a trial of its step on small tensors fails with {error!r}"
    if whole.has_other_shapes or not _are_equal(
        [_corner(x, _PART) for x in whole.updates], part.updates
    ):
        return "its update of an element depends on other elements, or on the tensor's shape"
    is_wrapper = (
        len(list(optimizers_in(optimizer))) > 1
    )  # it may wait for more steps, and what it wraps is tried too
    if not is_wrapper and not any(x.any() for x in whole.updates):
        return "its `step` changes nothing, so we cannot see how it updates"
    return None


def why_not_tensorwise(optimizer: Optimizer) -> str | None:
    """None if it steps each tensor alike whichever others it has, so that the tensors may be dealt out."""
    try:
        raise_on_all_ranks, apart = _run(optimizer, _WHOLE), _run(optimizer, _WHOLE, every=2)
    except Exception as error:
        return f"a trial of its step on small tensors fails with {error!r}"
    if not _are_equal(raise_on_all_ranks.updates[::2], apart.updates):
        return "its update of one tensor depends on the others. If it clips, turn that off and call tpa.clip_grad_norm_"
    if raise_on_all_ranks.has_double_state:
        return "both it and an optimizer inside it keep a state for one parameter"
    return None


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(
        (a - b).norm() <= _TOLERANCE * b.norm() + 1e-6 for a, b in zip(first, second, strict=True)
    )


def _run(optimizer: Optimizer, size: int, every: int = 1) -> _Outcome:
    devices = list({x.device for x in parameters_of(optimizer) if x.is_cuda})
    with (
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            return _step(_small_copy(optimizer, size, keeps_state=False), size, every)
        except Exception:  # it may have made its state in its constructor
            return _step(_small_copy(optimizer, size, keeps_state=True), size, every)


def _small_copy(optimizer: Optimizer, size: int, keeps_state: bool) -> Optimizer:
    """Whatever has a parameter's shape, such as a master copy, shrinks with the parameters and gets their values."""
    shapes = {x.shape for x in parameters_of(optimizer)}
    trained = set(map(id, parameters_of(optimizer)))

    def shrink(x: Tensor) -> Tensor:
        if id(x) in trained:
            return nn.Parameter(_values(x, size, seed=0, contrast=8.0).abs())
        if x.ndim and x.shape in shapes:
            return _values(x, size, seed=0, contrast=8.0).abs()
        return x.detach().clone()

    twin = copy_onto(optimizer, shrink)
    for each in optimizers_in(twin):
        if not keeps_state:
            getattr(each, "state", {}).clear()
        for group in each.param_groups:
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(_RATE)
            elif group.get("lr") is not None:
                group["lr"] = _RATE
    return twin


def _step(twin: Optimizer, size: int, every: int) -> _Outcome:
    """Step every `every`-th parameter, as if the optimizer had no others."""
    numbered = list(enumerate(parameters_of(twin)))[::every]
    keep_only(twin, [parameter for _, parameter in numbered])
    starts = [parameter.detach().clone() for _, parameter in numbered]
    for step, contrast in enumerate(_CONTRASTS):
        for number, parameter in numbered:
            scale = contrast if number % 2 else 1.0
            parameter.grad = scale * _values(
                parameter, size, seed=1 + step + 10 * number, contrast=contrast
            )
        twin.step()

    has_other_shapes = has_double_state = False
    for _, parameter in numbered:
        kept = (getattr(each, "state", {}).get(parameter) for each in optimizers_in(twin))
        states = list({id(state): state for state in kept if state}.values())
        tensors = [
            value for state in states for value in state.values() if isinstance(value, Tensor)
        ]
        has_other_shapes |= any(x.numel() > 1 and x.shape != parameter.shape for x in tensors)
        has_double_state |= len(states) > 1
    updates = [
        (parameter.detach() - start).cpu()
        for (_, parameter), start in zip(numbered, starts, strict=True)
    ]
    return _Outcome(updates, has_other_shapes, has_double_state)


def _values(like: Tensor, size: int, seed: int, contrast: float) -> Tensor:
    """Random float32 values in as many dimensions as `like`, `contrast` times as large outside the corner."""
    whole = torch.randn(
        [_WHOLE] * like.ndim, generator=torch.Generator().manual_seed(seed), device="cpu"
    ).float()
    _corner(whole, _PART).div_(contrast)
    return _corner(whole * contrast, size).contiguous().to(like.device)


def _corner(x: Tensor, size: int) -> Tensor:
    return x[(slice(size),) * x.ndim]
