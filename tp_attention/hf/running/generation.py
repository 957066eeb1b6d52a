"""What runs around transformers' `generate`, so that all ranks pick the same tokens."""

import copy
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from ...cache.store import UNKNOWN
from ...inference.graphs.runner import say_why_no_graph
from ...inference.sharded_cache import ShardedCache, attentions_of
from ...inference.steps.prepared import PreparedStep
from ...parallel.communication.agreement import agree
from ...parallel.layers.randomness import share_rng
from ...parallel.sharding.model_state import ModelState, state_of
from ..architectures.families import FAMILIES
from ..architectures.multimodal import has_media, refuse_media
from ..compat import CACHE, Arguments, Method, adapt_generation_internals, override
from .call import GenerateCall, current_call, generating
from .inputs import cached_length, with_padding_marked
from .lookahead import LookaheadLoop, can_look_ahead
from .media import forget_images
from .stopping import shared_criteria

_KEYS_OF_THE_PROMPT = ("inputs_embeds", "inputs", "input_ids")


def install(model: PreTrainedModel) -> None:
    """Wrap the generation methods of a sharded causal language model."""
    refills_cache = _refills_cache(model)
    state_of(model).refills_cache = refills_cache
    prepare_inputs = _prepare_inputs_with_refill if refills_cache else _prepare_inputs
    override(model, "generate", _generate)
    override(model, "prepare_inputs_for_generation", prepare_inputs)
    adapt_generation_internals(model, most_tokens=_room_for_guesses)


def generate_together(model: PreTrainedModel, generate: Method, kwargs: Arguments) -> object:
    """Stand in for the `generate` of a model whose own code keeps its cache."""
    _prepare_ranks(model, kwargs)
    return generate(**kwargs)


def _generate(model: PreTrainedModel, generate: Method, kwargs: Arguments) -> object:
    refuse_media(model.config, kwargs)
    state = state_of(model)
    settings = _prepare_ranks(model, kwargs)
    assert state.structure is not None
    state.structure()
    call = _begin_call(model, kwargs, settings.get("prefill_chunk_size"))
    if can_look_ahead(settings, kwargs):
        kwargs["custom_generate"] = LookaheadLoop(call, partial(_must_refill, model, call.cache))
    with generating(call):
        return generate(**kwargs)


def _prepare_ranks(model: PreTrainedModel, kwargs: Arguments) -> Arguments:
    """Change the call so that all ranks pick and stop alike, and return its plain settings."""
    state = state_of(model)
    group = state.mesh.cp_tp
    settings = _settings_of(model, kwargs)
    _agree_on_call(state, settings, kwargs)
    share_rng(group, state.mesh.device)  # all ranks have the same logits, so now they sample alike
    if settings.get("cache_implementation") == "paged":
        raise ValueError("cache_implementation='paged' is not supported; pass a tpa.ShardedCache")

    # A compiled step would break at every layer, where the length of a foreign cache is read.
    _change_setting(kwargs, "disable_compile", True)
    given_criteria = kwargs.get("stopping_criteria") or ()
    criteria = shared_criteria(given_criteria, settings.get("max_time"), group)
    if criteria is not None:
        kwargs["stopping_criteria"] = criteria
        _change_setting(kwargs, "max_time", math.inf)  # None would mean the model's default
    return settings


def _settings_of(model: PreTrainedModel, kwargs: Arguments) -> Arguments:
    """Return the call's plain settings: the model's, then the given config's, then the keywords."""
    settings = model.generation_config.to_diff_dict()
    if kwargs.get("generation_config") is not None:
        settings.update(kwargs["generation_config"].to_diff_dict())
    settings.update({key: value for key, value in kwargs.items() if _is_plain(value)})
    if "max_time" in kwargs:
        settings["max_time"] = kwargs["max_time"]  # which may be None
    return settings


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return len(value) > 0 and all(_is_plain(item) for item in value)
    return isinstance(value, Tensor | bool | int | float | str)


def _change_setting(kwargs: Arguments, name: str, value: object) -> None:
    """Set it in the call's config if it has one, since transformers warns of keywords beside it."""
    config = kwargs.get("generation_config")
    if config is None or name in kwargs:
        kwargs[name] = value
    else:
        kwargs["generation_config"] = copy.copy(config)
        setattr(kwargs["generation_config"], name, value)


def _prompt_of(kwargs: Arguments) -> Tensor | None:
    for key in _KEYS_OF_THE_PROMPT:
        if kwargs.get(key) is not None:
            return kwargs[key]
    return None


def _agree_on_call(state: ModelState, settings: Arguments, kwargs: Arguments) -> None:
    """Streamers and stopping criteria may differ between ranks. What decides a token may not."""
    cache = kwargs.get(CACHE)
    must_be_equal = {
        **settings,
        "input_ids": _prompt_of(kwargs),
        "the cache": type(cache).__name__,
        "the cache's length": cached_length(cache),
        "logits processors": len(kwargs.get("logits_processor") or ()),
    }
    must_be_equal.pop("max_time", None)
    must_be_equal.pop("inputs", None)  # it stands under "input_ids"
    agree(state.mesh.cp_tp, "generate", must_be_equal)


