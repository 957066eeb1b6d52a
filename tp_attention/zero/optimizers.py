"""ZeRO steps flat runs of elements, so under DeepSpeed an optimizer must be element-wise."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from ..parallel.training.optimizers.trial import why_not_elementwise
from ..parallel.training.optimizers.whole import has_whole_tensors

# DeepSpeed's own optimizers take minutes to compile, and some live in the engine, so they cannot be tried. By their
# source, only these are element-wise.
_OWN = ("adam", "adamw", "adagrad", "lion")
_ADVICE = "Use an element-wise optimizer such as AdamW, or tpa.data_parallel and tpa.whole_tensor_optimizer"


def check_optimizer_type(name: object) -> None:
    """For a config's `optimizer.type`, which names one of DeepSpeed's optimizers or a class of torch's."""
    if name is None or str(name).lower() in _OWN:
        return
    kind = getattr(torch.optim, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise ValueError(
            f"optimizer.type {name} is unknown, or works on whole tensors and would see shards. {_ADVICE}"
        )
    checked(kind([nn.Parameter(torch.zeros(2, 2, device="cpu"))]))  # type: ignore[call-arg]


def checked(optimizer: Optimizer) -> Optimizer:
    if has_whole_tensors(optimizer):
        raise ValueError(
            "whole_tensor_optimizer does not work under DeepSpeed; use tpa.data_parallel"
        )
    if reason := why_not_elementwise(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} works on whole tensors and would see shards: {reason}. {_ADVICE}"
        )
    return optimizer


def checked_argument(
    optimizer: Optimizer | Callable[..., Optimizer],
) -> Optimizer | Callable[..., Optimizer]:
    """For `deepspeed.initialize(optimizer=...)`, which also takes a function that makes one."""
    if isinstance(optimizer, Optimizer):
        return checked(optimizer)
    return lambda parameters: checked(optimizer(parameters))
