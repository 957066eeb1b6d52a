"""The model and the tokenizer that a run's settings describe."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...hf.compat import enable_recomputation
from ...hf.loading import from_config, from_pretrained
from ...hf.saving import save_generation_config
from ...hf.skeleton import skeleton
from ...inference.identity import settings_of, weights_of
from ...parallel.inventory import entries
from ...parallel.mesh import Mesh
from ..models import checked_config, load_tokenizer
from .settings import Settings


def config_for(settings: Settings, tp: int) -> PretrainedConfig:
    try:
        return checked_config(settings.model, tp, **settings.model_config or {})
    except TypeError as error:
        raise ValueError(f"model_config: {error}") from None


def dtype_for(settings: Settings) -> torch.dtype:
    """Only weights that train need float32. DeepSpeed keeps its own float32 copy of those."""
    return getattr(torch, settings.precision) if settings.lora is not None or settings.deepspeed else torch.float32


def build_model(settings: Settings, mesh: Mesh) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model before its first step, and its identity."""
    torch.manual_seed(settings.seed)
    dtype, split = dtype_for(settings), settings.sequence_parallel
    if settings.from_scratch:  # the seed says which weights these are, and another device would draw others
        model, weights = from_config(config_for(settings, mesh.tp_size), mesh, dtype, split), {"weights": None}
    else:
        changes = settings.model_config or {}
        model = from_pretrained(settings.model, mesh, dtype, split, model_class=AutoModelForCausalLM, **changes)
        weights = weights_of(model)
    if settings.activation_checkpointing:
        enable_recomputation(model, settings.offload_activations)
    model = _add_lora(model, settings)
    trained = sum(math.prod(entry.shape) for entry in entries(model, ties=False) if entry.tensor.requires_grad)
    return model, settings_of(model) | weights | {"number_of_trained_weights": trained}


def outline(settings: Settings, config: PretrainedConfig, tp: int) -> PreTrainedModel:
    """The same without weights, on the meta device."""
    return _add_lora(skeleton(config, Mesh(tp), dtype_for(settings), model_class=AutoModelForCausalLM), settings)


def tokenizer_for(settings: Settings) -> PreTrainedTokenizerBase:
    beside_the_config = str(Path(settings.model).parent) if settings.model.endswith(".json") else settings.model
    return load_tokenizer(settings.tokenizer or beside_the_config)


def stop_at_endings(model: PreTrainedModel, progress: dict[str, Any]) -> None:
    """A base model that has learned to end its turn must also stop there."""
    given = model.generation_config.eos_token_id
    stops = [given] if isinstance(given, int) else list(given or ())
    if new := [token for token in progress.get("chats", {}).get("endings", ()) if token not in stops]:
        model.generation_config.eos_token_id = stops + new
        model.generation_config._from_model_config = False  # or transformers may make it anew from the model's config


def save_text_files(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    if hasattr(model, "peft_config"):  # a whole model saves its own
        save_generation_config(model, folder)


def _add_lora(model: PreTrainedModel, settings: Settings) -> nn.Module:
    if settings.lora is None:
        return model
    from ...hf.lora import check_types, get_peft_model, peft, usual_targets

    defaults = {"task_type": "CAUSAL_LM", "target_modules": usual_targets(model)}
    try:
        check_types(settings.lora)
        wrapped = get_peft_model(model, peft.LoraConfig(**defaults | settings.lora))
    except (TypeError, ValueError) as error:
        raise ValueError(f"lora: {error}") from None
    for name, parameter in wrapped.named_parameters():  # 16 bits would round its updates away
        if ".modules_to_save." in name and parameter.ndim > 1 and not settings.deepspeed:
            parameter.data = parameter.data.float()
    return wrapped