def _begin_call(model: PreTrainedModel, kwargs: Arguments, chunk_size: int | None) -> GenerateCall:
    """Describe the call for its passes, and get a cache of ours ready."""
    state = state_of(model)
    cache = kwargs.get(CACHE)
    prompt = _prompt_of(kwargs)
    mask = kwargs.get("attention_mask")
    given_length = 1 if prompt is None else prompt.shape[1]
    # A mask that is longer than the prompt also covers what the cache holds.
    text_length = given_length if mask is None else mask.shape[1]
    has_whole_text = given_length == text_length

    call = GenerateCall(state, cache, chunk_size=chunk_size)
    if has_whole_text:
        call.prompt_length = given_length
    if isinstance(cache, ShardedCache):
        assert state.structure is not None
        cache.check_serves(state.structure.attentions)
        past = cached_length(cache)
        if given_length < text_length <= past:
            raise ValueError(
                f"the cache holds {past} tokens and the input {text_length}; pass the whole text"
            )
        cache.refresh(has_whole_text=has_whole_text)
        if has_whole_text:
            forget_images(model.base_model)
            if has_media(kwargs):  # equal ids may stand for other images
                cache.reset()
        call.prepared = PreparedStep(model, cache.store, keeps_split=False)
        kwargs["use_cache"] = True
        if chunk_size:
            kwargs["prefill_chunk_size"] = None  # our own pass makes the chunks
    elif chunk_size:
        call.planned_length = text_length if mask is None else int(mask.sum(1).max())
    return call


def _prepare_inputs(model: PreTrainedModel, prepare: Method, kwargs: Arguments) -> Arguments:
    """Before the first pass the rows are expanded and the mask is final, so fit our cache then."""
    cache = kwargs.get(CACHE)
    if kwargs.get("is_first_iteration") and isinstance(cache, ShardedCache):
        call = current_call(state_of(model))
        if call is not None:
            _fit_cache_to_prompt(call, cache, kwargs)
    return prepare(**kwargs)


def _fit_cache_to_prompt(call: GenerateCall, cache: ShardedCache, kwargs: Arguments) -> None:
    """Keep as much of the cache as the prompt begins with, and have only the rest computed."""
    mask = kwargs.get("attention_mask")
    call.padded = mask is not None and not mask.all()
    if call.prompt_length is None:
        return
    ids = kwargs["input_ids"]
    embeddings = kwargs.get("inputs_embeds")
    if embeddings is not None:
        ids = torch.full(embeddings.shape[:2], UNKNOWN, device=embeddings.device)
    prompt = with_padding_marked(ids, mask)[:, : call.prompt_length]  # guesses may follow it
    cache.keep_prefix(prompt)
    kwargs["next_sequence_length"] = ids.shape[1] - cache.get_seq_length()


def _room_for_guesses(model: PreTrainedModel) -> int | None:
    state = state_of(model)
    say_why_no_graph(state, model.device, "assisted decoding checks several tokens at a time")
    call = current_call(state)
    if call is not None and isinstance(call.cache, ShardedCache):
        if call.cache.store.states:
            raise ValueError(
                "assisted decoding takes back its wrong guesses, which the recurrent states in a "
                "ShardedCache cannot; leave out the cache"
            )
        return call.cache.max_tokens
    return None


def _refills_cache(model: PreTrainedModel) -> bool:
    """Whether `generate` computes all keys anew when the text outgrows LongRoPE's short regime."""
    family = FAMILIES.get(model.config.model_type)
    if family is not None:
        return family.refills_cache
    # Phi-3's relatives do so, in their own version of this method.
    usual = GenerationMixin.prepare_inputs_for_generation
    has_own_method = type(model).prepare_inputs_for_generation is not usual
    return has_own_method and getattr(attentions_of(model)[0].rope, "rope_type", None) == "longrope"


def _must_refill(model: PreTrainedModel, cache: object, text_length: int) -> bool:
    """Whether the text has just left LongRoPE's short regime, in a model that then starts over."""
    if not state_of(model).refills_cache:
        return False
    rope: Any = attentions_of(model)[0].rope
    if getattr(rope, "rope_type", None) != "longrope":
        return False
    return 0 < cached_length(cache) <= rope.short_length < text_length


def _prepare_inputs_with_refill(model: PreTrainedModel, _: Method, kwargs: Arguments) -> Arguments:
    """Replace Phi-3's own method, which discards the caller's cache, even an empty one."""
    cache = kwargs.get(CACHE)
    if _must_refill(model, cache, kwargs["input_ids"].shape[1]):
        kwargs["next_sequence_length"] = None
        if isinstance(cache, ShardedCache):
            cache.reset()
        else:
            kwargs[CACHE] = None
    usual = partial(GenerationMixin.prepare_inputs_for_generation, model)
    return _prepare_inputs(model, usual, kwargs)
