"""transformers' own model with one layer's weights in memory at a time: a reference for a model of any size."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from ...parallel.sharding.shards import Sliceable
from ..compat import Method
from .skeleton import whole_skeleton

Sink = Callable[[str, Tensor], object]


def streamed(
    config: PretrainedConfig,
    weights: Mapping[str, Sliceable],
    device: torch.device,
    take_gradient: Sink,
    dtype: torch.dtype = torch.float32,
) -> PreTrainedModel:
    """Backward reads each weight again, and hands on its gradient by name, once for each use."""
    model = whole_skeleton(config, dtype, AutoModelForCausalLM, attn_implementation="eager").eval()
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def read(name: str, like: Tensor) -> Tensor:
        return weights[name][tuple(slice(0, size) for size in like.shape)].to(
            device, like.dtype, copy=True
        )

    for name, x in list(model.named_buffers(remove_duplicate=False)):
        path, _, own = name.rpartition(".")
        model.get_submodule(path)._buffers[own] = read(name, x) if x.is_meta else x.to(device)
    layers = list(model.base_model.layers)
    inside = {module for layer in layers for module in layer.modules()}
    for unit in layers + [
        module for module in model.modules() if module._parameters and module not in inside
    ]:
        places = [
            (
                owner,
                key,
                partial(
                    _Read.apply,
                    partial(read, names[id(x)], x),
                    partial(take_gradient, names[id(x)]),
                ),
            )
            for owner in (unit.modules() if unit in inside else [unit])
            for key, x in owner.named_parameters(recurse=False)
        ]
        unit.forward = partial(
            checkpoint, partial(_with_weights, places, unit.forward), use_reentrant=False
        )
    return model


def _with_weights(
    places: Sequence[tuple[nn.Module, str, Method]], forward: Method, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        for owner, key, read in places:  # an entry in a module's `__dict__` shadows the parameter
            vars(owner)[key] = read(torch.zeros((), requires_grad=True))
        return forward(*args, **kwargs)
    finally:
        for owner, key, _ in places:
            vars(owner).pop(key, None)


class _Read(torch.autograd.Function):
    """A leaf would stay in memory until backward ends."""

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
