"""What an outer call tells the modules beneath it, where transformers cannot hand it on.

Each is a context variable, so it holds only in the thread that has set it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import Cache

from ...inference.steps.prepared import PreparedStep
from ...parallel.sharding.model_state import ModelState

Value = TypeVar("Value")
# Takes the head and the hidden states, calls the head as it likes, and returns the "logits".
HeadCall = Callable[[Callable[..., Any], Tensor], Tensor]


@dataclass
class GenerateCall:
    """A call of `generate`, or a pass of an `Engine`."""

    state: ModelState
    cache: Cache | None = None  # the caller's
    prompt_length: int | None = None  # None if the input leaves out what the cache holds
    chunk_size: int | None = None
    planned_length: int = 0  # of a prompt that transformers feeds in chunks
    padded: bool = True  # it is taken to be, until the first pass has seen the mask
    prepared: PreparedStep | None = None  # with a cache of ours
    waits: bool = True  # for each replayed step; if not, the loop waits for what it reads


_GENERATE_CALL: ContextVar[GenerateCall | None] = ContextVar("generate_call", default=None)
_HEAD_CALL: ContextVar[HeadCall | None] = ContextVar("head_call", default=None)
_WANTS_LOSS_ALONE: ContextVar[bool] = ContextVar("wants_loss_alone", default=False)


def generating(call: GenerateCall) -> AbstractContextManager[None]:
    """Return a context in which the model's passes belong to `call`."""
    return _setting(_GENERATE_CALL, call)


def current_call(state: ModelState) -> GenerateCall | None:
    """Return the running call, if it is one of the model with that state."""
    call = _GENERATE_CALL.get()
    if call is not None and call.state is state:
        return call
    return None


def is_generating() -> bool:
    return not torch.is_grad_enabled() and _GENERATE_CALL.get() is not None


def calling_head_by(call: HeadCall | None) -> AbstractContextManager[None]:
    """Return a context in which `call` makes the calls of a model's head."""
    return _setting(_HEAD_CALL, call)


@torch.compiler.disable
def pending_head_call() -> HeadCall | None:
    return _HEAD_CALL.get()


def loss_alone() -> AbstractContextManager[None]:
    """Return a context in which a pass with labels need not return logits, as in training."""
    return _setting(_WANTS_LOSS_ALONE, True)


def wants_loss_alone() -> bool:
    return _WANTS_LOSS_ALONE.get()


@contextmanager
def _setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
