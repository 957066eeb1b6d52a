"""transformers' own model with one layer's weights in memory at a time.

It serves `verify` as the reference for a model of any size.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from ...parallel.layers.replicas import call_with_parameters
from ...parallel.sharding.shards import Sliceable
from ..architectures.plans import layers_of
from ..compat import Method
from .skeleton import whole_skeleton


def streamed(
    config: PretrainedConfig,
    weights: Mapping[str, Sliceable],
    device: torch.device,
    take_gradient: Callable[[str, Tensor], object],
    dtype: torch.dtype = torch.float32,
) -> PreTrainedModel:
    """Return a causal language model that reads each weight when it needs it, also in backward.

    Args:
        config: The model's config.
        weights: Its whole weights by name, which may lie in files.
        device: Where it computes.
        take_gradient: Gets each weight's name and gradient, once for each use of the weight.
        dtype: What it computes in.
    """
    model = whole_skeleton(config, dtype, AutoModelForCausalLM, attn_implementation="eager").eval()
    name_of = {parameter: name for name, parameter in model.named_parameters()}

    def read(name: str, like: Tensor) -> Tensor:
        everything = tuple(slice(0, size) for size in like.shape)
        return weights[name][everything].to(device, like.dtype, copy=True)

    def run_with_weights(
        owners: list[nn.Module], forward: Method, /, *args: object, **kwargs: object
    ) -> object:
        substitutes = {}
        for owner in owners:
            for key, parameter in owner.named_parameters(recurse=False):
                name = name_of[parameter]
                substitutes[owner, key] = _Read.apply(
                    partial(read, name, parameter),
                    partial(take_gradient, name),
                    torch.zeros((), requires_grad=True),
                )
        return call_with_parameters(substitutes, forward, *args, **kwargs)

    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, key = name.rpartition(".")
        value = read(name, buffer) if buffer.is_meta else buffer.to(device)
        model.get_submodule(path)._buffers[key] = value
    for unit, owners in _units(model).items():
        run = partial(run_with_weights, owners, unit.forward)
        unit.forward = partial(checkpoint, run, use_reentrant=False)
    return model


def _units(model: PreTrainedModel) -> dict[nn.Module, list[nn.Module]]:
    """Return each module around whose call weights are read, with the modules that own those."""
    units = {layer: list(layer.modules()) for layer in layers_of(model)}
    inside_layers = {module for owners in units.values() for module in owners}
    for module in model.modules():
        if module._parameters and module not in inside_layers:
            units[module] = [module]
    return units


class _Read(torch.autograd.Function):
    """Reads a weight, and hands its gradient on. A leaf would stay in memory until backward ends.

    The last argument is any tensor that requires a gradient, so that autograd records the call.
    """

    @staticmethod
    def forward(
        ctx: Any, read: Callable[[], Tensor], take_gradient: Callable[[Tensor], object], _: Tensor
    ) -> Tensor:
        ctx.take_gradient = take_gradient
        return read()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.take_gradient(gradient)
        return None, None, None
