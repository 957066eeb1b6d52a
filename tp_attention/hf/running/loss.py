"""The causal-LM loss: in chunks where nobody wants the logits, and else from logits that stay split by vocabulary."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...parallel.communication.collectives import gather_columns
from ...parallel.communication.context import sum_terms
from ...parallel.communication.mesh import Mesh
from ...parallel.loss.cross_entropy import vocab_parallel_cross_entropy
from ...parallel.loss.scores import ScoringRequest
from ...parallel.sharding.model_state import state_of
from ..compat import CACHE, Arguments, with_parts
from .call import wants_loss_alone
from .context import OWN_TOKENS, check_ids, context_split_of, have_averaged
from .inputs import token_key
from .logprobs import finish_logits, own_logits, watches_logits


def needs_no_logits(model: PreTrainedModel, kwargs: Arguments) -> bool:
    """For a pass with labels. A user's hook on the head gets logits, and a compiled graph cannot select tokens."""
    if torch.compiler.is_compiling() or not (model.training or wants_loss_alone()):
        return False
    keep = kwargs.get("logits_to_keep")
    return not (
        watches_logits(model.lm_head)
        or torch.is_tensor(keep)
        or keep
        or kwargs.get(CACHE) is not None
    )


def forward_with_loss_alone(model: PreTrainedModel, /, **kwargs: Any) -> CausalLMOutputWithPast:
    """The model's own `forward`, which may add a balancing loss, around a decoder whose output goes to our loss."""
    state, ignored, losses = state_of(model), kwargs.get("ignore_index", -100), []
    kwargs["use_cache"] = kwargs.get("use_cache") or False
    labels, shape = kwargs.get("shift_labels"), kwargs[token_key(kwargs)].shape[:2]
    labels = shifted(kwargs["labels"], ignored) if labels is None else labels
    if labels.shape != shape:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; expected that of the input, {tuple(shape)}"
        )
    count = (
        (labels != ignored).sum()
        if kwargs.get("num_items_in_batch") is None
        else kwargs["num_items_in_batch"]
    )
    if context_split := context_split_of(model.base_model, state, kwargs):
        check_ids("labels", labels.where(labels != ignored, 0), model.config.vocab_size)
        have_averaged(model.lm_head, state)
        labels = context_split.take(labels, ignored)
    # A read to the host, made before the device has any work to wait for.
    labels = labels.flatten()
    learned = (
        torch.arange(len(labels), device="meta")
        if labels.is_meta
        else (labels != ignored).nonzero()[:, 0]
    )

    def decoder(*args: object, **options: object) -> object:
        out = model.base_model(*args, **options, **{OWN_TOKENS: True})
        hidden, out.last_hidden_state = out[0], out[0].new_zeros(len(out[0]), 0, 1)
        scoring = ScoringRequest(
            labels[learned].to(hidden.device), partial(finish_logits, model, 1.0), summed=True
        )
        total = model.lm_head(
            hidden.flatten(0, 1).index_select(0, learned.to(hidden.device)), scoring=scoring
        )[0]
        losses.append(
            -(sum_terms(total, context_split.group) if context_split else total)
            / torch.as_tensor(count, device=total.device)
        )
        return out

    parts = {
        model.base_model_prefix: decoder,
        "lm_head": lambda x: x,
        "_loss_function": lambda *_, **__: losses[0],
    }
    out = with_parts(model, **parts)(**kwargs)
    return type(out)(**{**out, "logits": None})


def shifted(labels: Tensor, ignored: int) -> Tensor:
    return F.pad(labels[..., 1:], (0, 1), value=ignored)


def forward_with_split_logits(
    model: PreTrainedModel, /, **kwargs: object
) -> CausalLMOutputWithPast:
    """The model's own `forward`, with its softcap or scale, around a head that does not gather.

    Outside training the logits are gathered afterwards.
    """
    head = model.lm_head
    out = with_parts(model, lm_head=partial(own_logits, head))(**kwargs)
    logits = (
        None
        if model.training
        else gather_columns(out.logits, head.mesh.tp, head.shards["weight"].slices)
    )
    return type(out)(**{**out, "logits": logits})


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
        **_: object,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = shifted(labels, ignore_index)
        mesh = Mesh() if logits.shape[-1] == vocab_size else self.mesh
        return vocab_parallel_cross_entropy(
            logits,
            shift_labels,
            vocab_size,
            mesh,
            ignore_index=ignore_index,
            num_items_in_batch=num_items_in_batch,
        )
