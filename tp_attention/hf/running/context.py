"""A decoder under context parallelism. It gets whole rows, and its layers this rank's tokens."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from ...attention.batch import BATCH
from ...parallel.communication.context import ContextSplit
from ...parallel.layers.randomness import rank_rng
from ...parallel.layers.replicas import average_over_cp
from ...parallel.layers.watchers import output_hooks
from ...parallel.sharding.model_state import ModelState
from ..compat import CACHE, Arguments
from .inputs import token_key
from .media import own_tokens_of, with_embeddings

OWN_TOKENS = "tpa_own_tokens"  # the keyword by which a caller leaves `last_hidden_state` ungathered


def context_split_of(
    decoder: PreTrainedModel, state: ModelState, kwargs: Arguments
) -> ContextSplit | None:
    """Return how a call with these arguments is split. One that fills a cache is not."""
    if state.mesh.cp_size == 1 or kwargs.get(CACHE) is not None:
        return None
    fills_cache = kwargs.get("use_cache")
    if fills_cache is None:
        fills_cache = not decoder.training and getattr(decoder.config, "use_cache", False)
    if fills_cache:
        return None
    return ContextSplit(kwargs[token_key(kwargs)].shape[1], state.mesh.cp)


def average_gradients_over_cp(module: nn.Module, state: ModelState) -> None:
    """Call this before `module` runs on only this rank's tokens."""
    is_wrapped = state.is_fully_sharded or state.engine_access is not None
    average_over_cp(module, state.mesh, is_wrapped)


def check_ids(name: str, ids: Tensor, vocab_size: int) -> None:
    """Refuse an id outside the vocabulary, which otherwise only the rank that has it would do."""
    if ids.is_meta:
        return
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise ValueError(
            f"{name} has {int(outside[0])}, which is outside the vocabulary of {vocab_size}"
        )


def run_own_tokens(
    decoder: PreTrainedModel,
    state: ModelState,
    *,
    run: Callable[[Arguments], BaseModelOutputWithPast],
    kwargs: Arguments,
    gathers: bool,
) -> BaseModelOutputWithPast:
    """Call `run` on this rank's tokens, and gather its outputs to whole rows.

    Without `gathers`, `last_hidden_state` stays this rank's part.
    """
    batch = kwargs[BATCH].part(state.mesh.cp)
    split = batch.context_split
    tokens = kwargs[token_key(kwargs)]
    average_gradients_over_cp(decoder, state)
    if tokens.ndim == 2:
        embedding = decoder.get_input_embeddings()
        check_ids("input_ids", tokens, embedding.num_embeddings)
        if _needs_whole_rows(embedding):
            kwargs = with_embeddings(decoder, kwargs)

    # Different tokens must not drop alike.
    with rank_rng(split.group, tokens) if decoder.training else nullcontext():
        out = run(own_tokens_of(kwargs, split.split) | {BATCH: batch})

    if gathers:
        out.last_hidden_state = split.gather(out.last_hidden_state)
    if out.get("hidden_states"):
        out.hidden_states = tuple(x if x is None else split.gather(x) for x in out.hidden_states)
    if out.get("router_logits"):
        by_row = [logits.view(len(tokens), -1, logits.shape[-1]) for logits in out.router_logits]
        out.router_logits = tuple(split.gather(logits).flatten(0, 1) for logits in by_row)
    return out


def _needs_whole_rows(embedding: nn.Module) -> bool:
    """Whether a hook sees the embeddings. NEFTune's scales its noise by the length of a row."""
    for hook in output_hooks(embedding):
        only_gathers_weights = getattr(hook, "__module__", "").startswith(("deepspeed.", "torch."))
        if not only_gathers_weights:
            return True
    return False
