"""From `generate`'s arguments to a job that is known to be sound, before any rank starts."""

import io
import json
import math
import re
import sys
from argparse import Namespace
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from ..inference.cache_file import check_target, read_header
from ..positions.rope import rope_settings
from .images import encode_with_images
from .models import checked_config, default_dtype, dtypes, fetch_weights, tokenizer_for
from .offline.texts import Prompter, StopStrings
from .planning.footprint import Footprint
from .ranks import Layout, say
from .text import shared_length

SEPARATOR = "\n\n"  # between a saved cache's text and the next prompt
_JSON_PROMPT = re.compile(r'\s*\{.*"(prompt|messages)"\s*:.*\}\s*$')


@dataclass
class Job:
    """All that a rank needs to continue one prompt."""

    args: Namespace
    text: str
    ids: list[int]
    lasting: int  # how many of the ids stay the same when more text follows
    capacity: int  # of the cache, in tokens
    dtype: torch.dtype
    kv_dtype: torch.dtype
    config_changes: dict[str, Any]
    day: date  # what the chat template takes for today; a saved cache holds its day as tokens
    system: str | None
    media: dict[str, Tensor]  # what the model takes beside the ids, for --image


@dataclass
class _SavedPrompt:
    """What --save-cache has noted beside K and V. The defaults stand for no saved cache."""

    day: date
    text: str = ""
    length: int = 0  # in tokens
    config_changes: dict[str, Any] = field(default_factory=dict)
    system: str | None = None


def read_prompt(args: Namespace) -> str:
    """Return the text of --prompt or --prompt-file."""
    is_from_file = args.prompt is None
    text = _read_prompt_file(args.prompt_file) if is_from_file else args.prompt
    if not text.strip():
        raise ValueError("the prompt is empty")
    first_line = text.partition("\n")[0]
    if is_from_file and _JSON_PROMPT.match(first_line):
        say(
            f"warning: {args.prompt_file} looks like JSON Lines, and is one prompt; "
            "--prompts takes one from each line"
        )
    return text


def _read_prompt_file(name: str) -> str:
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        # Unlike `decode`, a text stream also turns Windows' line endings into "\n".
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} is not UTF-8 text ({error.reason} at byte {error.start})"
        ) from None
    return text.strip("\n")


def prepare(args: Namespace, layout: Layout, text: str) -> Job:
    """Check the arguments, tokenize the prompt and download the weights."""
    config = checked_config(args.model, layout.tp)
    tokenizer = tokenizer_for(args.model, args.adapter)
    saved = _read_saved_prompt(args.load_cache)
    if not text.startswith(saved.text):
        text = saved.text + SEPARATOR + text
    if args.save_cache:
        _check_can_save_to(args.save_cache)

    system = saved.system if args.system is None else args.system
    prompter = Prompter(tokenizer, saved.day, args.raw, system)
    StopStrings(tokenizer, args.stop)  # refuses bad ones now
    media: dict[str, Tensor] = {}
    if args.image:
        ids, media = encode_with_images(args.model, args.image, text, system)
    else:
        ids = prompter.ids(text)
    lasting = 0
    if args.save_cache:
        with_more_text = prompter.ids(f"{text}{SEPARATOR}?")
        lasting = shared_length(ids[:-1], with_more_text)

    capacity = max(len(ids) + args.max_new_tokens, saved.length)
    changes = rope_changes(
        args, config, length=len(ids), capacity=capacity, changes=saved.config_changes
    )
    dtype, kv_dtype = fitting_dtypes(args, config, layout, capacity)
    fetch_weights(args.model, args.adapter)
    return Job(
        args=args,
        text=text,
        ids=ids,
        lasting=lasting,
        capacity=capacity,
        dtype=dtype,
        kv_dtype=kv_dtype,
        config_changes=changes,
        day=saved.day,
        system=system,
        media=media,
    )


def _check_can_save_to(name: str) -> None:
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--save-cache needs a file in a folder that exists, got {name}")
    check_target(name)


def fitting_dtypes(
    args: Namespace, config: PretrainedConfig, layout: Layout, capacity: int
) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of the weights and the cache, if they leave room for `capacity` tokens."""
    dtype, kv_dtype = dtypes(args, default_dtype(config, layout.device))
    footprint = Footprint(config, layout.tp, dtype, kv_dtype, cp=layout.cp)
    footprint.check_fits(layout, capacity, "a lower --max-new-tokens, --kv-dtype fp8 or more ranks")
    return dtype, kv_dtype


def rope_changes(
    args: Namespace, config: PretrainedConfig, length: int, capacity: int, changes: dict[str, Any]
) -> dict[str, Any]:
    """Return the changes to the config that --rope-scaling asks for.

    `changes` are those of a saved cache, and stay unless the flag names a factor. Warns if the
    prompt's `length` is more than the changed model covers.
    """
    if args.rope_scaling:
        kind, factor = args.rope_scaling
        if factor or not changes:
            changes = _scaled_rope(config, kind, factor, capacity)
    covered = changes.get("max_position_embeddings", config.max_position_embeddings)
    if length > covered:
        say(
            f"warning: the prompt's {length} tokens exceed the model's {covered}; "
            "--rope-scaling yarn extends that"
        )
    return changes


def _scaled_rope(
    config: PretrainedConfig, kind: str, factor: float | None, tokens: int
) -> dict[str, Any]:
    """Return the changes that stretch RoPE by `factor`, or else by enough for `tokens`."""
    current = rope_settings(config, "full_attention")
    if current["rope_type"] != "default":
        raise ValueError(
            f"--rope-scaling cannot be added to this model's own {current['rope_type']} scaling"
        )
    trained = config.max_position_embeddings
    factor = float(factor or math.ceil(tokens / trained))
    parameters = current | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        parameters["original_max_position_embeddings"] = trained
    if "full_attention" in config.rope_parameters:
        # Each type of layer has its own RoPE. Sliding windows see no long distances, and stay.
        parameters = config.rope_parameters | {"full_attention": parameters}
    return {"rope_parameters": parameters, "max_position_embeddings": int(trained * factor)}


def _read_saved_prompt(path: str | None) -> _SavedPrompt:
    if not path:
        return _SavedPrompt(day=date.today())
    header = read_header(path)
    notes = header["notes"]
    if "text" not in notes or "token_ids" not in notes:
        raise ValueError(f"{path} was not written by --save-cache, so its text is unknown")

    # Format 1 has no checksum, so its notes may hold anything.
    try:
        ids = json.loads(notes["token_ids"])
        changes = json.loads(notes.get("config_changes", "{}"))
        if not isinstance(notes["text"], str) or not isinstance(changes, dict):
            raise TypeError("its notes are not those of --save-cache")
        if notes.get("day"):
            day = date.fromisoformat(notes["day"])
        else:
            day = date.fromtimestamp(Path(path).stat().st_mtime)
        length = max(len(ids), header["length"])
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return _SavedPrompt(
        day=day,
        text=notes["text"],
        length=length,
        config_changes=changes,
        system=notes.get("system"),
    )
