"""A decoder under context parallelism: it gets whole rows, and its layers see this rank's tokens."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from ...attention.batch import BATCH
from ...parallel.communication.context import ContextSplit
from ...parallel.layers.randomness import rank_rng
from ...parallel.layers.replicas import average_over_cp
from ...parallel.sharding.model_state import ModelState
from ..compat import CACHE, Arguments
from .inputs import token_key

OWN_TOKENS = "tpa_own_tokens"  # the keyword by which a caller leaves `last_hidden_state` ungathered


def context_split_of(
    decoder: PreTrainedModel, state: ModelState, kwargs: Arguments
) -> ContextSplit | None:
    """How a call with these arguments is cut. A cache needs every rank to see every token, and then it is not."""
    if state.mesh.cp_size == 1 or kwargs.get(CACHE) is not None:
        return None
    if (fills_cache := kwargs.get("use_cache")) is None:
        fills_cache = not decoder.training and getattr(decoder.config, "use_cache", False)
    return None if fills_cache else ContextSplit(kwargs[token_key(kwargs)].shape[1], state.mesh.cp)


def have_averaged(module: nn.Module, state: ModelState) -> None:
    average_over_cp(module, state.mesh, state.is_fully_sharded or state.engine_access is not None)


def check_ids(name: str, ids: Tensor, vocabulary: int) -> None:
    """Only the rank that has a bad one would notice it otherwise."""
    if not ids.is_meta and len(bad := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(
            f"{name} has {int(bad[0])}, which is outside the vocabulary of {vocabulary}"
        )


def run_own_tokens(
    decoder: PreTrainedModel, state: ModelState, run: Callable[[Arguments], BaseModelOutputWithPast],
    kwargs: Arguments, gathers: bool,
) -> BaseModelOutputWithPast:  # fmt: skip
    batch, key = kwargs[BATCH].part(state.mesh.cp), token_key(kwargs)
    context_split, tokens = batch.context_split, kwargs[key]
    embedding = decoder.get_input_embeddings()
    have_averaged(decoder, state)
    if key == "input_ids":
        check_ids(key, tokens, embedding.num_embeddings)
    if key == "input_ids" and _has_output_hook(embedding):
        kwargs, key, tokens = kwargs | {key: None}, "inputs_embeds", embedding(tokens)
    with (
        rank_rng(context_split.group, tokens) if decoder.training else nullcontext()
    ):  # tokens must not drop alike
        out = run(kwargs | {BATCH: batch, key: context_split.split(tokens)})
    if gathers:
        out.last_hidden_state = context_split.gather(out.last_hidden_state)
    if out.get("hidden_states"):
        out.hidden_states = tuple(
            x if x is None else context_split.gather(x) for x in out.hidden_states
        )
    if out.get("router_logits"):
        by_row = (x.view(len(tokens), -1, x.shape[-1]) for x in out.router_logits)
        out.router_logits = tuple(context_split.gather(x).flatten(0, 1) for x in by_row)
    return out


def _has_output_hook(embedding: nn.Module) -> bool:
    """Such a hook needs whole rows: NEFTune's scales its noise by their length. FSDP2's and ZeRO's do not."""
    hooks = (hook for part in embedding.modules() for hook in part._forward_hooks.values())
    return any(
        not getattr(hook, "__module__", "").startswith(("deepspeed.", "torch.")) for hook in hooks
    )
