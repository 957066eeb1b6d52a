"""What runs around transformers' `generate`, so that all ranks pick the same tokens and stop together."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList
from transformers.generation import EosTokenCriteria, MaxLengthCriteria

from ..cache import ShardedCache
from ..parallel.agreement import agree
from ..parallel.block import Block
from ..parallel.collectives import Group
from ..parallel.randomness import share_rng
from .compat import CACHE, adapt_generation_internals, override
from .families import family_of
from .graph import DecodeRunner
from .tuned import planned_length


def install(model: Any) -> None:
    override(model, "generate", _generate)
    adapt_generation_internals(model, _stop_together)
    if family_of(model.config).refills_cache:
        override(model, "prepare_inputs_for_generation", _refill_at_long_rope)


def _generate(model: Any, generate: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    mesh, cache, mask = model.mesh, kwargs.get(CACHE), kwargs.get("attention_mask")
    prompt = next(
        (kwargs[key] for key in ("inputs_embeds", "inputs", "input_ids") if kwargs.get(key) is not None), None
    )
    settings = model.generation_config.to_diff_dict()
    if kwargs.get("generation_config") is not None:
        settings |= kwargs["generation_config"].to_diff_dict()
    settings |= {key: value for key, value in kwargs.items() if _is_plain(value)}
    # Streamers and stopping criteria may differ between ranks; what decides the tokens may not.
    facts = {key: value for key, value in settings.items() if key not in ("max_time", "inputs")}
    facts |= {"input_ids": prompt, "the cache": type(cache).__name__}
    past = int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0  # type: ignore[union-attr]
    facts |= {"the cache's length": past, "logits processors": len(kwargs.get("logits_processor") or ())}
    agree(mesh.tp_host, "generate", facts)
    share_rng(mesh.tp_host, mesh.device)  # all ranks have the same logits, so now they sample alike
    if settings.get("cache_implementation") == "paged":
        raise ValueError("cache_implementation='paged' is not supported; pass a tpa.ShardedCache")

    length = mask.shape[1] if mask is not None else 0 if prompt is None else prompt.shape[1]
    with ExitStack() as stack:
        for block in model.modules():
            if isinstance(block, Block) and block.sequence_parallel:  # one token cannot be split
                stack.enter_context(_setting(block, "sequence_parallel", False))
        if isinstance(cache, ShardedCache):
            if 0 < length <= past:
                raise ValueError(
                    f"the cache holds {past} tokens and the input {length}; pass the whole text, and crop the cache "
                    "to a shorter prefix of it"
                )
            if settings.get("prefill_chunk_size"):
                stack.enter_context(_setting(cache, "chunk_size", settings["prefill_chunk_size"]))
                kwargs["prefill_chunk_size"] = None
            kwargs["use_cache"] = True
            if not mesh.check:
                runner = DecodeRunner(model, cache, padded=_may_be_padded(prompt, mask, settings))
                stack.enter_context(_setting(cache, "runner", runner))
                stack.callback(runner.close)
        elif settings.get("prefill_chunk_size"):
            stack.enter_context(planned_length(model, length if mask is None else int(mask.sum(1).max())))
        return generate(**kwargs)


def _may_be_padded(prompt: Tensor | None, mask: Tensor | None, settings: dict[str, Any]) -> bool:
    if mask is not None:
        return not mask.all()
    pad = settings.get("pad_token_id")  # without a mask, `generate` may infer one from this token
    return prompt is not None and pad is not None and bool((prompt == pad).any())


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and bool(value) and all(_is_plain(item) for item in value)
    return isinstance(value, Tensor | bool | int | float | str)


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class _StopTogether(StoppingCriteriaList):
    group: Group

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return self.group.all_reduce(super().__call__(input_ids, scores, **kwargs).int()) > 0


def _stop_together(model: Any, criteria: Any) -> Any:
    """Length and EOS stop all ranks alike. Any other criterion, on any rank, costs one small collective a step."""
    unsure = any(type(criterion) not in (MaxLengthCriteria, EosTokenCriteria) for criterion in criteria)
    if not any(model.mesh.tp_host.gather_objects(unsure)):
        return criteria
    shared = _StopTogether(criteria)
    shared.group = model.mesh.tp
    return shared


def _refill_at_long_rope(model: Any, _: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Phi-3 computes all keys anew when the text outgrows the short frequencies. Its own version of this method
    does so by discarding the caller's cache, even an empty one.
    """
    rope, cache = model.base_model.layers[0].self_attn.rope, kwargs.get(CACHE)
    is_long = getattr(rope, "rope_type", None) == "longrope" and kwargs["input_ids"].shape[1] > rope.short_length
    if is_long and cache is not None and 0 < cache.get_seq_length() <= rope.short_length:
        kwargs["next_sequence_length"] = None
        if isinstance(cache, ShardedCache):
            cache.reset()
        else:
            kwargs[CACHE] = None
    return GenerationMixin.prepare_inputs_for_generation(model, **kwargs)
