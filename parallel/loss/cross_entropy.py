"""Cross-entropy over logits that are split by vocabulary."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..communication.collectives import gather_slices
from ..communication.group import Group
from ..communication.mesh import Mesh
from ..communication.second_order import gradients_by_formula, is_recording_backward
from ..layers.linear import local_ids
from ..layers.randomness import unmarked
from ..sharding.heads import split_evenly


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    mesh: Mesh,
    *,
    ignore_index: int = -100,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """The mean loss of this rank's share of `logits` (..., vocabulary) against whole `labels` (...).

    It accumulates in at least float32. `num_items_in_batch` replaces the count of labels as the divisor, for
    accumulation over unequal micro-batches. Every rank must call it.
    """
    logits = unmarked(logits)
    columns = split_evenly(vocab_size, mesh.tp_size)[mesh.tp_rank]
    if logits.shape != (*labels.shape, len(columns)):
        raise ValueError(
            f"expected this rank's logits as {(*labels.shape, len(columns))}, got {tuple(logits.shape)}"
        )
    labels = labels.to(logits.device).reshape(-1)
    counted = labels != ignore_index
    local, foreign = local_ids(labels.where(counted, 0), columns, vocab_size)
    losses = _CrossEntropy.apply(
        logits.reshape(-1, len(columns)), local[:, None], foreign[:, None], mesh.tp
    )
    count = counted.sum() if num_items_in_batch is None else num_items_in_batch
    return losses.where(counted, 0).sum() / torch.as_tensor(count, device=logits.device)


def loss_by_formula(
    logits: Tensor, local: Tensor, foreign: Tensor, group: Group
) -> tuple[Tensor, Tensor]:
    """Each token's loss (tokens,) and the log-sum-exp of its logits (tokens, 1), from this rank's columns of them."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    target = wide.gather(1, local).masked_fill(foreign, 0)
    own = torch.stack([wide.logsumexp(1, keepdim=True), target])
    # Two numbers per token from each rank, in one collective; backward needs none.
    normalisers, targets = gather_slices(
        own[None], group, 0, split_evenly(group.size, group.size)
    ).unbind(1)
    normaliser = normalisers.logsumexp(0)
    return (normaliser - targets.sum(0))[:, 0], normaliser


class _CrossEntropy(torch.autograd.Function):
    """`loss_by_formula`, which keeps no second copy of the logits for backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, local: Tensor, foreign: Tensor, group: Group) -> Tensor:
        losses, normaliser = loss_by_formula(logits, local, foreign, group)
        ctx.save_for_backward(logits, normaliser, local, foreign)
        ctx.group = group
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, normaliser, local, foreign = ctx.saved_tensors
        if is_recording_backward():
            formula = partial(loss_by_formula, local=local, foreign=foreign, group=ctx.group)
            return *gradients_by_formula(formula, [logits], [gradient, None]), None, None, None
        slope = (logits - normaliser).exp_()
        slope.scatter_add_(1, local, foreign.to(slope.dtype) - 1)
        return slope.mul_(gradient[:, None]).to(logits.dtype), None, None, None
