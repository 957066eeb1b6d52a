"""Log-probabilities of given tokens under a head that is split by vocabulary.

`score` applies the head itself, to a chunk of tokens at a time, so that the logits of all tokens
never exist at once. `score_logits` starts from logits that do exist.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..communication.group import Group
from ..communication.second_order import gradients_by_formula, is_recording_backward
from ..layers.randomness import unmarked
from ..layers.sequence import computed_in
from ..sharding.shards import Shard
from .log_softmax import (
    Targets,
    find_targets,
    gather_reports,
    logits_gradient,
    make_report,
    plain_logprobs,
    widen,
)

CHUNK = 1 << 24  # The number of logits that a CPU rank holds at once.
_GPU_FACTOR = 16  # A GPU needs larger chunks, to hide the cost of adding to the weight's gradient.


class Scores(NamedTuple):
    """One number for each token in each field. Only the first is always there, and has a gradient.

    Attributes:
        logprobs: The log-probability of the target, in at least float32.
        entropy: The entropy of the distribution over the vocabulary.
        mean_logits: The mean of the logits.
        log_sum_of_squares: The log of the sum of the squared probabilities.
        is_best: Whether no other token has a higher logit than the target.
    """

    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_of_squares: Tensor | None = None
    is_best: Tensor | None = None


class ScoringRequest(NamedTuple):
    """What `score` is to compute.

    Attributes:
        targets: The token ids to score, (...).
        finish: A function from the head's product to the logits, element by element, such as a
            softcap or a temperature.
        with_statistics: Whether to fill all fields of `Scores`.
        summed: Whether only the sum of the log-probabilities is wanted.
    """

    targets: Tensor
    finish: Callable[[Tensor], Tensor]
    with_statistics: bool = False
    summed: bool = False


def score(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shard: Shard,
    group: Group,
    scoring: ScoringRequest,
) -> Scores:
    """Apply the head to hidden states and score the targets. Every rank must call it.

    Args:
        x: (..., E), the same on all ranks. It gets only this rank's term of its gradient.
        weight: This rank's rows of the head's weight, (columns, E).
        bias: This rank's part of the head's bias, (columns,).
        shard: How the weight is sharded.
        group: The ranks that share the vocabulary.
        scoring: The targets, and what to compute for them.

    Returns:
        Scores in the shape of the targets, or their sum. They are the same on all ranks.
    """
    rows = x.reshape(-1, x.shape[-1]).to(computed_in(weight))
    head = _ChunkedHead(shard, group, scoring)
    # In float16 a gradient needs the loss scale, which only backward knows.
    if scoring.summed and torch.is_grad_enabled() and rows.dtype != torch.float16:
        return Scores(_Sum.apply(rows, weight, bias, head))

    fields = _Score.apply(rows, weight, bias, head)
    if scoring.summed:
        return Scores(fields[0].sum())
    return Scores(*[field.view(scoring.targets.shape) for field in fields])


def score_logits(
    logits: Tensor, shard: Shard, group: Group, targets: Tensor, with_statistics: bool = False
) -> Scores:
    """Score the targets from logits that exist already. Every rank must call it.

    Args:
        logits: This rank's columns of the logits, (..., columns). Backward keeps no copy of them.
        shard: How the head's weight is sharded, along its first dimension.
        group: The ranks that share the vocabulary.
        targets: The token ids to score, (...), on the device of the logits.
        with_statistics: Whether to fill all fields of `Scores`.

    Returns:
        Scores in the shape of the targets. They are the same on all ranks.

    Raises:
        ValueError: If `logits` does not have the shape of this rank's share.
    """
    logits = unmarked(logits)
    expected = (*targets.shape, len(shard.own))
    if logits.shape != expected:
        raise ValueError(f"expected this rank's logits as {expected}, got {tuple(logits.shape)}")

    vocab_size = shard.shape[0]
    columns, foreign = find_targets(targets, shard.own, vocab_size)
    rows = logits.reshape(-1, len(shard.own))
    fields = _ScoreLogits.apply(rows, columns, foreign, group, vocab_size, with_statistics)
    return Scores(*[field.view(targets.shape) for field in fields])


def chunk_rows(columns: int, device: str) -> int:
    """Return how many tokens make a chunk, on a type of device that holds `columns` logits each."""
    logits = CHUNK if device == "cpu" else CHUNK * _GPU_FACTOR
    return max(1, logits // columns)


class _ScoreLogits(torch.autograd.Function):
    """Each token's scores from its logits, with one collective."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        columns: Tensor,
        foreign: Tensor,
        group: Group,
        vocab_size: int,
        with_statistics: bool,
    ) -> tuple[Tensor, ...]:
        # Chunks keep the float32 intermediates small. A compiled graph fuses those away.
        if torch.compiler.is_compiling():
            report = make_report(logits, Targets(columns, foreign), with_statistics)
        else:
            size = chunk_rows(logits.shape[1], logits.device.type)
            chunks = _chunks(Targets(columns, foreign), size)
            report = torch.cat(
                [make_report(logits[tokens], own, with_statistics) for tokens, own in chunks]
            )
        reports = gather_reports(report, group)

        ctx.save_for_backward(logits, reports.logsumexp, columns, foreign)
        ctx.group = group
        if not with_statistics:
            return (reports.logprobs(),)
        statistics = reports.statistics(vocab_size)
        ctx.mark_non_differentiable(*statistics)
        return reports.logprobs(), *statistics

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        logits, logsumexp, columns, foreign = ctx.saved_tensors
        targets = Targets(columns, foreign)
        if is_recording_backward():
            (grad_logits,) = gradients_by_formula(
                lambda logits: [plain_logprobs(logits, targets, ctx.group)], [logits], [gradient]
            )
        else:
            grad_logits = logits_gradient(logits, logsumexp, targets, gradient).to(logits.dtype)
        return grad_logits, None, None, None, None, None


