"""What a running `generate` or evaluation tells the forward passes beneath it, which transformers cannot hand on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from transformers import Cache

from ...parallel.sharding.model_state import ModelState


@dataclass
class GenerateCall:
    state: ModelState
    cache: Cache | None  # the caller's
    prompt_length: int | None  # None if the input leaves out what the cache holds
    chunk_size: int | None
    planned_length: int  # of a prompt that transformers feeds in chunks; else 0
    padded: bool = True  # until the first pass has seen the mask


_CURRENT: ContextVar[GenerateCall | None] = ContextVar("tp_attention_generate", default=None)
_LOSS_ALONE: ContextVar[bool] = ContextVar("tp_attention_loss_alone", default=False)


@contextmanager
def running(call: GenerateCall) -> Iterator[None]:
    token = _CURRENT.set(call)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current_call(state: ModelState) -> GenerateCall | None:
    """The call of that model which is running in this thread."""
    call = _CURRENT.get()
    return call if call is not None and call.state is state else None


def is_generating() -> bool:
    return not torch.is_grad_enabled() and _CURRENT.get() is not None


@contextmanager
def loss_alone() -> Iterator[None]:
    """Passes with labels need not return logits, as in training."""
    token = _LOSS_ALONE.set(True)
    try:
        yield
    finally:
        _LOSS_ALONE.reset(token)


def wants_loss_alone() -> bool:
    return _LOSS_ALONE.get()
