"""From `generate`'s arguments to a job that is known to be sound, before any rank starts."""

import io
import json
import math
import re
import sys
from argparse import Namespace
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from ..inference.cache_file import check_target, read_header
from ..positions.rope import rope_settings
from .models import checked_config, default_dtype, dtypes, fetch_weights, tokenizer_for
from .offline.texts import Prompter, StopStrings
from .planning.footprint import Footprint
from .ranks import Layout, say
from .text import shared_length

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
    day: date  # what the chat template takes for today: that of a saved cache, whose tokens it is among
    system: str | None


def read_prompt(args: Namespace) -> str:
    text = args.prompt
    if text is None:
        data = (
            sys.stdin.buffer.read()
            if args.prompt_file == "-"
            else Path(args.prompt_file).read_bytes()
        )
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().strip("\n")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{args.prompt_file} is not UTF-8 text ({error.reason} at byte {error.start})"
            ) from None
    if not text.strip():
        raise ValueError("the prompt is empty")
    if args.prompt is None and re.match(
        r'\s*\{.*"(prompt|messages)"\s*:.*\}\s*$', text.partition("\n")[0]
    ):
        say(
            f"warning: {args.prompt_file} looks like JSON Lines, and is one prompt; --prompts takes one from each line"
        )
    return text


def prepare(args: Namespace, layout: Layout, text: str) -> Job:
    config, tokenizer = (
        checked_config(args.model, layout.tp),
        tokenizer_for(args.model, args.adapter),
    )
    saved = _saved_cache(args.load_cache)
    if not text.startswith(earlier := saved["text"]):
        text = earlier + SEPARATOR + text
    if args.save_cache and (
        Path(args.save_cache).is_dir() or not Path(args.save_cache).parent.is_dir()
    ):
        raise ValueError(
            f"--save-cache needs a file in a folder that exists, got {args.save_cache}"
        )
    if args.save_cache:
        check_target(args.save_cache)

    system = saved["system"] if args.system is None else args.system
    encode = Prompter(tokenizer, saved["day"], args.raw, system).ids
    StopStrings(tokenizer, args.stop)
    ids = encode(text)
    lasting = shared_length(ids[:-1], encode(f"{text}{SEPARATOR}?")) if args.save_cache else 0
    capacity = max(len(ids) + args.max_new_tokens, saved["length"])
    changes = rope_changes(args, config, len(ids), capacity, saved["changes"])
    dtype, kv_dtype = fitting_dtypes(args, config, layout, capacity)
    fetch_weights(args.model, args.adapter)
    return Job(args, text, ids, lasting, capacity, dtype, kv_dtype, changes, saved["day"], system)


def fitting_dtypes(
    args: Namespace, config: PretrainedConfig, layout: Layout, capacity: int
) -> tuple[torch.dtype, torch.dtype]:
    """Of the weights and of the cache. Refuses them if they leave no room for `capacity` tokens."""
    dtype, kv_dtype = dtypes(args, default_dtype(config, layout.device))
    advice = "a lower --max-new-tokens, --kv-dtype fp8 or more ranks"
    Footprint(config, layout.tp, dtype, kv_dtype, cp=layout.cp).check_fits(layout, capacity, advice)
    return dtype, kv_dtype


def rope_changes(
    args: Namespace, config: PretrainedConfig, length: int, capacity: int, changes: dict[str, Any]
) -> dict[str, Any]:
    """To the config, for a prompt of `length` tokens. `changes` are those of a saved cache."""
    kind, factor = args.rope_scaling or (None, None)
    if kind and (factor or not changes):
        changes = _scaled_rope(config, kind, factor, capacity)
    if length > (trained := changes.get("max_position_embeddings", config.max_position_embeddings)):
        say(
            f"warning: the prompt's {length} tokens exceed the model's {trained}; --rope-scaling yarn extends that"
        )
    return changes


def _scaled_rope(
    config: PretrainedConfig, kind: str, factor: float | None, tokens: int
) -> dict[str, Any]:
    per_layer_type = (
        "full_attention" in config.rope_parameters
    )  # windows see no long distances, and stay
    current = rope_settings(config, "full_attention")
    if current["rope_type"] != "default":
        raise ValueError(
            f"--rope-scaling cannot be added to this model's own {current['rope_type']} scaling"
        )
    trained = config.max_position_embeddings
    factor = float(factor or math.ceil(tokens / trained))
    scaled = current | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaled["original_max_position_embeddings"] = trained
    parameters = config.rope_parameters | {"full_attention": scaled} if per_layer_type else scaled
    return {"rope_parameters": parameters, "max_position_embeddings": int(trained * factor)}


def _saved_cache(path: str | None) -> dict[str, Any]:
    if not path:
        return {"text": "", "length": 0, "changes": {}, "day": date.today(), "system": None}
    header = read_header(path)
    if not {"text", "token_ids"} <= header["notes"].keys():
        raise ValueError(f"{path} was not written by --save-cache, so its text is unknown")
    try:  # format 1 has no checksum
        ids, changes = (
            json.loads(header["notes"].get(key, "{}")) for key in ("token_ids", "config_changes")
        )
        day = date.fromisoformat(
            header["notes"].get("day") or str(date.fromtimestamp(Path(path).stat().st_mtime))
        )
        found = {"text": "" + header["notes"]["text"], "length": max(len(ids), header["length"])}
        return found | {"changes": {**changes}, "day": day, "system": header["notes"].get("system")}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
