"""A model's forward pass over a `ShardedCache`: prompts in chunks, and single tokens through the graph runner."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..rope import RotaryEmbedding
from .compat import CACHE


def run_tuned(model: Any, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    cache, mask, positions = kwargs[CACHE], kwargs.get("attention_mask"), kwargs.get("position_ids")
    key = "input_ids" if kwargs.get("input_ids") is not None else "inputs_embeds"
    tokens, past, keep = kwargs.get(key), cache.get_seq_length(), kwargs.get("logits_to_keep")
    wants_more = (
        kwargs.get("output_hidden_states") or kwargs.get("output_attentions") or kwargs.get("labels") is not None
    )
    if tokens is None or wants_more or (mask is not None and mask.ndim != 2):
        return forward(**kwargs, return_dict=True)
    batch, length = tokens.shape[:2]
    if length == 1 and key == "input_ids" and cache.runner is not None and positions is not None:
        return CausalLMOutputWithPast(logits=cache.runner(forward, tokens, positions, mask), **{CACHE: cache})

    cache.check_room(batch, length)
    if positions is None:
        positions = torch.arange(past, past + length, device=tokens.device)[None]

    def chunk(start: int, stop: int) -> dict[str, Any]:
        return {
            key: tokens[:, start:stop],
            "position_ids": positions[..., start:stop],
            "attention_mask": None if mask is None else mask[:, : past + stop],
            CACHE: cache,
        }

    # Chunks before the last need no logits, so they stop at the decoder.
    last = max(0, length - keep) // cache.chunk_size * cache.chunk_size if isinstance(keep, int) and keep else 0
    report = cache.on_prefill or (lambda _: None)
    with planned_length(model, int(positions.max()) + 1 if last else 0):
        for start in range(0, last, cache.chunk_size):
            model.base_model(**chunk(start, start + cache.chunk_size))
            report(cache.chunk_size)
        out = forward(**kwargs | chunk(last, length), return_dict=True)
    report(length - last)
    return out


@contextmanager
def planned_length(model: nn.Module, length: int) -> Iterator[None]:
    """Dynamic RoPE and LongRoPE must treat every chunk as a part of a prompt of this length."""
    ropes = [module for module in model.modules() if isinstance(module, RotaryEmbedding)] if length else []
    for rope in ropes:
        rope.planned_length = length
    try:
        yield
    finally:
        for rope in ropes:
            rope.planned_length = 0
