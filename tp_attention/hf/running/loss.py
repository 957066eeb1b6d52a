"""A causal language model's loss, for which no rank holds all the logits.

Where nobody wants the logits, the head makes them a chunk at a time. Otherwise they stay split by
vocabulary until the loss has been taken.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...parallel.communication.collectives import gather_columns
from ...parallel.communication.context import ContextSplit, sum_terms
from ...parallel.communication.mesh import Mesh
from ...parallel.loss.cross_entropy import vocab_parallel_cross_entropy
from ...parallel.loss.scores import ScoringRequest
from ...parallel.sharding.model_state import state_of
from ..architectures.multimodal import decoder_of
from ..compat import CACHE, Arguments, Method
from .call import calling_head_by, pending_head_call, wants_loss_alone
from .context import OWN_TOKENS, average_gradients_over_cp, check_ids, context_split_of
from .inputs import token_key
from .logits import finish_logits, forward_with_own_logits, no_logits, user_sees_logits

_IGNORED = -100


def forward_with_labels(
    model: PreTrainedModel, forward: Method, /, **kwargs: object
) -> CausalLMOutputWithPast:
    """Run the model's `forward`, which may add a balancing loss to ours.

    The output has logits only outside training, and unless `loss_alone` is in force.
    """
    if user_sees_logits(model):
        out = forward(**kwargs)
        return _with_logits(out, None) if model.training else out
    if _needs_no_logits(model, kwargs):
        return _with_logits(_forward_in_chunks(model, forward, kwargs), None)
    return _forward_with_split_logits(model, forward, kwargs)


def _forward_with_split_logits(
    model: PreTrainedModel, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast:
    """Take the loss from this rank's columns. Outside training, gather the logits afterwards."""
    out = forward_with_own_logits(model, forward, kwargs)
    if model.training:
        return _with_logits(out, None)
    head = model.lm_head
    return _with_logits(out, gather_columns(out.logits, head.mesh.tp, head.shards["weight"].slices))


@dataclass
class VocabParallelLoss:
    """The `loss_function` of a sharded model: transformers' loss, on split or whole logits."""

    mesh: Mesh

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = _IGNORED,
        shift_labels: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        head_call = pending_head_call()
        if isinstance(head_call, _LossCall):
            return head_call.loss
        if shift_labels is None:
            shift_labels = _shifted(labels, ignore_index)
        are_whole = logits.shape[-1] == vocab_size
        return vocab_parallel_cross_entropy(
            logits,
            shift_labels,
            vocab_size,
            mesh=Mesh() if are_whole else self.mesh,
            ignore_index=ignore_index,
            num_items_in_batch=num_items_in_batch,
        )


@dataclass
class _LossCall:
    """Has the head find the loss in place of returning logits."""

    tokens: Tensor  # the indices of those that have a label, among all of this rank's rows
    labels: Tensor  # of those tokens
    divisor: Tensor | int
    finish: Callable[[Tensor], Tensor]
    context_split: ContextSplit | None

    def __call__(self, head: Method, hidden: Tensor) -> Tensor:
        device = hidden.device
        labelled = hidden.flatten(0, 1).index_select(0, self.tokens.to(device))
        request = ScoringRequest(self.labels.to(device), self.finish, summed=True)
        total_logprob = head(labelled, scoring=request)[0]
        if self.context_split:
            total_logprob = sum_terms(total_logprob, self.context_split.group)
        self.loss: Tensor = -total_logprob / torch.as_tensor(self.divisor, device=device)
        return no_logits(hidden)


def _needs_no_logits(model: PreTrainedModel, kwargs: Arguments) -> bool:
    if torch.compiler.is_compiling():  # a graph cannot select the tokens that have a label
        return False
    if not model.training and not wants_loss_alone():
        return False
    keep = kwargs.get("logits_to_keep")
    asks_for_logits = torch.is_tensor(keep) or bool(keep)
    return not asks_for_logits and kwargs.get(CACHE) is None


def _forward_in_chunks(
    model: PreTrainedModel, forward: Method, kwargs: Arguments
) -> CausalLMOutputWithPast:
    kwargs["use_cache"] = kwargs.get("use_cache") or False
    ignored = kwargs.get("ignore_index", _IGNORED)
    labels = kwargs.get("shift_labels")
    if labels is None:
        labels = _shifted(kwargs["labels"], ignored)
    shape = kwargs[token_key(kwargs)].shape[:2]
    if labels.shape != shape:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; expected that of the input, {tuple(shape)}"
        )
    divisor = kwargs.get("num_items_in_batch")
    if divisor is None:
        divisor = (labels != ignored).sum()

    state = state_of(model)
    context_split = context_split_of(decoder_of(model), state, kwargs)
    if context_split:
        check_ids("labels", labels.where(labels != ignored, 0), decoder_of(model).config.vocab_size)
        average_gradients_over_cp(model.lm_head, state)
        labels = context_split.take(labels, ignored)
    labels = labels.flatten()
    if labels.is_meta:
        tokens = torch.arange(len(labels), device="meta")
    else:  # this reads to the host, so it comes before the device has any work to wait for
        tokens = (labels != ignored).nonzero()[:, 0]

    head_call = _LossCall(
        tokens=tokens,
        labels=labels[tokens],
        divisor=divisor,
        finish=partial(finish_logits, model, 1.0),
        context_split=context_split,
    )
    with calling_head_by(head_call):
        return forward(**kwargs, **{OWN_TOKENS: True})


def _shifted(labels: Tensor, ignored: int) -> Tensor:
    """Move each label to the token that has to predict it."""
    return F.pad(labels[..., 1:], (0, 1), value=ignored)


def _with_logits(out: CausalLMOutputWithPast, logits: Tensor | None) -> CausalLMOutputWithPast:
    return type(out)(**{**out, "logits": logits})
