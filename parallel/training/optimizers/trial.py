"""Find out what an optimizer needs to see, by stepping small copies of it.

In a copy, each parameter is a small tensor with the same number of dimensions. A corner of that
tensor stands for a shard.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .copies import copy_onto, keep_only, optimizers_in, parameters_of

_WHOLE = 12  # The size of each dimension of a small parameter.
_CORNER = 7  # The size of each dimension of its corner.
_TOLERANCE = 1e-3  # As a share of an update's norm.
_LEARNING_RATE = 0.05  # The optimizer's own may be 0, at the start of a warm-up.

# How many times as large the values outside the corner are as those within. The gradients have
# another factor at each step, since Adam would hide a steady one.
_PARAMETER_CONTRAST = 8.0
_GRADIENT_CONTRASTS = (30.0, 0.1, 5.0, 1.0)


@dataclass
class _Outcome:
    """What the steps of a small copy have shown.

    Attributes:
        updates: By how much each parameter has changed.
        has_other_shapes: Whether the state has a tensor in another shape than its parameter's, such
            as a preconditioner that comes into use only later.
        has_double_state: Whether both a wrapper and what it wraps keep a state for one parameter.
    """

    updates: list[Tensor]
    has_other_shapes: bool
    has_double_state: bool


def why_not_elementwise(optimizer: Optimizer) -> str | None:
    """Return why the optimizer may not step shards, or None if it may.

    It may if stepping a part of each tensor gives that part of the whole tensor's step.
    """
    try:
        whole = _try_steps(optimizer, _WHOLE)
        corner = _try_steps(optimizer, _CORNER)
    except Exception as error:  # The user's code can raise anything.
        return _describe_failure(error)

    corners_of_whole = [_corner(update, _CORNER) for update in whole.updates]
    if whole.has_other_shapes or not _are_close(corners_of_whole, corner.updates):
        return "its update of an element depends on other elements, or on the tensor's shape"
    # A wrapper may wait for more steps before it does anything, and what it wraps is tried too.
    is_wrapper = len(list(optimizers_in(optimizer))) > 1
    if not is_wrapper and not any(update.any() for update in whole.updates):
        return "its `step` changes nothing, so we cannot see how it updates"
    return None


def why_not_tensorwise(optimizer: Optimizer) -> str | None:
    """Return why the optimizer's tensors may not be dealt out to the ranks, or None if they may.

    They may if it steps each tensor alike, whichever other tensors it has.
    """
    try:
        with_all = _try_steps(optimizer, _WHOLE)
        with_half = _try_steps(optimizer, _WHOLE, every=2)
    except Exception as error:  # The user's code can raise anything.
        return _describe_failure(error)

    if not _are_close(with_all.updates[::2], with_half.updates):
        return (
            "its update of one tensor depends on the others. "
            "If it clips, turn that off and call tpa.clip_grad_norm_"
        )
    if with_all.has_double_state:
        return "both it and an optimizer inside it keep a state for one parameter"
    return None


def _describe_failure(error: Exception) -> str:
    return f"a trial of its step on small tensors fails with {error!r}"


def _are_close(updates: Sequence[Tensor], references: Sequence[Tensor]) -> bool:
    return all(
        (update - reference).norm() <= _TOLERANCE * reference.norm() + 1e-6
        for update, reference in zip(updates, references, strict=True)
    )


def _try_steps(optimizer: Optimizer, size: int, every: int = 1) -> _Outcome:
    """Step a small copy, in a way that leaves no trace in the program."""
    gpus = list({parameter.device for parameter in parameters_of(optimizer) if parameter.is_cuda})
    with (
        torch.random.fork_rng(gpus),
        torch.inference_mode(False),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            return _step_copy(_small_copy(optimizer, size, keeps_state=False), size, every)
        except Exception:  # It may have made its state in its constructor.
            return _step_copy(_small_copy(optimizer, size, keeps_state=True), size, every)


def _small_copy(optimizer: Optimizer, size: int, keeps_state: bool) -> Optimizer:
    """Copy the optimizer onto parameters with `size` elements in each dimension."""
    shapes = {parameter.shape for parameter in parameters_of(optimizer)}
    parameter_ids = {id(parameter) for parameter in parameters_of(optimizer)}

    def shrink(x: Tensor) -> Tensor:
        is_parameter = id(x) in parameter_ids
        # Whatever has a parameter's shape, such as a master copy, gets the parameter's values too.
        if is_parameter or (x.ndim > 0 and x.shape in shapes):
            values = _random_values(x, size, seed=0, contrast=_PARAMETER_CONTRAST).abs()
            return nn.Parameter(values) if is_parameter else values
        return x.detach().clone()

    twin = copy_onto(optimizer, shrink)
    for inner in optimizers_in(twin):
        if not keeps_state:
            getattr(inner, "state", {}).clear()
        for group in inner.param_groups:
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(_LEARNING_RATE)
            elif group.get("lr") is not None:
                group["lr"] = _LEARNING_RATE
    return twin


def _step_copy(twin: Optimizer, size: int, every: int) -> _Outcome:
    """Step every `every`-th parameter a few times, as if the optimizer had no others."""
    numbered = list(enumerate(parameters_of(twin)))[::every]
    parameters = [parameter for _, parameter in numbered]
    keep_only(twin, parameters)
    initial_values = [parameter.detach().clone() for parameter in parameters]

    for step, contrast in enumerate(_GRADIENT_CONTRASTS):
        for number, parameter in numbered:
            gradient = _random_values(parameter, size, 1 + step + 10 * number, contrast)
            # The parameters that `every=2` leaves out differ in scale too, so that it shows if
            # the others depend on them.
            scale = contrast if number % 2 else 1.0
            parameter.grad = scale * gradient
        twin.step()

    outcome = _Outcome(updates=[], has_other_shapes=False, has_double_state=False)
    for parameter, initial in zip(parameters, initial_values, strict=True):
        outcome.updates.append((parameter.detach() - initial).cpu())
        states = _states_of(twin, parameter)
        if len(states) > 1:
            outcome.has_double_state = True
        if any(_has_other_shapes(state, parameter) for state in states):
            outcome.has_other_shapes = True
    return outcome


def _states_of(optimizer: Optimizer, parameter: Tensor) -> list[dict]:
    """Return the distinct states that the optimizer, and those inside it, keep for `parameter`."""
    by_id = {}
    for inner in optimizers_in(optimizer):
        state = getattr(inner, "state", {}).get(parameter)
        if state:
            by_id[id(state)] = state
    return list(by_id.values())


def _has_other_shapes(state: dict, parameter: Tensor) -> bool:
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    return any(x.numel() > 1 and x.shape != parameter.shape for x in tensors)


def _random_values(like: Tensor, size: int, seed: int, contrast: float) -> Tensor:
    """Return float32 values in as many dimensions as `like`, each of `size`.

    Those outside the corner are `contrast` times as large. The corner is the same for any `size`.
    """
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randn([_WHOLE] * like.ndim, generator=generator, device="cpu").float()
    _corner(whole, _CORNER).div_(contrast)
    return _corner(whole * contrast, size).contiguous().to(like.device)


def _corner(x: Tensor, size: int) -> Tensor:
    return x[(slice(size),) * x.ndim]
