"""Refuse optimizers that are not element-wise, since ZeRO steps flat runs of a shard's elements."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from ..parallel.training.optimizers.trial import why_not_elementwise
from ..parallel.training.optimizers.whole import has_whole_tensors

# DeepSpeed's own optimizers take minutes to compile, and some live in the engine, so they cannot be
# tried. By their source, only these are element-wise.
_DEEPSPEEDS_ELEMENTWISE = ("adam", "adamw", "adagrad", "lion")
_ADVICE = (
    "Use an element-wise optimizer such as AdamW, "
    "or tpa.data_parallel and tpa.whole_tensor_optimizer"
)


def check_optimizer_type(name: object) -> None:
    """Check a config's `optimizer.type`, which names an optimizer of DeepSpeed's or of torch's."""
    if name is None or str(name).lower() in _DEEPSPEEDS_ELEMENTWISE:
        return
    optimizer_class = getattr(torch.optim, str(name), None)
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise ValueError(
            f"optimizer.type {name} is unknown, or works on whole tensors and would see shards. "
            f"{_ADVICE}"
        )
    parameter = nn.Parameter(torch.zeros(2, 2, device="cpu"))
    _checked(optimizer_class([parameter]))  # type: ignore[call-arg]


def checked_argument(
    optimizer: Optimizer | Callable[..., Optimizer],
) -> Optimizer | Callable[..., Optimizer]:
    """Check the `optimizer` of `deepspeed.initialize`, which may be a function that makes one."""
    if isinstance(optimizer, Optimizer):
        return _checked(optimizer)
    return lambda parameters: _checked(optimizer(parameters))


def _checked(optimizer: Optimizer) -> Optimizer:
    if has_whole_tensors(optimizer):
        raise ValueError(
            "whole_tensor_optimizer does not work under DeepSpeed; use tpa.data_parallel"
        )
    if reason := why_not_elementwise(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} works on whole tensors and would see shards: {reason}. "
            f"{_ADVICE}"
        )
    return optimizer
