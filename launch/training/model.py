"""Build the model and the tokenizer that a run's settings describe."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ...hf.compat import enable_recomputation
from ...hf.weights.loading import from_config, from_pretrained
from ...hf.weights.saving import save_generation_config
from ...hf.weights.skeleton import skeleton
from ...inference.identity import settings_of, weights_of
from ...optional import require_names
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.inventory import entries
from ..models import checked_config, load_tokenizer
from .settings import Settings


def config_for(settings: Settings, tp: int) -> PretrainedConfig:
    """Return the model's config with the changes in `model_config`, checked for `tp` ranks."""
    changes = settings.model_config or {}
    try:
        return checked_config(settings.model, tp, **changes)
    except TypeError as error:
        raise ValueError(f"model_config: {error}") from None


def dtype_for(settings: Settings) -> torch.dtype:
    """Return the dtype in which to load the model.

    Only weights that train need float32, and DeepSpeed keeps its own float32 copy of those.
    """
    if settings.lora is not None or settings.deepspeed:
        return getattr(torch, settings.precision)
    return torch.float32


def build_model(settings: Settings, mesh: Mesh) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Return the sharded model before its first step, and its identity."""
    torch.manual_seed(settings.seed)
    dtype = dtype_for(settings)
    weights_identity: dict[str, Any]
    if settings.from_scratch:
        config = config_for(settings, mesh.tp_size)
        model = from_config(config, mesh, dtype, settings.sequence_parallel)
        # The seed says which weights these are, and another device would draw others.
        weights_identity = {"weights": None}
    else:
        changes = settings.model_config or {}
        model = from_pretrained(
            settings.model,
            mesh,
            dtype,
            settings.sequence_parallel,
            model_class=AutoModelForCausalLM,
            **changes,
        )
        weights_identity = weights_of(model)
    if settings.activation_checkpointing:
        enable_recomputation(model, settings.offload_activations)
    model = _add_lora(model, settings)

    identity = settings_of(model) | weights_identity
    trained = [entry for entry in entries(model, ties=False) if entry.tensor.requires_grad]
    identity["number_of_trained_weights"] = sum(math.prod(entry.shape) for entry in trained)
    return model, identity


def outline(settings: Settings, config: PretrainedConfig, tp: int) -> PreTrainedModel:
    """Return the run's model without weights, on the meta device, as sharded over `tp` ranks."""
    model = skeleton(config, Mesh(tp), dtype_for(settings), model_class=AutoModelForCausalLM)
    return _add_lora(model, settings)


def tokenizer_for(settings: Settings) -> PreTrainedTokenizerBase:
    """Load the tokenizer that the settings name, or else the model's."""
    if settings.tokenizer:
        return load_tokenizer(settings.tokenizer)
    if settings.model.endswith(".json"):  # a config, beside which the tokenizer lies
        return load_tokenizer(str(Path(settings.model).parent))
    return load_tokenizer(settings.model)


def stop_at_endings(model: PreTrainedModel, progress: dict[str, Any]) -> None:
    """Make generation stop at the tokens with which the run's chats end a turn.

    A base model has learned to write them, but its generation config does not know them.
    """
    generation_config = model.generation_config
    stops = generation_config.eos_token_id
    if isinstance(stops, int):
        stops = [stops]
    stops = list(stops or ())
    endings = progress.get("chats", {}).get("endings", ())
    new_stops = [token for token in endings if token not in stops]
    if new_stops:
        generation_config.eos_token_id = stops + new_stops
        # Otherwise transformers may make it anew from the model's config.
        require_names(generation_config, "_from_model_config")
        generation_config._from_model_config = False


def save_text_files(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """Write the files of a finished run that `model.save_pretrained` does not."""
    tokenizer.save_pretrained(folder)
    if hasattr(model, "peft_config"):  # a whole model saves its own
        save_generation_config(model, folder)


def _add_lora(model: PreTrainedModel, settings: Settings) -> nn.Module:
    if settings.lora is None:
        return model
    from ...hf.training.lora import get_peft_model
    from ...hf.training.lora_options import check_types, peft, usual_targets

    defaults = {"task_type": "CAUSAL_LM", "target_modules": usual_targets(model)}
    try:
        check_types(settings.lora)
        wrapped = get_peft_model(model, peft.LoraConfig(**defaults | settings.lora))
    except (TypeError, ValueError) as error:
        raise ValueError(f"lora: {error}") from None
    if not settings.deepspeed:
        # 16 bits would round away the updates of the matrices that train whole.
        for name, parameter in wrapped.named_parameters():
            if ".modules_to_save." in name and parameter.ndim > 1:
                parameter.data = parameter.data.float()
    return wrapped
