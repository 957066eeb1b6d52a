"""What runs around a sharded model's own `forward`: the checks, and the batch's description.

A call of a language model passes through `run_language_model`, transformers' code, `run_decoder`
and transformers' code again, which then calls the layers. In a multimodal model, `run_wrapper` and
the wrapper's own code come before the decoder.
"""

from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from ...attention.batch import BATCH, Batch
from ...attention.core.branches import FORKS
from ...inference.sharded_cache import ShardedCache
from ...parallel.communication.collectives import gather_tokens, split_tokens
from ...parallel.layers.randomness import share_rng
from ...parallel.sharding.model_state import ModelState, state_of
from ...parallel.training.guards.inputs import compare_inputs
from ...parallel.training.guards.weights import check_weights
from ..architectures.multimodal import TOKEN_TYPES, WRAPPERS, decoder_of, refuse_media
from ..compat import CACHE, Arguments, HFModule, Method, ready_mask, remove_output_hooks
from .cached import run_cached, run_pooled
from .call import calling_head_by, current_call, is_generating, pending_head_call
from .context import OWN_TOKENS, context_split_of, run_own_tokens
from .inputs import described
from .logprobs import SCORING, run_scoring
from .loss import VocabParallelLoss, forward_with_labels
from .media import add_positions, check_embeddings, check_media, own_tokens_of, with_embeddings

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_LABELS = ("labels", "shift_labels")
_ADVICE_ON_EDITS = (
    "Hooks and patches must do the same on all ranks, and a patched `forward` must call the one "
    "that it replaces"
)


