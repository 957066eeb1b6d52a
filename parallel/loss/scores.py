"""Log-probabilities of tokens under a head that is split by vocabulary, a few tokens at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..communication.group import Group
from ..communication.second_order import gradients_by_formula, is_recording_backward
from ..layers.linear import local_ids
from ..layers.sequence import computed_in
from ..sharding.shards import Shard
from .cross_entropy import loss_by_formula

CHUNK = (
    1 << 24
)  # logits that a CPU rank holds at once; a GPU needs more, to hide adding to the weight's gradient


class Scores(NamedTuple):
    """One number for each token, in at least float32. Only the first has a gradient, and the rest are on request."""

    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_of_squares: Tensor | None = None  # of the probabilities
    is_best: Tensor | None = None


class ScoringRequest(NamedTuple):
    targets: Tensor
    finish: Callable[
        [Tensor], Tensor
    ]  # from the product to the logits, element by element: a softcap, a temperature
    with_statistics: bool = False
    summed: bool = False  # only the sum of the log-probabilities is wanted


def score(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shard: Shard,
    group: Group,
    scoring: ScoringRequest,
) -> Scores:
    """`x` (..., E) is the same on all ranks, and gets this rank's part of its gradient."""
    rows, head = x.reshape(-1, x.shape[-1]).to(computed_in(weight)), _Head(shard, group, scoring)
    # In float16 a gradient needs the loss scale, which only backward knows.
    if scoring.summed and torch.is_grad_enabled() and rows.dtype != torch.float16:
        return Scores(_Sum.apply(rows, weight, bias, head))
    found = _Score.apply(rows, weight, bias, head)
    return (
        Scores(found[0].sum())
        if scoring.summed
        else Scores(*(each.view(scoring.targets.shape) for each in found))
    )


