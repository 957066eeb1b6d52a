"""A model on the meta device, with all shapes and no weights; and memory for it."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ..architectures.families import is_listed, unsupported
from ..compat import initialize, without_zero_init
from ..model import check_model, shard_model


def skeleton(
    config: PretrainedConfig, mesh: Mesh, dtype: torch.dtype | str | None, model_class: Any = None
) -> PreTrainedModel:
    """The sharded model. Whoever gives it weights must `admit` it."""
    shard_model(model := whole_skeleton(config, dtype, model_class), mesh, sequence_parallel=False)
    return model


def whole_skeleton(
    config: PretrainedConfig,
    dtype: torch.dtype | str | None,
    model_class: Any = None,
    **options: object,
) -> PreTrainedModel:
    """transformers' own model. Only the buffers that no checkpoint holds are real."""
    if model_class is None:
        saved = (config.architectures or [""])[0]
        model_class = getattr(transformers, saved, transformers.AutoModelForCausalLM)
    build = getattr(model_class, "from_config", None) or model_class._from_config
    try:
        with torch.device("meta"), without_zero_init():
            model = build(config, dtype=dtype, **options)
    except (TypeError, KeyError, AttributeError, ImportError, AssertionError) as error:
        if is_listed(config):
            raise
        raise unsupported(
            config, f"transformers cannot build it from this config: {error!r}"
        ) from error
    check_model(model)
    for module in model.modules():
        if computed := [
            name for name in module._non_persistent_buffers_set if module._buffers[name] is not None
        ]:
            module._buffers.update(
                {name: torch.full_like(getattr(module, name), 0, device="cpu") for name in computed}
            )
            initialize(model, module)
    return model


def allocate(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        if isinstance(module, Block):  # block by block, so that packing never doubles more than one
            fill(module, device)
            module.pack()
    fill(model, device)


def fill(model: nn.Module, device: torch.device, zeros: bool = False) -> None:
    make = torch.zeros_like if zeros else torch.empty_like
    for parameter in model.parameters():
        if parameter.is_meta:  # swapping in place keeps ties
            torch.utils.swap_tensors(
                parameter, nn.Parameter(make(parameter, device=device), parameter.requires_grad)
            )
    for module in model.modules():
        for name, x in module.named_buffers(recurse=False):
            module._buffers[name] = (
                torch.zeros_like(x, device=device) if x.is_meta else x.to(device)
            )
