"""From the command's arguments to a config, a tokenizer and dtypes, before any rank starts."""

from argparse import Namespace

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from ..hf.hub import TEXT_FILES, WEIGHT_FILES, fetch
from ..hf.loading import read_config, stored_tensors
from ..parallel.heads import plan_heads
from .shapes import SHAPES


def checked_config(model: str, tp: int, **changes: object) -> PretrainedConfig:
    config = read_config(fetch(model, TEXT_FILES), **changes)
    plan_heads(config.num_attention_heads, config.num_key_value_heads, tp)
    return config


def fetch_weights(model: str) -> None:
    """Download once for all ranks, and refuse a broken file now."""
    stored_tensors(fetch(model, WEIGHT_FILES))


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
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise FileNotFoundError(f"{name_or_folder} has no tokenizer")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def dtypes(args: Namespace, default: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Of the weights and of the cache."""
    dtype = getattr(torch, args.dtype) if args.dtype else default
    return dtype, getattr(torch, args.kv_dtype.replace("fp8", "float8_e4m3fn")) if args.kv_dtype else dtype
