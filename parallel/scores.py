"""Log-probabilities of tokens under a head that is split by vocabulary, a few tokens at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .group import Group
from .layers import local_ids
from .sequence import computed_in
from .shards import Shard

CHUNK = 1 << 25  # logits that a rank holds at once


class Scores(NamedTuple):
    """One number for each token, in at least float32. Only the first has a gradient, and the rest are on request."""

    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_of_squares: Tensor | None = None  # of the probabilities
    is_best: Tensor | None = None


class Scoring(NamedTuple):
    targets: Tensor
    finish: Callable[[Tensor], Tensor]  # from the product to the logits, element by element: a softcap, a temperature
    with_statistics: bool = False


def score(x: Tensor, weight: Tensor, bias: Tensor | None, shard: Shard, group: Group, scoring: Scoring) -> Scores:
    """`x` (..., E) is the same on all ranks, and gets this rank's part of its gradient. One collective."""
    rows = x.reshape(-1, x.shape[-1]).to(computed_in(weight))
    found = _Score.apply(rows, weight, bias, shard, group, scoring)
    return Scores(*(each.view(scoring.targets.shape) for each in found))


def _chunks(x: Tensor, shard: Shard, scoring: Scoring) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Rows of `x`, their targets among this rank's columns, and which of those are other ranks'."""
    targets, size = scoring.targets.reshape(-1, 1), max(1, CHUNK // len(shard.own))
    return list(zip(*(each.split(size) for each in (x, *local_ids(targets, shard.own, shard.shape[0]))), strict=True))


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    return product.to(torch.promote_types(x.dtype, torch.float32))


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shard: Shard, group: Group, scoring: Scoring
    ) -> tuple[Tensor, ...]:
        parts, cast = [], weight.to(x.dtype)
        for rows, local, foreign in _chunks(x, shard, scoring):
            logits = scoring.finish(_product(rows, cast, bias))
            part = [logits.logsumexp(1), logits.gather(1, local).masked_fill(foreign, 0)[:, 0]]
            if scoring.with_statistics:
                part += [(logits.softmax(1) * logits).sum(1), logits.sum(1), (2 * logits).logsumexp(1), logits.amax(1)]
            parts.append(torch.stack(part))
        normalisers, targets, *more = group.all_gather(torch.cat(parts, 1)).unbind(1)
        normaliser, target, statistics = normalisers.logsumexp(0), targets.sum(0), []
        if more:
            expected, sums, squares, peaks = more
            statistics = [normaliser - (normalisers.softmax(0) * expected).sum(0), sums.sum(0) / shard.shape[0]]
            statistics += [squares.logsumexp(0) - 2 * normaliser, target >= peaks.amax(0)]
        ctx.save_for_backward(x, weight, bias, normaliser)
        ctx.mark_non_differentiable(*statistics)
        ctx.shard, ctx.scoring = shard, scoring
        return target - normaliser, *statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, normaliser), (_, wants_weight, wants_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        for_weight = torch.zeros_like(weight, dtype=normaliser.dtype) if wants_weight else None
        for_bias = torch.zeros_like(bias, dtype=normaliser.dtype) if wants_bias else None
        for_x, cast, at = [], weight.to(x.dtype), slice(0, 0)
        for rows, local, foreign in _chunks(x, ctx.shard, ctx.scoring):
            at, product = slice(at.stop, at.stop + len(rows)), _product(rows, cast, bias).requires_grad_()
            with torch.enable_grad():
                logits = ctx.scoring.finish(product)
            slope = (logits - normaliser[at, None]).exp_().scatter_add_(1, local, foreign.to(logits.dtype) - 1)
            slope = torch.autograd.grad(logits, product, slope.mul_(-gradient[at, None]))[0].to(x.dtype)
            for_x.append(slope @ cast)
            if for_weight is not None:
                for_weight += slope.T @ rows
            if for_bias is not None:
                for_bias += slope.sum(0, dtype=for_bias.dtype)
        return torch.cat(for_x), for_weight, for_bias, None, None, None
