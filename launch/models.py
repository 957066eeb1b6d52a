"""From the command's arguments to a config, a tokenizer, dtypes and the model."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..hf.architectures.layout import heads_of
from ..hf.weights.hub import TEXT_FILES, fetch, fetch_with_weights, weight_files
from ..hf.weights.loading import (
    from_pretrained,
    read_config,
    read_generation_config,
    refuse_adapter_beside,
)
from ..hf.weights.published import stored_tensors
from ..inference.generation_config import choice_settings
from ..parallel.communication.mesh import Mesh
from ..parallel.sharding.heads import plan_heads
from .shapes import SHAPES


def checked_config(model: str, tp: int, **changes: object) -> PretrainedConfig:
    config = read_config(fetch(model, TEXT_FILES), **changes)
    plan_heads(*heads_of(config), tp)
    return config


def fetch_weights(model: str, adapter: str | None = None) -> None:
    """Download once for all ranks, and refuse a broken file now."""
    if adapter:
        from ..hf.training.lora import read_adapter

        read_adapter(adapter)
    refuse_adapter_beside(fetch(model, TEXT_FILES))
    stored_tensors(fetch_with_weights(model))


def files_of(model: str, adapter: str | None) -> list[Path]:
    """Those that decide which tokens follow a prompt's. Call `fetch_weights` first."""
    folder = fetch_with_weights(model)
    files = [
        *weight_files(folder),
        folder / "config.json",
        folder / "generation_config.json",
        folder / "tokenizer.json",
    ]
    if adapter:
        from ..hf.training.lora import ADAPTER_FILES

        names = [*ADAPTER_FILES, "generation_config.json", "tokenizer.json"]
        files += [fetch(adapter, names) / name for name in names]
    return [file for file in files if file.exists()]


def load_model(
    mesh: Mesh, name: str, dtype: torch.dtype, adapter: str | None, config_changes: dict[str, Any]
) -> PreTrainedModel:
    """For generating: the adapter is merged, and its end tokens count."""
    model = from_pretrained(name, mesh, dtype, model_class=AutoModelForCausalLM, **config_changes)
    if adapter:
        from ..hf.training.lora import load_adapter

        model = load_adapter(model, adapter).merge_and_unload()
        if ((folder := fetch(adapter, TEXT_FILES)) / "generation_config.json").exists():
            model.generation_config.eos_token_id = GenerationConfig.from_pretrained(
                folder
            ).eos_token_id
    return model


def generation_settings(name: str) -> dict[str, Any]:
    """The `choice_settings` that the loaded model will have."""
    return choice_settings(read_generation_config(fetch(name, TEXT_FILES)))


def model_or_shape(args: Namespace, tp: int, default: str) -> PretrainedConfig:
    if args.model and args.shape:
        raise ValueError("give --model or --shape, not both")
    if args.model:
        return checked_config(args.model, tp)
    config = transformers.LlamaConfig(**SHAPES[args.shape or default])
    plan_heads(config.num_attention_heads, config.num_key_value_heads, tp)
    return config


def load_tokenizer(name_or_folder: str) -> PreTrainedTokenizerBase:
    folder = fetch(name_or_folder, TEXT_FILES)
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise FileNotFoundError(f"{name_or_folder} has no tokenizer")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def tokenizer_for(model: str, adapter: str | None) -> PreTrainedTokenizerBase:
    """An adapter's own, if it has one: its chat template is the one that it was trained with."""
    return load_tokenizer(
        adapter if adapter and (fetch(adapter, TEXT_FILES) / "tokenizer.json").exists() else model
    )


def default_dtype(config: PretrainedConfig, device: str) -> torch.dtype:
    return torch.float32 if device == "cpu" else config.dtype or torch.bfloat16


def dtypes(args: Namespace, default: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Of the weights and of the cache."""
    dtype = getattr(torch, args.dtype) if args.dtype else default
    return dtype, getattr(
        torch, args.kv_dtype.replace("fp8", "float8_e4m3fn")
    ) if args.kv_dtype else dtype