def run_language_model(
    model: PreTrainedModel, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast | tuple | dict:
    """Stand in for the `forward` of a causal language model."""
    state = state_of(model)
    _check_language_model(model, state, kwargs)
    is_engines_pass = BATCH in kwargs
    if getattr(decoder_of(model).config, "output_router_logits", False) and (
        is_engines_pass or is_generating()
    ):
        kwargs["output_router_logits"] = False  # it is left from training, and nobody reads them

    if is_engines_pass:
        return run_pooled(model, state, forward, kwargs)
    add_positions(model.base_model, kwargs)
    if SCORING in kwargs:
        request = kwargs.pop(SCORING)
        return run_scoring(model, forward, kwargs, **request)

    wants_dict = _wants_dict(model.config, kwargs)
    kwargs["return_dict"] = True
    if kwargs.get("labels") is not None and isinstance(model.loss_function, VocabParallelLoss):
        forward = partial(forward_with_labels, model, forward)
    if kwargs.get(CACHE) is None:
        out = forward(**kwargs)
    else:
        out = run_cached(model, state, forward, kwargs)
    return out if wants_dict else out.to_tuple()


def run_decoder(
    decoder: PreTrainedModel, forward: Method, kwargs: Arguments
) -> BaseModelOutputWithPast | tuple:
    """Stand in for the `forward` of a base model, and hand its layers one `Batch`."""
    if pending_head_call() is not None:  # a hook in a layer may call the head, for whole logits
        with calling_head_by(None):
            return run_decoder(decoder, forward, kwargs)

    state = state_of(decoder)
    if BATCH in kwargs:
        return _run_described(decoder, state, forward, kwargs)
    with _checked_and_described(decoder, decoder.config, state, kwargs) as batch:
        return _run_described(decoder, state, forward, kwargs | {BATCH: batch})


def run_wrapper(base: PreTrainedModel, forward: Method, kwargs: Arguments) -> object:
    """Stand in for the `forward` of a multimodal base model, which merges images into the rows."""
    state = state_of(base)
    decoder = decoder_of(base)
    if BATCH not in kwargs:
        add_positions(base, kwargs)
        with _checked_and_described(decoder, base.config, state, kwargs) as batch:
            return run_wrapper(base, forward, kwargs | {BATCH: batch})

    batch = kwargs[BATCH]
    check_media(base, state, kwargs)
    check_embeddings(decoder, kwargs)
    if batch.has_media:
        kwargs.setdefault("position_ids", batch.positions)
    else:  # the decoder reads all it needs from the batch, so the wrapper need work nothing out
        kwargs["position_ids"] = batch.positions
        for name in TOKEN_TYPES:
            kwargs.pop(name, None)
        if WRAPPERS[base.config.model_type].makes_masks:
            kwargs["attention_mask"] = {}
    _spare_cache_in_training(base, kwargs)
    return forward(**kwargs)


def _spare_cache_in_training(module: PreTrainedModel, kwargs: Arguments) -> None:
    """Keep transformers from making a cache that the caller has not asked for."""
    if module.training and kwargs.get(CACHE) is None and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False


def _checked_and_described(
    decoder: PreTrainedModel, config: PretrainedConfig, state: ModelState, kwargs: Arguments
) -> AbstractContextManager[Batch]:
    _refuse_options(config, kwargs)
    _check_pass(decoder, state, kwargs)
    planned_length = 0
    if kwargs.get(CACHE) is not None:
        call = current_call(state)
        planned_length = call.planned_length if call else 0
    return described(kwargs, planned_length)


def _run_described(
    decoder: PreTrainedModel, state: ModelState, forward: Method, kwargs: Arguments
) -> BaseModelOutputWithPast | tuple:
    keeps_own_tokens = kwargs.pop(OWN_TOKENS, False)
    kwargs.pop(FORKS, None)  # the batch has them
    check_embeddings(decoder, kwargs)
    if kwargs[BATCH].placement or not context_split_of(decoder, state, kwargs):
        return _run_layers(decoder, state, forward, kwargs)
    out = run_own_tokens(
        decoder,
        state,
        run=partial(_run_layers, decoder, state, forward),
        kwargs=kwargs | {"return_dict": True},
        gathers=not keeps_own_tokens,
    )
    return out if _wants_dict(decoder.config, kwargs) else out.to_tuple()


def _run_layers(
    decoder: PreTrainedModel, state: ModelState, forward: Method, kwargs: Arguments
) -> BaseModelOutputWithPast | tuple:
    batch = kwargs[BATCH]
    mesh = state.mesh
    kwargs["position_ids"] = _positions_for(decoder, batch)
    masks = kwargs.get("attention_mask")
    if batch.has_media and isinstance(masks, dict):  # the wrapper has made them
        batch.layer_masks = {kind: mask for kind, mask in masks.items() if _is_whole_mask(mask)}
    kwargs["attention_mask"] = ready_mask()
    is_edited = state.structure is not None and state.structure.is_edited
    if is_edited:
        batch.unread_mask = kwargs["attention_mask"]
    _spare_cache_in_training(decoder, kwargs)
    if batch.documents and state.structure is not None and state.structure.recurrences:
        kwargs["use_cache"] = False  # a state is of one document
        kwargs[CACHE] = None
    kwargs.pop("logits_to_keep", None)  # with it, Gemma 4 would give its last layers fewer tokens

    if mesh.tp_size > 1 and state.sequence_parallel and not is_generating():
        out = _run_sequence_parallel(decoder, state, forward, kwargs)
    else:
        out = forward(**kwargs)
        if is_edited:
            outputs = {"the hidden states": out[0]}
            compare_inputs(mesh, mesh.tp, "the decoder's output", outputs, _ADVICE_ON_EDITS)
    remove_output_hooks(decoder)
    return out


def _positions_for(decoder: PreTrainedModel, batch: Batch) -> Tensor:
    if batch.axes is None:
        return batch.positions
    rotary: HFModule = getattr(decoder, "rotary_emb", None)
    if not hasattr(rotary, "mrope_section"):
        raise ValueError("position_ids has three axes, and this model's RoPE only one")
    if batch.has_media and rotary.rope_type in ("dynamic", "longrope"):
        raise ValueError(f"images are not supported with {rotary.rope_type} RoPE")
    return batch.axes


def _is_whole_mask(mask: object) -> bool:
    """Whether it has an entry for each query and key. Without one, our own rule is right."""
    if mask is not None and not isinstance(mask, Tensor):
        raise ValueError("with images, use attn_implementation='sdpa'")
    return mask is not None and mask.ndim == 4


def _run_sequence_parallel(
    decoder: PreTrainedModel, state: ModelState, forward: Method, kwargs: Arguments
) -> BaseModelOutputWithPast | tuple:
    """Give the layers this rank's part of the embeddings, and gather their output."""
    if kwargs.get("output_hidden_states") or decoder.config.output_hidden_states:
        raise ValueError("output_hidden_states is not supported with sequence_parallel=True")
    group = state.mesh.tp
    length = kwargs[BATCH].length
    out = forward(
        **own_tokens_of(with_embeddings(decoder, kwargs), partial(split_tokens, group=group))
    )

    hidden = gather_tokens(out[0], group, length)
    if isinstance(out, tuple):
        return hidden, *out[1:]
    out.last_hidden_state = hidden
    if out.get("router_logits"):
        # The routers have also seen the padding that evens out the ranks' parts.
        by_row = [logits.view(len(hidden), -1, logits.shape[-1]) for logits in out.router_logits]
        out.router_logits = tuple(logits[:, :length].flatten(0, 1) for logits in by_row)
    return out


def _wants_dict(config: PretrainedConfig, kwargs: Arguments) -> bool:
    if kwargs.get("return_dict") is None:
        return config.return_dict
    return kwargs["return_dict"]


def _check_language_model(model: PreTrainedModel, state: ModelState, kwargs: Arguments) -> None:
    mesh = state.mesh
    adapters = set(vars(model).get("peft_config", ()))
    if mesh.tp_size > 1 and adapters - state.sharded_adapters:
        raise ValueError(
            "PEFT's own functions do not shard an adapter; use tpa.get_peft_model or "
            "tpa.load_adapter"
        )
    _refuse_options(model.config, kwargs)
    # With our cache, the batch is described before the decoder is reached, which then trusts it.
    if BATCH not in kwargs and isinstance(kwargs.get(CACHE), ShardedCache):
        _check_pass(decoder_of(model), state, kwargs)
    labels = {name: kwargs[name] for name in _LABELS if kwargs.get(name) is not None}
    if labels:
        compare_inputs(mesh, mesh.cp_tp, "the model's inputs", labels)


@torch.compiler.disable
def _check_pass(decoder: PreTrainedModel, state: ModelState, kwargs: Arguments) -> None:
    """Look at the model, the inputs and the cache. `generate` does so once for all its passes."""
    mesh = state.mesh
    cache = kwargs.get(CACHE)
    is_inside_generate = current_call(state) is not None
    if not is_inside_generate or mesh.check:
        inputs = {name: kwargs.get(name) for name in _INPUTS}
        compare_inputs(mesh, mesh.cp_tp, "the model's inputs", inputs)
    if not is_inside_generate:
        assert state.structure is not None
        state.structure()
        if isinstance(cache, ShardedCache):
            cache.check_serves(state.structure.attentions)
            cache.check_is_current()

    if decoder.training and torch.is_grad_enabled() and not state.has_trained:
        if mesh.tp_size > 1 and _is_learned(cache):
            raise ValueError(
                "a learned cache, as in prefix tuning, would get only a part of its gradient"
            )
        check_weights(decoder.modules())
        share_rng(mesh.cp_tp, mesh.device)  # so that dropout between the blocks drops alike
        state.has_trained = True


def _is_learned(cache: object) -> bool:
    layers = getattr(cache, "layers", ())
    return any(getattr(layer.keys, "requires_grad", False) for layer in layers)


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
