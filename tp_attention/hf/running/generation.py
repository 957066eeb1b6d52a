"""What runs around transformers' `generate`, so that all ranks pick the same tokens and stop together."""

from functools import partial

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel, StoppingCriteriaList
from transformers.generation import EosTokenCriteria, MaxLengthCriteria

from ...cache.store import UNKNOWN
from ...inference.graphs.runner import say_why_no_graph
from ...inference.sharded_cache import ShardedCache, attentions_of
from ...parallel.communication.agreement import agree
from ...parallel.communication.group import Group
from ...parallel.layers.randomness import share_rng
from ...parallel.sharding.model_state import state_of
from ..architectures.families import FAMILIES
from ..architectures.multimodal import refuse_media
from ..compat import CACHE, Arguments, Method, adapt_generation_internals, override
from .call import GenerateCall, current_call, running
from .inputs import as_noted, cached_length


def install(model: PreTrainedModel) -> None:
    override(model, "generate", _generate)
    if family := FAMILIES.get(model.config.model_type):
        refills = family.refills_cache
    else:  # as Phi-3's relatives do
        has_own = (
            type(model).prepare_inputs_for_generation
            is not GenerationMixin.prepare_inputs_for_generation
        )
        refills = has_own and getattr(attentions_of(model)[0].rope, "rope_type", None) == "longrope"
    state_of(model).refills_cache = refills
    override(
        model, "prepare_inputs_for_generation", _refill_at_long_rope if refills else _prepare_inputs
    )
    adapt_generation_internals(model, _stop_together, _room_for_guesses)


def _generate(model: PreTrainedModel, generate: Method, kwargs: Arguments) -> object:
    refuse_media(model.config, kwargs)
    state, cache, mask = state_of(model), kwargs.get(CACHE), kwargs.get("attention_mask")
    prompt = next(
        (
            kwargs[key]
            for key in ("inputs_embeds", "inputs", "input_ids")
            if kwargs.get(key) is not None
        ),
        None,
    )
    settings = model.generation_config.to_diff_dict()
    if kwargs.get("generation_config") is not None:
        settings |= kwargs["generation_config"].to_diff_dict()
    settings |= {key: value for key, value in kwargs.items() if _is_plain(value)}
    # Streamers and stopping criteria may differ between ranks; what decides the tokens may not.
    facts = {key: value for key, value in settings.items() if key not in ("max_time", "inputs")}
    facts |= {"input_ids": prompt, "the cache": type(cache).__name__}
    past = cached_length(cache)
    facts |= {
        "the cache's length": past,
        "logits processors": len(kwargs.get("logits_processor") or ()),
    }
    agree(state.mesh.cp_tp, "generate", facts)
    share_rng(
        state.mesh.cp_tp, state.mesh.device
    )  # all ranks have the same logits, so now they sample alike
    if settings.get("cache_implementation") == "paged":
        raise ValueError("cache_implementation='paged' is not supported; pass a tpa.ShardedCache")

    given = 1 if prompt is None else prompt.shape[1]
    length = (
        given if mask is None else mask.shape[1]
    )  # a longer mask covers what the cache holds too
    chunk_size, planned_length = settings.get("prefill_chunk_size"), 0
    assert state.structure is not None
    state.structure()
    if isinstance(cache, ShardedCache):
        cache.check_serves(state.structure.attentions)
        if given < length <= past:
            raise ValueError(
                f"the cache holds {past} tokens and the input {length}; pass the whole text"
            )
        cache.refresh(has_whole_text=given == length)
        kwargs |= {"use_cache": True} | ({"prefill_chunk_size": None} if chunk_size else {})
    elif chunk_size:
        planned_length = length if mask is None else int(mask.sum(1).max())
    with running(
        GenerateCall(state, cache, given if given == length else None, chunk_size, planned_length)
    ):
        return generate(**kwargs)


def _prepare_inputs(model: PreTrainedModel, prepare: Method, kwargs: Arguments) -> Arguments:
    """Before the first pass, when the rows are expanded and the mask is final, fit our cache to the prompt."""
    cache, mask = kwargs.get(CACHE), kwargs.get("attention_mask")
    call = current_call(state_of(model)) if kwargs.get("is_first_iteration") else None
    if call and cache is not None and isinstance(cache, ShardedCache):
        call.padded = mask is not None and not mask.all()
        if call.prompt_length is not None:
            ids, embeds = kwargs["input_ids"], kwargs.get("inputs_embeds")
            if embeds is not None:
                ids = torch.full(embeds.shape[:2], UNKNOWN, device=embeds.device)
            cache.keep_prefix(as_noted(ids, mask)[:, : call.prompt_length])  # guesses may follow
            kwargs["next_sequence_length"] = ids.shape[1] - cache.get_seq_length()
    return prepare(**kwargs)


def _room_for_guesses(model: PreTrainedModel) -> int | None:
    state = state_of(model)
    say_why_no_graph(state, model.device, "assisted decoding checks several tokens at a time")
    call = current_call(state)
    return call.cache.max_tokens if call and isinstance(call.cache, ShardedCache) else None


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return (
            type(value) in (list, tuple) and bool(value) and all(_is_plain(item) for item in value)
        )
    return isinstance(value, Tensor | bool | int | float | str)


class _StopTogether(StoppingCriteriaList):
    group: Group

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        return self.group.all_reduce(super().__call__(input_ids, scores, **kwargs).int()) > 0


def _stop_together(model: PreTrainedModel, criteria: StoppingCriteriaList) -> StoppingCriteriaList:
    """Length and EOS stop all ranks alike. Any other criterion, on any rank, costs one small collective a step."""
    unsure = any(
        type(criterion) not in (MaxLengthCriteria, EosTokenCriteria) for criterion in criteria
    )
    group = state_of(model).mesh.cp_tp
    if not any(group.gather_objects(unsure)):
        return criteria
    shared = _StopTogether(criteria)
    shared.group = group
    return shared


def _refill_at_long_rope(model: PreTrainedModel, _: Method, kwargs: Arguments) -> Arguments:
    """Phi-3 computes all keys anew when the text outgrows the short frequencies. Its own version of this method
    does so by discarding the caller's cache, even an empty one.
    """
    rope, cache = model.base_model.layers[0].self_attn.rope, kwargs.get(CACHE)
    is_long = (
        getattr(rope, "rope_type", None) == "longrope"
        and kwargs["input_ids"].shape[1] > rope.short_length
    )
    if is_long and cache is not None and 0 < cache.get_seq_length() <= rope.short_length:
        kwargs["next_sequence_length"] = None
        if isinstance(cache, ShardedCache):
            cache.reset()
        else:
            kwargs[CACHE] = None
    return _prepare_inputs(
        model, partial(GenerationMixin.prepare_inputs_for_generation, model), kwargs
    )
