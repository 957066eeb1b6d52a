"""A model on the meta device, with all its shapes and no weights, and then memory for it."""

import torch
import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ..architectures.checks import checked_plan, is_llama_like, unsupported
from ..architectures.families import is_built_in
from ..architectures.multimodal import WRAPPERS, language_part
from ..compat import initialize_where, without_zero_init
from ..in_place.plans import block_roles
from ..sharding import shard_model

_ERRORS_OF_A_BAD_CONFIG = (TypeError, KeyError, AttributeError, ImportError, AssertionError)


def skeleton(
    config: PretrainedConfig,
    mesh: Mesh,
    dtype: torch.dtype | str | None,
    model_class: type | None = None,
) -> PreTrainedModel:
    """Return the sharded model. Whoever gives it weights must call `prove_architecture`."""
    model = whole_skeleton(config, dtype, model_class)
    shard_model(model, mesh, sequence_parallel=False)
    return model


def whole_skeleton(
    config: PretrainedConfig,
    dtype: torch.dtype | str | None,
    model_class: type | None = None,
    **options: object,
) -> PreTrainedModel:
    """Return transformers' own model. Only the buffers that no checkpoint holds are real.

    Args:
        config: The model's config.
        dtype: The dtype of its weights.
        model_class: A model's class or an auto class. The default is the one that was saved.
        **options: Further arguments of `from_config`.
    """
    kind = model_class or _saved_class(config)
    build = getattr(kind, "from_config", None) or kind._from_config  # type: ignore[attr-defined]
    try:
        with torch.device("meta"), without_zero_init():
            model = build(config, dtype=dtype, **options)
    except _ERRORS_OF_A_BAD_CONFIG as error:
        if is_built_in(config):
            raise
        reason = f"transformers cannot build it from this config: {error!r}"
        raise unsupported(config, reason) from error
    if is_llama_like(model):
        checked_plan(language_part(model))
    else:
        block_roles(model)
    _compute_buffers(model)
    return model


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give a sharded skeleton uninitialised memory, with each block's projections packed."""
    for module in model.modules():
        if isinstance(module, Block):  # one at a time, since packing briefly doubles its weights
            fill(module, device)
            module.pack()
    fill(model, device)


def fill(model: nn.Module, device: torch.device, zeros: bool = False) -> None:
    """Give memory to the tensors that have none, and move those that have some."""
    make = torch.zeros_like if zeros else torch.empty_like
    for parameter in model.parameters():
        if parameter.is_meta:
            real = nn.Parameter(make(parameter, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, real)  # in place, so that ties hold
        else:
            parameter.data = parameter.data.to(device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                module._buffers[name] = torch.zeros_like(buffer, device=device)
            else:
                module._buffers[name] = buffer.to(device)


def _saved_class(config: PretrainedConfig) -> type:
    name = config.architectures[0] if config.architectures else ""
    if hasattr(transformers, name):
        return getattr(transformers, name)
    if config.model_type in WRAPPERS:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def _compute_buffers(model: PreTrainedModel) -> None:
    """Give values to those that no checkpoint holds, such as RoPE's frequencies."""
    owners = set()
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            buffer = module._buffers[name]
            if buffer is not None:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
                owners.add(module)
    initialize_where(model, owners.__contains__)
