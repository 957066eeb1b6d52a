"""Differences between transformers' releases, and every private method of it that we replace."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from transformers import GenerationMixin

# The keyword under which a model takes its cache: `past_key_values` in 5.17, `cache` in 5.27.
_parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _parameters else "past_key_values"


def override(model: Any, name: str, function: Callable[..., Any]) -> None:
    """Replace a method on one model. `function(model, original, arguments)` gets all arguments by keyword.

    The signature stays, since transformers inspects it; and as a bound method it survives a deepcopy.
    """
    original = getattr(type(model), name)
    positional = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(positional, args, strict=False))
        for spelling in ("cache", "past_key_values"):
            if spelling in kwargs:
                kwargs[CACHE] = kwargs.pop(spelling)
        return function(self, MethodType(original, self), kwargs)

    setattr(model, name, MethodType(method, model))


def adapt_generation_internals(model: Any, wrap_stopping_criteria: Callable[[Any, Any], Any]) -> None:
    override(model, "_get_stopping_criteria", lambda self, original, kw: wrap_stopping_criteria(self, original(**kw)))
    # Static caches then take their head count from their first update, not from the config.
    override(model, "_get_static_cache_init_shape", lambda *_: None)
    # Compiling would break at every layer, where a foreign cache's length is read.
    override(model, "_valid_auto_compile_criteria", lambda *_: False)
    # For a static cache `generate` would turn the padding mask into a query × key one.
    model.create_masks_for_generate = lambda attention_mask, **_: attention_mask


def enable_recomputation(model: Any) -> None:
    """Activation checkpointing, whose switch 5.27 renames."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def initialize(model: Any, module: Any) -> None:
    """Give one unsharded module of `model` the weights of an untrained model."""
    model._init_weights(module)
