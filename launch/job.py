"""From `generate`'s arguments to a job that is known to be sound, before any rank starts."""

import io
import json
import math
import os
import sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from ..inference.cache_file import read_header
from ..positions.rope import rope_settings
from .footprint import Footprint, readable
from .models import checked_config, dtypes, fetch_weights, load_tokenizer
from .ranks import Layout, say
from .text import encode_chat, shared_length

SEPARATOR = "\n\n"  # between a saved cache's text and the next prompt


@dataclass
class Job:
    args: Namespace
    text: str
    ids: list[int]
    lasting: int  # how many of them stay the same when more text follows
    capacity: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    config_changes: dict[str, Any]


def read_prompt(args: Namespace) -> str:
    text = args.prompt
    if text is None:
        data = sys.stdin.buffer.read() if args.prompt_file == "-" else Path(args.prompt_file).read_bytes()
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().strip("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{args.prompt_file} is not UTF-8 text ({error.reason} at byte {error.start})") from None
    if not text.strip():
        raise ValueError("the prompt is empty")
    return text


def prepare(args: Namespace, layout: Layout, text: str) -> Job:
    config, tokenizer = checked_config(args.model, layout.tp), load_tokenizer(args.model)
    saved: dict[str, Any] = read_header(args.load_cache) if args.load_cache else {"length": 0, "notes": {}}
    if args.load_cache and not {"text", "token_ids"} <= saved["notes"].keys():
        raise ValueError(f"{args.load_cache} was not written by --save-cache, so its text is unknown")
    if not text.startswith(earlier := saved["notes"].get("text", "")):
        text = earlier + SEPARATOR + text
    if args.save_cache and (Path(args.save_cache).is_dir() or not Path(args.save_cache).parent.is_dir()):
        raise ValueError(f"--save-cache needs a file in a folder that exists, got {args.save_cache}")

    def encode(text: str) -> list[int]:
        if args.raw or not tokenizer.chat_template:
            return tokenizer(text)["input_ids"]
        return encode_chat(tokenizer, [{"role": "user", "content": text}], wants_reply=True)[0]

    ids = encode(text)
    lasting = shared_length(ids[:-1], encode(f"{text}{SEPARATOR}?")) if args.save_cache else 0
    capacity = max(len(ids) + args.max_new_tokens, saved["length"])
    changes = json.loads(saved["notes"].get("config_changes", "{}"))
    kind, factor = args.rope_scaling or (None, None)
    if kind and (factor or not changes):
        changes = _scaled_rope(config, kind, factor, capacity)
    if len(ids) > (trained := changes.get("max_position_embeddings", config.max_position_embeddings)):
        say(f"warning: the prompt's {len(ids)} tokens exceed the model's {trained}; --rope-scaling yarn extends that")

    dtype, kv_dtype = dtypes(args, torch.float32 if layout.device == "cpu" else config.dtype or torch.bfloat16)
    _check_memory(Footprint(config, layout.tp, dtype, kv_dtype), capacity, layout)
    if args.adapter:
        from ..hf.lora import read_adapter

        read_adapter(args.adapter)
    fetch_weights(args.model)
    return Job(args, text, ids, lasting, capacity, dtype, kv_dtype, changes)


def _scaled_rope(config: PretrainedConfig, kind: str, factor: float | None, tokens: int) -> dict[str, Any]:
    per_layer_type = "full_attention" in config.rope_parameters  # windows see no long distances, and stay
    current = rope_settings(config, "full_attention")
    if current["rope_type"] != "default":
        raise ValueError(f"--rope-scaling cannot be added to this model's own {current['rope_type']} scaling")
    trained = config.max_position_embeddings
    factor = float(factor or math.ceil(tokens / trained))
    scaled = current | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaled["original_max_position_embeddings"] = trained
    parameters = config.rope_parameters | {"full_attention": scaled} if per_layer_type else scaled
    return {"rope_parameters": parameters, "max_position_embeddings": int(trained * factor)}


def _check_memory(footprint: Footprint, tokens: int, layout: Layout) -> None:
    needs = [(footprint.weights[rank], footprint.cache(rank, tokens)) for rank in range(layout.tp)]
    if layout.device == "cuda":
        (weights, cache), memory = max(needs, key=sum), torch.cuda.get_device_properties(0).total_memory
    else:  # the ranks of a host share its memory
        weights, cache = map(sum, zip(*needs[: int(os.environ.get("LOCAL_WORLD_SIZE", layout.tp))], strict=True))
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if weights + cache > memory:
        raise ValueError(
            f"a cache of {tokens} tokens ({readable(cache)}) and the weights ({readable(weights)}) do not fit in "
            f"{readable(memory)}; try a lower --max-new-tokens, --kv-dtype fp8 or more ranks (see `tp-attention plan`)"
        )
