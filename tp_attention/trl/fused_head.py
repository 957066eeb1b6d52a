"""Stand in for the `forward` that TRL adds to a model, and from which it takes log-probabilities.

That one multiplies by `lm_head.weight`, which here is one rank's share of the vocabulary.
"""

from functools import partial
from typing import Any

import torch
import trl
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ..hf.compat import Arguments, Method, override
from ..hf.running.forward import run_language_model
from ..hf.running.logprobs import SCORING
from ..hf.sharding import is_sharded

_IGNORED_LABEL = -100


def add_fused_lm_head(
    original: Method, model: nn.Module, outputs: tuple[str, ...] = ("log_probs",)
) -> None:
    if is_sharded(model):
        with_statistics = len(outputs) > 1
        override(model, "forward", partial(_forward, with_statistics))
    else:  # the user's own, whole reference model
        original(model, outputs=outputs)


def _forward(
    with_statistics: bool, model: PreTrainedModel, forward: Method, kwargs: Arguments
) -> object:
    """Run the model. If TRL passes `fused_lm_head`, return the labels' scores and no logits."""
    if not kwargs.pop("fused_lm_head", False):
        return run_language_model(model, forward, kwargs)

    labels = kwargs.get("shift_labels")  # (batch, length): each position's next token
    if labels is None:
        labels = kwargs["labels"][:, 1:]
    is_counted = labels != _IGNORED_LABEL
    label_count = kwargs.pop("num_items_in_batch", None)
    if label_count is None:
        label_count = is_counted.sum().clamp(min=1)
    balancing_weight = kwargs.pop("router_aux_loss_coef", None)
    if balancing_weight is None:
        balancing_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)

    request = {
        "targets": labels.where(is_counted, 0),
        "temperature": 1.0,
        "with_statistics": with_statistics,
    }
    result: Any = run_language_model(model, forward, kwargs | {SCORING: request})
    router_logits = result.pop("router_logits")
    scores = {
        name: values.where(is_counted, torch.zeros_like(values))
        for name, values in result.items()
        if values is not None
    }

    loss = -scores["logprobs"].sum() / label_count
    aux_loss = None
    if router_logits is not None:
        aux_loss = balancing_loss(model, router_logits, kwargs.get("attention_mask"), loss)
        loss = loss + balancing_weight * aux_loss
    return trl.trainer.utils.FusedCausalLMOutput(
        loss=loss,
        aux_loss=aux_loss,
        log_probs=scores["logprobs"],
        entropy=scores.get("entropy"),
        log_sum_sq_probs=scores.get("log_sum_of_squares"),
        mean_logits=scores.get("mean_logits"),
        is_top1=scores.get("is_best"),
        label_mask=is_counted,
    )


def balancing_loss(
    model: PreTrainedModel,
    router_logits: tuple[Tensor, ...],
    attention_mask: Tensor | None,
    loss: Tensor,
) -> Tensor:
    """Return Mixtral's loss for balancing the experts, which TRL gives every architecture."""
    if not router_logits:  # no layer has experts
        return 0 * loss
    experts = router_logits[0].shape[-1]
    experts_per_token = model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(router_logits, experts, experts_per_token, attention_mask)