def chunk_rows(columns: int, device: str) -> int:
    return max(1, CHUNK * (1 if device == "cpu" else 16) // columns)


class _Chunk(NamedTuple):
    tokens: slice
    local: Tensor  # the targets among this rank's columns, (rows, 1)
    foreign: Tensor  # which of those are other ranks'

    def target_logits(self, logits: Tensor) -> Tensor:
        return logits.gather(1, self.local).masked_fill(self.foreign, 0)[:, 0]

    def minus_targets(self, probabilities: Tensor) -> Tensor:
        return probabilities.scatter_add_(1, self.local, self.foreign.to(probabilities.dtype) - 1)


class _Head(NamedTuple):
    shard: Shard
    group: Group
    scoring: ScoringRequest

    def chunks(self, x: Tensor) -> list[_Chunk]:
        """The same tokens on all ranks; at least one chunk."""
        size = chunk_rows(len(self.shard.slices[0]), x.device.type)
        local, foreign = local_ids(
            self.scoring.targets.reshape(-1, 1), self.shard.own, self.shard.shape[0]
        )
        spans = (slice(start, start + size) for start in range(0, max(1, len(x)), size))
        return [_Chunk(tokens, local[tokens], foreign[tokens]) for tokens in spans]

    def by_formula(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        """Each token's log-probability, from all its logits at once."""
        logits = self.scoring.finish(_product(x, weight.to(x.dtype), bias))
        local, foreign = local_ids(
            self.scoring.targets.reshape(-1, 1), self.shard.own, self.shard.shape[0]
        )
        losses, _ = loss_by_formula(logits, local, foreign, self.group)
        return [-losses]

    def gradients(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool],
        slope_of: Callable[[_Chunk, Tensor], Tensor],
    ) -> list[Tensor | None]:  # fmt: skip
        """Of `x`, `weight` and `bias`, where `slope_of` turns a chunk's logits into theirs."""
        wide, cast = torch.promote_types(x.dtype, torch.float32), weight.to(x.dtype)
        for_x, for_weight, for_bias = (
            torch.zeros_like(each, dtype=dtype) if wants and each is not None else None
            for each, dtype, wants in zip(
                (x, weight, bias), (x.dtype, wide, wide), wanted, strict=False
            )
        )

        def slope_of_product(chunk: _Chunk) -> Tensor:
            product = _product(x[chunk.tokens], cast, bias).requires_grad_()
            with torch.enable_grad():
                logits = self.scoring.finish(product)
            return torch.autograd.grad(logits, product, slope_of(chunk, logits.detach()))[0]

        def add(
            chunk: _Chunk,
        ) -> None:  # a function of its own, so that each chunk is freed before the next
            slope = slope_of_product(chunk).to(x.dtype)
            if for_x is not None:
                for_x[chunk.tokens] = slope @ cast
            if for_weight is not None and wide == x.dtype:
                for_weight.addmm_(slope.T, x[chunk.tokens])
            elif for_weight is not None:
                for_weight.add_(slope.T @ x[chunk.tokens])
            if for_bias is not None:
                for_bias.add_(slope.sum(0, dtype=wide))

        for chunk in self.chunks(x):
            add(chunk)
        return [for_x, for_weight, for_bias]

    def sum_with_gradients(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The summed log-probabilities, and the gradients of their negative. One small collective a chunk."""
        logprobs = []

        def slope_of(chunk: _Chunk, logits: Tensor) -> Tensor:
            peak = logits.amax(1)
            slope = (logits - peak[:, None]).exp_()
            own = torch.stack([peak + slope.sum(1).log(), chunk.target_logits(logits)])
            normalisers, targets = self.group.all_gather(own).unbind(1)
            normaliser = normalisers.logsumexp(0)
            logprobs.append(targets.sum(0) - normaliser)
            return chunk.minus_targets(slope.mul_((peak - normaliser).exp()[:, None]))

        gradients = self.gradients(x, weight, bias, wanted, slope_of)
        return torch.cat(logprobs).sum(), gradients


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    return product.to(torch.promote_types(x.dtype, torch.float32))


class _Score(torch.autograd.Function):
    """Each token's scores, with one collective. Backward makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, head: _Head
    ) -> tuple[Tensor, ...]:
        cast = weight.to(x.dtype)

        def own_share(chunk: _Chunk) -> Tensor:
            logits = head.scoring.finish(_product(x[chunk.tokens], cast, bias))
            part = [logits.logsumexp(1), chunk.target_logits(logits)]
            if head.scoring.with_statistics:
                part += [
                    (logits.softmax(1) * logits).sum(1),
                    logits.sum(1),
                    (2 * logits).logsumexp(1),
                    logits.amax(1),
                ]
            return torch.stack(part)

        normalisers, targets, *more = head.group.all_gather(
            torch.cat([*map(own_share, head.chunks(x))], 1)
        ).unbind(1)
        normaliser, target, statistics = normalisers.logsumexp(0), targets.sum(0), []
        if more:
            expected, sums, squares, peaks = more
            statistics = [
                normaliser - (normalisers.softmax(0) * expected).sum(0),
                sums.sum(0) / head.shard.shape[0],
            ]
            statistics += [squares.logsumexp(0) - 2 * normaliser, target >= peaks.amax(0)]
        ctx.save_for_backward(x, weight, bias, normaliser)
        ctx.mark_non_differentiable(*statistics)
        ctx.head = head
        return target - normaliser, *statistics

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, normaliser = ctx.saved_tensors
        if is_recording_backward():
            return *gradients_by_formula(ctx.head.by_formula, [x, weight, bias], [gradient]), None

        def slope_of(chunk: _Chunk, logits: Tensor) -> Tensor:
            slope = chunk.minus_targets((logits - normaliser[chunk.tokens, None]).exp_())
            return slope.mul_(-gradient[chunk.tokens, None])

        return *ctx.head.gradients(x, weight, bias, ctx.needs_input_grad, slope_of), None


class _Sum(torch.autograd.Function):
    """The gradients of a sum are known up to a factor, so they are made with it and the logits only once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, head: _Head) -> Tensor:
        total, ctx.gradients = head.sum_with_gradients(x, weight, bias, ctx.needs_input_grad)
        ctx.save_for_backward(x, weight, bias)
        ctx.head = head
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if is_recording_backward():
            x, weight, bias = ctx.saved_tensors
            return *gradients_by_formula(
                ctx.head.by_formula, [x, weight, bias], [factor.expand(len(x))]
            ), None
        # They are scaled in place and handed over. A second backward makes them again.
        gradients = vars(ctx).pop("gradients", None)
        gradients = (
            gradients or ctx.head.sum_with_gradients(*ctx.saved_tensors, ctx.needs_input_grad)[1]
        )
        return *(None if each is None else each.mul_(-factor) for each in gradients), None
