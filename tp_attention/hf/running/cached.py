"""A language model's forward pass with a cache: prompts in chunks, and single tokens through the runner."""

from functools import partial

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...attention.batch import BATCH, Batch
from ...inference.graphs.runner import say_why_no_graph
from ...inference.sharded_cache import ShardedCache
from ...parallel.sharding.model_state import ModelState
from ..compat import CACHE, Arguments, Method, with_parts
from .call import GenerateCall, current_call, running
from .inputs import described, token_key
from .logprobs import own_logits


def run_cached(
    model: PreTrainedModel, state: ModelState, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast:
    cache, tokens, mask = kwargs[CACHE], kwargs[token_key(kwargs)], kwargs.get("attention_mask")
    is_step = tokens.shape[1] == 1
    if not isinstance(cache, ShardedCache):
        if is_step:
            say_why_no_graph(
                state, tokens.device, f"a {type(cache).__name__} is no tpa.ShardedCache"
            )
        return forward(**kwargs)
    call = current_call(state)
    call = call if call is not None and call.cache is cache else None
    wants_more = (
        kwargs.get("output_hidden_states")
        or model.config.output_hidden_states
        or kwargs.get("labels") is not None
        or (mask is not None and mask.ndim != 2)
    )
    if not is_step:
        return _prefill(
            model,
            forward,
            kwargs,
            None if wants_more else (call and call.chunk_size) or cache.chunk_size,
        )

    def logits_of(ids: Tensor, batch: Batch) -> Tensor:
        return forward(input_ids=ids, return_dict=True, **{CACHE: cache, BATCH: batch}).logits

    with described(kwargs, padded=call.padded if call else None) as batch:
        reason = _why_no_runner(call, cache, wants_more or tokens.ndim > 2)
        if reason:
            out = forward(**kwargs | {BATCH: batch})
        else:
            out = CausalLMOutputWithPast(
                logits=cache.runner.step(logits_of, tokens, batch), **{CACHE: cache}
            )
    if reason := reason or cache.runner.obstacle:
        say_why_no_graph(state, tokens.device, reason)
    return out


def run_pooled(
    model: PreTrainedModel, state: ModelState, kwargs: Arguments
) -> CausalLMOutputWithPast:
    """A pass that an `Engine` has described. The logits are this rank's columns."""
    with running(GenerateCall(state, None, None, None, 0)):
        forward = with_parts(model, lm_head=partial(own_logits, model.lm_head))
        return forward(**kwargs, use_cache=False, return_dict=True)


def _why_no_runner(call: GenerateCall | None, cache: ShardedCache, is_unusual: bool) -> str | None:
    if call is None:
        return "only `generate` replays one"
    return (
        "hidden states were asked for, or embeddings given" if is_unusual else cache.runner.obstacle
    )


def _prefill(
    model: PreTrainedModel, forward: Method, kwargs: Arguments, size: int | None
) -> CausalLMOutputWithPast:
    """Chunks of `size` tokens that need no logits stop at the decoder. The rest is one pass."""
    cache, mask, positions = kwargs[CACHE], kwargs.get("attention_mask"), kwargs.get("position_ids")
    key, past, keep = token_key(kwargs), cache.get_seq_length(), kwargs.get("logits_to_keep")
    (rows, length), keep = kwargs[key].shape[:2], keep if isinstance(keep, int) else 0
    cache.store.check_room(rows, length)
    last = max(0, length - keep) // size * size if size and keep else 0
    planned = 0 if not last else past + length if positions is None else int(positions.max()) + 1
    report = cache.on_prefill or (lambda _: None)

    def run(
        module: Method, options: Arguments, start: int, stop: int, tentative: int = 0
    ) -> CausalLMOutputWithPast:
        options = options | {key: kwargs[key][:, start:stop], CACHE: cache}
        if last and positions is not None:
            options["position_ids"] = positions[..., start:stop]
        if last and mask is not None:
            options["attention_mask"] = mask[:, : past + stop]
        with described(options, planned, tentative) as batch:
            out = module(**options | {BATCH: batch})
        report(stop - start)
        return out

    try:
        for start in range(0, last, size or 1):
            run(model.base_model, {}, start, start + (size or 0))
        # Assisted decoding asks for the logits of its guesses, and then crops the wrong ones.
        return run(forward, kwargs, last, length, max(0, min(keep, length) - 1))
    except BaseException:
        if cache.get_seq_length() > past and not cache.store.why_no_crop(
            past
        ):  # else the finished chunks stay
            cache.store.crop(past)
        raise
