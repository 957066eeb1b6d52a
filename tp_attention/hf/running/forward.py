"""What runs around a sharded model's own `forward`: the checks, the batch description, and its cuts."""

from functools import partial

import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from ...attention.batch import BATCH
from ...inference.sharded_cache import ShardedCache
from ...parallel.communication.collectives import gather_tokens, split_tokens
from ...parallel.layers.randomness import share_rng
from ...parallel.sharding.model_state import ModelState, state_of
from ...parallel.training.guards.inputs import compare_inputs
from ...parallel.training.guards.weights import check_weights
from ..architectures.multimodal import refuse_media
from ..compat import CACHE, Arguments, Method, ready_mask, remove_output_hooks
from .cached import run_cached, run_pooled
from .call import current_call, is_generating
from .context import OWN_TOKENS, context_split_of, run_own_tokens
from .inputs import described
from .logprobs import SCORING, run_scoring
from .loss import (
    VocabParallelLoss,
    forward_with_loss_alone,
    forward_with_split_logits,
    needs_no_logits,
)

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_LABELS = ("labels", "shift_labels")
_EDITS = "Hooks and patches must do the same on all ranks, and a patched `forward` must call the one that it replaces"


def run_language_model(
    model: PreTrainedModel, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast | tuple | dict:
    """The causal LM."""
    state, as_dict = state_of(model), kwargs.get("return_dict")
    if state.mesh.tp_size > 1 and set(vars(model).get("peft_config", ())) - state.sharded_adapters:
        raise ValueError(
            "PEFT's own functions do not shard an adapter; use tpa.get_peft_model or tpa.load_adapter"
        )
    _refuse_options(model.config, kwargs)
    if BATCH not in kwargs and isinstance(kwargs.get(CACHE), ShardedCache):  # else the decoder does
        _check(model.base_model, state, kwargs)
    labels = {name: kwargs[name] for name in _LABELS if kwargs.get(name) is not None}
    if labels:
        compare_inputs(state.mesh, state.mesh.cp_tp, "the model's inputs", labels)
    if getattr(model.config, "output_router_logits", False) and (
        BATCH in kwargs or is_generating()
    ):
        kwargs["output_router_logits"] = (
            False  # a setting left from training; nothing here reads the balancing loss
        )
    if BATCH in kwargs:
        return run_pooled(model, state, kwargs)
    if SCORING in kwargs:
        request = kwargs.pop(SCORING)
        return run_scoring(model, kwargs, **request)
    if kwargs.get("labels") is not None and isinstance(model.loss_function, VocabParallelLoss):
        forward = partial(
            forward_with_loss_alone
            if needs_no_logits(model, kwargs)
            else forward_with_split_logits,
            model,
        )
    kwargs["return_dict"] = True
    out = (
        forward(**kwargs)
        if kwargs.get(CACHE) is None
        else run_cached(model, state, forward, kwargs)
    )
    return out if (model.config.return_dict if as_dict is None else as_dict) else out.to_tuple()


def run_decoder(
    decoder: PreTrainedModel, forward: Method, kwargs: Arguments
) -> BaseModelOutputWithPast | tuple:
    """The base model: hand the layers one `Batch`, unless the caller has made it."""
    state = state_of(decoder)
    if BATCH not in kwargs:
        _refuse_options(decoder.config, kwargs)
        _check(decoder, state, kwargs)
        call = None if kwargs.get(CACHE) is None else current_call(state)
        with described(kwargs, call.planned_length if call else 0) as batch:
            return run_decoder(decoder, forward, kwargs | {BATCH: batch})

    run, gathers = partial(_run_layers, decoder, state, forward), not kwargs.pop(OWN_TOKENS, False)
    if kwargs[BATCH].placement or not context_split_of(decoder, state, kwargs):
        return run(kwargs)
    as_dict = (
        decoder.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
    )
    out = run_own_tokens(decoder, state, run, kwargs | {"return_dict": True}, gathers)
    return out if as_dict else out.to_tuple()


def _run_layers(
    decoder: PreTrainedModel, state: ModelState, forward: Method, kwargs: Arguments
) -> BaseModelOutputWithPast | tuple:
    batch, mesh = kwargs[BATCH], state.mesh
    kwargs |= {"position_ids": batch.positions, "attention_mask": ready_mask()}
    is_edited = state.structure is not None and state.structure.is_edited
    if is_edited:
        batch.unread_mask = kwargs["attention_mask"]
    if decoder.training and kwargs.get(CACHE) is None and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    if split := mesh.tp_size > 1 and state.sequence_parallel and not is_generating():
        if kwargs.get("output_hidden_states") or decoder.config.output_hidden_states:
            raise ValueError("output_hidden_states is not supported with sequence_parallel=True")
        embeds = (
            decoder.get_input_embeddings()(kwargs["input_ids"])
            if kwargs.get("inputs_embeds") is None
            else kwargs["inputs_embeds"]
        )
        kwargs |= {"input_ids": None, "inputs_embeds": split_tokens(embeds, mesh.tp)}
    out = forward(**kwargs)
    remove_output_hooks(decoder)
    if is_edited and not split:
        compare_inputs(mesh, mesh.tp, "the decoder's output", {"the hidden states": out[0]}, _EDITS)
    if split and isinstance(out, tuple):
        return (gather_tokens(out[0], mesh.tp, batch.length), *out[1:])
    if split:
        out.last_hidden_state = gather_tokens(out[0], mesh.tp, batch.length)
    if split and out.get(
        "router_logits"
    ):  # the routers also saw the tokens that even out the ranks' parts
        by_row = (x.view(len(out[0]), -1, x.shape[-1]) for x in out.router_logits)
        out.router_logits = tuple(x[:, : batch.length].flatten(0, 1) for x in by_row)
    return out


@torch.compiler.disable
def _check(decoder: PreTrainedModel, state: ModelState, kwargs: Arguments) -> None:
    """Look at the model, the inputs and the cache before a pass. `generate` has done so once for all of its passes."""
    mesh, cache = state.mesh, kwargs.get(CACHE)
    if current_call(state) is None or mesh.check:
        compare_inputs(
            mesh, mesh.cp_tp, "the model's inputs", {name: kwargs.get(name) for name in _INPUTS}
        )
    if current_call(state) is None:
        assert state.structure is not None
        state.structure()
        if isinstance(cache, ShardedCache):
            cache.check_serves(state.structure.attentions)
            cache.check_is_current()
    if decoder.training and torch.is_grad_enabled() and not state.has_trained:
        layers = getattr(cache, "layers", ())
        if mesh.tp_size > 1 and any(
            getattr(layer.keys, "requires_grad", False) for layer in layers
        ):
            raise ValueError(
                "a learned cache, as in prefix tuning, would get only a part of its gradient"
            )
        check_weights(decoder.modules())
        share_rng(mesh.cp_tp, mesh.device)  # for dropout
        state.has_trained = True


def _refuse_options(config: PretrainedConfig, kwargs: Arguments) -> None:
    refuse_media(config, kwargs)
    if kwargs.get("output_attentions") or config.output_attentions:
        raise ValueError("output_attentions is not supported: attention weights are never built")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported; pass a 4-D attention_mask")
    if isinstance(kwargs.get("attention_mask"), dict):
        raise ValueError(
            "an attention_mask per layer type is not supported; pass a 2-D or a 4-D one"
        )
    if kwargs.get("cu_seq_lens_q") is not None and kwargs.get("position_ids") is None:
        raise ValueError(
            "cu_seq_lens_q is not read; mark packed documents with position_ids that restart"
        )