class _Chunk(NamedTuple):
    tokens: slice
    targets: Targets


def _chunks(targets: Targets, size: int) -> list[_Chunk]:
    """Split the tokens into chunks of `size`. Without any tokens there is still one chunk."""
    starts = range(0, max(1, len(targets.columns)), size)
    spans = [slice(start, start + size) for start in starts]
    return [_Chunk(tokens, targets.select(tokens)) for tokens in spans]


# From a chunk and its logits (tokens, columns) to the gradient of those logits.
_LogitsGradient = Callable[[_Chunk, Tensor], Tensor]


@dataclass(frozen=True)
class _ChunkedHead:
    """What one call of `score` needs beside the tensors that have gradients."""

    shard: Shard
    group: Group
    request: ScoringRequest

    def targets(self) -> Targets:
        return find_targets(self.request.targets, self.shard.own, self.shard.shape[0])

    def chunks(self, x: Tensor) -> list[_Chunk]:
        # The first rank's width decides, so that a chunk has the same tokens on all ranks.
        size = chunk_rows(len(self.shard.slices[0]), x.device.type)
        return _chunks(self.targets(), size)

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.request.finish(_product(x, weight, bias))

    def formula(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        """Return each token's log-probability, from all logits at once."""
        logits = self.logits(x, weight.to(x.dtype), bias)
        return [plain_logprobs(logits, self.targets(), self.group)]

    def gradients(
        self,
        inputs: Sequence[Any],
        needs_gradient: Sequence[bool],
        gradient_of_logits: _LogitsGradient,
    ) -> list[Tensor | None]:
        """Make each chunk's logits, and return the gradients of the `inputs`: x, weight, bias."""
        x, weight, bias = inputs
        cast_weight = weight.to(x.dtype)
        sum_dtype = torch.promote_types(x.dtype, torch.float32)
        grad_x = torch.zeros_like(x) if needs_gradient[0] else None
        grad_weight = torch.zeros_like(weight, dtype=sum_dtype) if needs_gradient[1] else None
        grad_bias = torch.zeros_like(bias, dtype=sum_dtype) if needs_gradient[2] else None

        # These two steps are functions, so that their large tensors are freed when they return.
        def gradient_of_product(chunk: _Chunk) -> Tensor:
            product = _product(x[chunk.tokens], cast_weight, bias).requires_grad_()
            with torch.enable_grad():
                logits = self.request.finish(product)
            grad_logits = gradient_of_logits(chunk, logits.detach())
            return torch.autograd.grad(logits, product, grad_logits)[0]

        def accumulate(chunk: _Chunk) -> None:
            grad_product = gradient_of_product(chunk).to(x.dtype)  # (tokens, columns)
            if grad_x is not None:
                grad_x[chunk.tokens] = grad_product @ cast_weight
            if grad_weight is not None and sum_dtype == x.dtype:
                grad_weight.addmm_(grad_product.T, x[chunk.tokens])
            elif grad_weight is not None:
                grad_weight.add_(grad_product.T @ x[chunk.tokens])
            if grad_bias is not None:
                grad_bias.add_(grad_product.sum(0, dtype=sum_dtype))

        for chunk in self.chunks(x):
            accumulate(chunk)
        return [grad_x, grad_weight, grad_bias]

    def sum_with_gradients(
        self, inputs: Sequence[Tensor | None], needs_gradient: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the sum of the log-probabilities, and the gradients of its negative.

        It takes one small collective for each chunk.
        """
        logprobs = []

        def gradient_of_logits(chunk: _Chunk, logits: Tensor) -> Tensor:
            # The log-sum-exp is written out, so that its exponentials serve the gradient too.
            peak = logits.amax(1, keepdim=True)
            exponentials = (logits - peak).exp_()
            own_logsumexp = peak + exponentials.sum(1, keepdim=True).log()
            report = torch.cat([own_logsumexp, chunk.targets.logits_in(logits)], 1)
            reports = gather_reports(report, self.group)
            logprobs.append(reports.logprobs())
            probabilities = exponentials.mul_((peak - reports.logsumexp[:, None]).exp())
            return chunk.targets.subtract_from(probabilities)

        gradients = self.gradients(inputs, needs_gradient, gradient_of_logits)
        return torch.cat(logprobs).sum(), gradients


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        bias = bias.to(x.dtype)
    return widen(F.linear(x, weight, bias))


class _Score(torch.autograd.Function):
    """Each token's scores, with one collective. Backward makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, head: _ChunkedHead
    ) -> tuple[Tensor, ...]:
        cast_weight = weight.to(x.dtype)
        with_statistics = head.request.with_statistics

        def report_on(chunk: _Chunk) -> Tensor:
            logits = head.logits(x[chunk.tokens], cast_weight, bias)
            return make_report(logits, chunk.targets, with_statistics)

        report = torch.cat([report_on(chunk) for chunk in head.chunks(x)])
        reports = gather_reports(report, head.group)
        statistics = reports.statistics(head.shard.shape[0]) if with_statistics else ()

        ctx.save_for_backward(x, weight, bias, reports.logsumexp)
        ctx.mark_non_differentiable(*statistics)
        ctx.head = head
        return reports.logprobs(), *statistics

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, logsumexp = ctx.saved_tensors
        if is_recording_backward():
            return *gradients_by_formula(ctx.head.formula, inputs, [gradient]), None

        def gradient_of_logits(chunk: _Chunk, logits: Tensor) -> Tensor:
            tokens = chunk.tokens
            return logits_gradient(logits, logsumexp[tokens], chunk.targets, gradient[tokens])

        return *ctx.head.gradients(inputs, ctx.needs_input_grad, gradient_of_logits), None


class _Sum(torch.autograd.Function):
    """The sum of the log-probabilities, which makes the logits only once.

    The gradients of a sum are known up to one factor. So forward makes them, and backward scales
    them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, head: _ChunkedHead
    ) -> Tensor:
        total, ctx.gradients = head.sum_with_gradients((x, weight, bias), ctx.needs_input_grad)
        ctx.save_for_backward(x, weight, bias)
        ctx.head = head
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if is_recording_backward():
            x, weight, bias = ctx.saved_tensors
            gradient = factor.expand(len(x))
            return *gradients_by_formula(ctx.head.formula, [x, weight, bias], [gradient]), None

        # They are scaled in place and handed over, so a second backward has to make them again.
        gradients = vars(ctx).pop("gradients", None)
        if gradients is None:
            _, gradients = ctx.head.sum_with_gradients(ctx.saved_tensors, ctx.needs_input_grad)
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(-factor)
        return *gradients, None
