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

from ..hf.architectures.multimodal import ORIGIN
from ..hf.architectures.plans import check_heads
from ..hf.weights.configs import describes_llama_like, read_config, read_generation_config
from ..hf.weights.hub import TEXT_FILES, fetch, fetch_with_weights, weight_files
from ..hf.weights.loading import from_pretrained, refuse_adapter_beside
from ..hf.weights.published import stored_tensors
from ..inference.generation_config import choice_settings
from ..parallel.communication.mesh import Mesh
from ..parallel.sharding.heads import plan_heads
from .shapes import SHAPES

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def checked_config(model: str, tp: int, **changes: object) -> PretrainedConfig:
    """Read a decoder's config, and refuse it if its heads cannot be split over `tp` ranks."""
    config = read_config(fetch(model, TEXT_FILES), **changes)
    if not describes_llama_like(config):
        raise ValueError(
            f"the architecture {config.model_type!r} is not supported here, since this takes only "
            "decoders that are laid out like Llama. Load it with tpa.from_pretrained, and use its "
            "own `generate` or tpa.Trainer"
        )
    check_heads(config, tp)
    return config


def model_or_shape(args: Namespace, tp: int, default_shape: str) -> PretrainedConfig:
    """Return the config that --model or --shape names, checked for `tp` ranks."""
    if args.model and args.shape:
        raise ValueError("give --model or --shape, not both")
    if args.model:
        return checked_config(args.model, tp)
    config = transformers.LlamaConfig(**SHAPES[args.shape or default_shape])
    plan_heads(config.num_attention_heads, config.num_key_value_heads, tp)
    return config


def fetch_weights(model: str, adapter: str | None = None) -> None:
    """Download the weights once for all ranks, and refuse a broken file now."""
    if adapter:
        from ..hf.training.adapter_files import read_adapter

        read_adapter(adapter)
    refuse_adapter_beside(fetch(model, TEXT_FILES))
    stored_tensors(fetch_with_weights(model))


def files_of(model: str, adapter: str | None) -> list[Path]:
    """List the files that decide which tokens follow a prompt's. Call `fetch_weights` first."""
    folder = fetch_with_weights(model)
    files = [
        *weight_files(folder),
        folder / "config.json",
        folder / "generation_config.json",
        folder / "tokenizer.json",
    ]
    if adapter:
        from ..hf.training.adapter_files import ADAPTER_FILES

        names = [*ADAPTER_FILES, "generation_config.json", "tokenizer.json"]
        adapter_folder = fetch(adapter, names)
        files += [adapter_folder / name for name in names]
    return [file for file in files if file.exists()]


def load_model(
    mesh: Mesh,
    name: str,
    dtype: torch.dtype,
    adapter: str | None,
    config_changes: dict[str, Any],
    with_towers: bool = False,
) -> PreTrainedModel:
    """Load this rank's share for generating. An adapter is merged, and its end tokens count."""
    model_class: type = AutoModelForCausalLM
    config = read_config(fetch(name, TEXT_FILES), **config_changes)
    can_stand_alone = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if hasattr(config, ORIGIN) and (with_towers or not can_stand_alone):
        model_class = transformers.AutoModelForImageTextToText
    model = from_pretrained(name, mesh, dtype, model_class=model_class, **config_changes)
    if not adapter:
        return model
    from ..hf.training.lora import load_adapter

    model = load_adapter(model, adapter).merge_and_unload()
    folder = fetch(adapter, TEXT_FILES)
    if (folder / "generation_config.json").exists():
        model.generation_config.eos_token_id = GenerationConfig.from_pretrained(folder).eos_token_id
    return model


def generation_settings(name: str) -> dict[str, Any]:
    """Return the `choice_settings` that the model will have once it is loaded."""
    return choice_settings(read_generation_config(fetch(name, TEXT_FILES)))


def load_tokenizer(name_or_folder: str) -> PreTrainedTokenizerBase:
    folder = fetch(name_or_folder, TEXT_FILES)
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        raise FileNotFoundError(f"{name_or_folder} has no tokenizer")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def tokenizer_for(model: str, adapter: str | None) -> PreTrainedTokenizerBase:
    """Load the adapter's tokenizer if it has one, since it was trained with that chat template."""
    if adapter and (fetch(adapter, TEXT_FILES) / "tokenizer.json").exists():
        return load_tokenizer(adapter)
    return load_tokenizer(model)


def default_dtype(config: PretrainedConfig, device: str) -> torch.dtype:
    if device == "cpu":
        return torch.float32
    return config.dtype or torch.bfloat16


def dtypes(args: Namespace, default: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of the weights and of the cache, from --dtype and --kv-dtype."""
    dtype = getattr(torch, args.dtype) if args.dtype else default
    if not args.kv_dtype:
        return dtype, dtype
    if args.kv_dtype == "fp8":
        return dtype, torch.float8_e4m3fn
    return dtype, getattr(torch, args.kv_dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
