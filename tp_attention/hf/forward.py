"""What runs around a sharded model's own `forward`: padding, packing, sequence parallelism and the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache import ShardedCache
from ..parallel.agreement import agree
from ..parallel.collectives import gather_slices
from ..parallel.loss import vocab_parallel_cross_entropy
from ..parallel.mesh import Mesh
from ..parallel.randomness import share_rng
from ..parallel.sequence import gather_sequence, split_sequence
from ..rope import check_positions
from ..step import Step
from .compat import CACHE
from .tuned import run_tuned

Arguments = dict[str, Any]
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels")


def run_decoder(decoder: Any, forward: Callable[..., Any], kwargs: Arguments) -> Any:
    """The base model: hand the layers one `Step`, and keep transformers from building a mask."""
    split = decoder.layers[0].self_attn.sequence_parallel and decoder.mesh.tp_size > 1
    _refuse_options(decoder.config, kwargs, split)
    ids, embeds, mask = kwargs.get("input_ids"), kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    if (ids is None) == (embeds is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    tokens: Any = embeds if ids is None else ids
    batch, length = tokens.shape[:2]
    if "tpa_step" not in kwargs:  # the graph runner brings its own
        _check_ranks(decoder, kwargs)
        kwargs["tpa_step"] = _make_step(kwargs, batch, length, tokens.device)
    kwargs["position_ids"] = kwargs["tpa_step"].position_ids
    if mask is None or mask.ndim != 4:  # a 4-D mask reaches the layers untouched; an empty one says there is none
        kwargs["attention_mask"] = tokens.new_empty(0, 0, 0, 0)
    if decoder.training and kwargs.get(CACHE) is None and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    if not split:
        return forward(**kwargs)
    embeds = decoder.embed_tokens(ids) if embeds is None else embeds
    out = forward(**kwargs | {"input_ids": None, "inputs_embeds": split_sequence(embeds, decoder.mesh)})
    whole = gather_sequence(out[0], decoder.mesh, length)
    if isinstance(out, tuple):
        return (whole, *out[1:])
    out.last_hidden_state = whole
    return out


def run_language_model(model: Any, forward: Callable[..., Any], kwargs: Arguments) -> Any:
    """The causal LM: take the loss from split logits, and send a `ShardedCache` down the tuned path."""
    as_dict = kwargs.pop("return_dict", None)
    if model.mesh.tp_size > 1 and set(vars(model).get("peft_config", ())) - vars(model).get("sharded_adapters", set()):
        raise ValueError("PEFT's own functions do not shard an adapter; use tpa.get_peft_model or tpa.load_adapter")
    if "tpa_step" not in kwargs:
        _check_ranks(model.base_model, kwargs)
    if kwargs.get("labels") is not None and isinstance(model.loss_function, VocabParallelLoss):
        head = model.lm_head
        head.gather_output = False
        try:
            out = forward(**kwargs, return_dict=True)
        finally:
            head.gather_output = True
        logits = None if model.training else gather_slices(out.logits, model.mesh.tp, -1, head.shards["weight"].slices)
        out = type(out)(**{**out, "logits": logits})
    elif isinstance(kwargs.get(CACHE), ShardedCache):
        out = run_tuned(model, forward, kwargs)
    else:
        out = forward(**kwargs, return_dict=True)
    return out if (model.config.return_dict if as_dict is None else as_dict) else out.to_tuple()


@dataclass
class VocabParallelLoss:
    """transformers' causal-LM loss, on this rank's share of the logits or on whole ones."""

    mesh: Mesh

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        mesh = Mesh() if logits.shape[-1] == vocab_size else self.mesh
        return vocab_parallel_cross_entropy(
            logits, shift_labels, vocab_size, mesh, ignore_index=ignore_index, num_items_in_batch=num_items_in_batch
        )


def _make_step(kwargs: Arguments, batch: int, length: int, device: torch.device) -> Step:
    cache, positions, mask = kwargs.get(CACHE), kwargs.get("position_ids"), kwargs.get("attention_mask")
    past = int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0  # type: ignore[union-attr]
    find_documents = positions is not None and cache is None and (mask is None or mask.ndim == 2)
    if positions is None:
        positions = torch.arange(past, past + length, device=device)[None]
    check_positions(positions, batch, length)
    padding = None
    if mask is not None and mask.ndim != 4:
        if (
            mask.ndim != 2
            or len(mask) != batch
            or mask.shape[1] < past + length
            or (mask.shape[1] > length and cache is None)
        ):
            raise ValueError(f"attention_mask has shape {tuple(mask.shape)}; expected {(batch, past + length)} or 4-D")
        padding = None if mask.all() else mask.to(device, torch.bool)
    return Step(positions, padding, find_documents)


def _check_ranks(decoder: Any, kwargs: Arguments) -> None:
    """Compare inputs at the first training step, which also aligns the ranks' dropout; or always, if asked to."""
    mesh = decoder.mesh
    first_step = decoder.training and torch.is_grad_enabled() and "inputs_checked" not in vars(decoder)
    if (first_step or mesh.check) and not torch.compiler.is_compiling():
        agree(mesh.tp_host, "the model's inputs", {name: kwargs.get(name) for name in _INPUTS})
        if first_step:
            learned = (
                getattr(layer.keys, "requires_grad", False) for layer in getattr(kwargs.get(CACHE), "layers", ())
            )
            if mesh.tp_size > 1 and any(learned):
                raise ValueError("a learned cache, as in prefix tuning, would get only a part of its gradient")
            share_rng(mesh.tp_host, mesh.device)
            decoder.inputs_checked = True


def _refuse_options(config: Any, kwargs: Arguments, sequence_parallel: bool) -> None:
    if kwargs.get("output_attentions") or config.output_attentions:
        raise ValueError("output_attentions is not supported: attention weights are never built")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported; pass a 4-D attention_mask")
    if isinstance(kwargs.get("attention_mask"), dict):
        raise ValueError("an attention_mask per layer type is not supported; pass a 2-D or a 4-D one")
    if kwargs.get("cu_seq_lens_q") is not None and kwargs.get("position_ids") is None:
        raise ValueError("cu_seq_lens_q is not read; mark packed documents with position_ids that restart")
    if sequence_parallel and (kwargs.get("output_hidden_states") or config.output_hidden_states):
        raise ValueError("output_hidden_states is not supported with sequence_parallel=True")
