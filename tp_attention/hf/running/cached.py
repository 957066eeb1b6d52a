"""A language model's pass with a cache: prompts in chunks, and single tokens through the runner."""

from contextlib import nullcontext

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...attention.batch import BATCH, Batch
from ...inference.graphs.runner import say_why_no_graph
from ...inference.sharded_cache import ShardedCache
from ...parallel.sharding.model_state import ModelState
from ..architectures.multimodal import has_media
from ..compat import CACHE, Arguments, Method
from .call import GenerateCall, current_call, generating
from .inputs import described, token_key
from .logits import forward_with_own_logits


def run_cached(
    model: PreTrainedModel, state: ModelState, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast:
    """Run a pass that has any kind of cache."""
    cache = kwargs[CACHE]
    tokens = kwargs[token_key(kwargs)]
    is_step = tokens.shape[1] == 1
    if not isinstance(cache, ShardedCache):
        if is_step:
            reason = f"a {type(cache).__name__} is no tpa.ShardedCache"
            say_why_no_graph(state, tokens.device, reason)
        return forward(**kwargs)

    call = current_call(state)
    if call is not None and call.cache is not cache:
        call = None
    if is_step:
        return _decode(model, state, forward, kwargs, call)
    if _needs_whole_pass(model, kwargs):
        chunk_size = None
    elif call is not None and call.chunk_size:
        chunk_size = call.chunk_size
    else:
        chunk_size = cache.chunk_size
    return _prefill(model, forward, kwargs, chunk_size)


def run_pooled(
    model: PreTrainedModel, state: ModelState, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast:
    """Run a pass that an `Engine` has described. The logits are this rank's columns."""
    kwargs["use_cache"] = False
    kwargs["return_dict"] = True
    with generating(GenerateCall(state)):
        return forward_with_own_logits(model, forward, kwargs)


def _needs_whole_pass(model: PreTrainedModel, kwargs: Arguments) -> bool:
    """Whether the caller wants more than logits, or has images or a mask that we cannot divide."""
    if has_media(kwargs):
        return True
    if kwargs.get("output_hidden_states") or model.config.output_hidden_states:
        return True
    mask = kwargs.get("attention_mask")
    return kwargs.get("labels") is not None or (mask is not None and mask.ndim != 2)


def _decode(
    model: PreTrainedModel,
    state: ModelState,
    forward: Method,
    kwargs: Arguments,
    call: GenerateCall | None,
) -> CausalLMOutputWithPast:
    """Run one token a row, as a replayed graph where that is possible."""
    cache = kwargs[CACHE]
    tokens = kwargs[token_key(kwargs)]
    padded = call.padded if call else None
    if call is None or tokens.ndim > 2 or _needs_whole_pass(model, kwargs):
        reason = "hidden states were asked for, or embeddings given"
        say_why_no_graph(state, tokens.device, reason if call else "only `generate` replays one")
        with described(kwargs, padded=padded) as batch:
            return forward(**kwargs | {BATCH: batch})

    def logits_of(ids: Tensor, batch: Batch) -> Tensor:
        logits = call.prepared.logits(ids, batch) if call.prepared else None
        if logits is not None:
            return logits
        others = kwargs if cache.runner.obstacle else {CACHE: cache, "return_dict": True}
        return forward(**others | {"input_ids": ids, BATCH: batch}).logits

    with described(kwargs, padded=padded) as batch:
        if cache.runner.obstacle:
            logits = logits_of(tokens, batch)
        else:
            logits = cache.runner.step(logits_of, tokens, batch, call.waits)
    if cache.runner.obstacle:  # the capture may have failed just now
        say_why_no_graph(state, tokens.device, cache.runner.obstacle)
    return CausalLMOutputWithPast(logits=logits, **{CACHE: cache})


def _prefill(
    model: PreTrainedModel, forward: Method, kwargs: Arguments, chunk_size: int | None
) -> CausalLMOutputWithPast:
    """Run several tokens a row. Whole chunks that need no logits stop at the decoder."""
    cache = kwargs[CACHE]
    key = token_key(kwargs)
    rows, length = kwargs[key].shape[:2]
    mask = kwargs.get("attention_mask")
    positions = kwargs.get("position_ids")
    past = cache.get_seq_length()
    cache.store.check_room(rows, length)

    logits_to_keep = kwargs.get("logits_to_keep")
    if not isinstance(logits_to_keep, int):
        logits_to_keep = 0  # which means all
    chunks = []
    if chunk_size and logits_to_keep:
        count = max(0, length - logits_to_keep) // chunk_size
        chunks = [slice(index * chunk_size, (index + 1) * chunk_size) for index in range(count)]
    rest = slice(chunks[-1].stop if chunks else 0, length)

    planned_length = 0  # RoPE may depend on the length of the whole prompt
    if chunks:
        planned_length = past + length if positions is None else int(positions.max()) + 1

    def run(
        module: Method, options: Arguments, tokens: slice, tentative: int = 0
    ) -> CausalLMOutputWithPast:
        options = options | {key: kwargs[key][:, tokens], CACHE: cache}
        if chunks and positions is not None:
            options["position_ids"] = positions[..., tokens]
        if chunks and mask is not None:
            options["attention_mask"] = mask[:, : past + tokens.stop]
        with described(options, planned_length, tentative) as batch:
            out = module(**options | {BATCH: batch})
        if cache.on_prefill:
            cache.on_prefill(tokens.stop - tokens.start)
        return out

    with cache.store.undone_on_failure(rows) if chunks else nullcontext():
        for chunk in chunks:
            run(model.base_model, {}, chunk)
        # Assisted decoding asks for the logits of its guesses, and then crops the wrong ones.
        guesses = max(0, min(logits_to_keep, length) - 1)
        return run(forward, kwargs, rest, tentative=guesses)
