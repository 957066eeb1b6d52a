"""Copies of a model for a proof, so that the model itself stays as it was."""

import copy

import torch
from torch import Tensor, nn


def light_copy(model: nn.Module) -> nn.Module:
    """Return a deep copy whose parameters are new objects on the same memory, without gradients."""
    memo: dict[int, object] = {}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
    return copy.deepcopy(model, memo)


def telling_copy(model: nn.Module, dtype: torch.dtype | None, jitter: float) -> nn.Module:
    """Return a copy in which every weight matters and takes a gradient, with dropout off.

    Args:
        model: A whole model.
        dtype: What to cast it to, if anything.
        jitter: By what share of its value each weight is moved at random.
    """
    twin = light_copy(model).eval()
    for module in twin.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and dtype is not None:
                module._buffers[name] = buffer.to(dtype)
    for parameter in twin.parameters():
        if not parameter.is_floating_point() or parameter.numel() == 0:
            continue
        values = parameter.detach().to(dtype or parameter.dtype)
        if values.min() == values.max():  # as a zero at the start, which hides all that it meets
            spread = values.shape[-1] ** -0.5 if values.ndim > 1 else 0.2
            values = values + spread * _noise(values)
        elif jitter:
            values = values * (1 + jitter * _noise(values))
        parameter.data = values
        parameter.requires_grad_()
    return twin


def _noise(like: Tensor) -> Tensor:
    """It is drawn on the CPU, and so is the same on all ranks whatever their devices are."""
    return torch.randn(like.shape, device="cpu").to(like)
