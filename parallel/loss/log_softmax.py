"""The log-softmax over a vocabulary that is split among the ranks, without gathering the logits.

Each rank sums up its own columns of a token's logits in a *report* of a few numbers: their
log-sum-exp, the logit of the token of interest, and whatever else the caller needs. One all-gather
brings the reports together. The log-sum-exp of the ranks' log-sum-exps is that of the whole
vocabulary, and a log-probability is a logit minus that. Backward needs no collective.

The loss, the scores of given tokens and the sampler all go through `gather_reports`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..communication.collectives import gather_slices
from ..communication.group import Group
from ..layers.linear import local_ids
from ..sharding.heads import split_evenly


def widen(logits: Tensor) -> Tensor:
    """Return `logits` in at least float32."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class Targets(NamedTuple):
    """The tokens whose log-probabilities are wanted, as this rank sees them."""

    columns: Tensor  # (tokens, 1): each one's index among this rank's columns, or else 0.
    foreign: Tensor  # (tokens, 1): whether another rank has its column.

    def select(self, tokens: slice) -> "Targets":
        return Targets(self.columns[tokens], self.foreign[tokens])

    def logits_in(self, logits: Tensor) -> Tensor:
        """Pick (tokens, 1) out of this rank's (tokens, columns), with 0 for foreign targets."""
        return logits.gather(1, self.columns).masked_fill(self.foreign, 0)

    def subtract_from(self, probabilities: Tensor) -> Tensor:
        """Subtract 1 in place at each own target, which gives the gradient of cross-entropy."""
        minus_one_if_own = self.foreign.to(probabilities.dtype) - 1
        return probabilities.scatter_add_(1, self.columns, minus_one_if_own)


def find_targets(ids: Tensor, own: range, vocab_size: int) -> Targets:
    """Locate token `ids` of any shape among this rank's `own` columns of the vocabulary."""
    columns, foreign = local_ids(ids.reshape(-1, 1), own, vocab_size)
    return Targets(columns, foreign)


def make_report(logits: Tensor, targets: Targets, with_statistics: bool = False) -> Tensor:
    """Sum up this rank's `logits` (tokens, columns) as (tokens, 2), or 6 with statistics."""
    logits = widen(logits)
    numbers = [logits.logsumexp(1, keepdim=True), targets.logits_in(logits)]
    if with_statistics:
        numbers.append((logits.softmax(1) * logits).sum(1, keepdim=True))
        numbers.append(logits.sum(1, keepdim=True))
        numbers.append((2 * logits).logsumexp(1, keepdim=True))
        numbers.append(logits.amax(1, keepdim=True))
    return torch.cat(numbers, 1)


class Reports(NamedTuple):
    """All ranks' reports."""

    by_rank: Tensor  # (ranks, tokens, numbers)
    logsumexp: Tensor  # (tokens,), over the whole vocabulary

    def logprobs(self) -> Tensor:
        """Return (tokens,), given that all ranks but the target's own report a logit of 0."""
        return self.by_rank[..., 1].sum(0) - self.logsumexp

    def statistics(self, vocab_size: int) -> tuple[Tensor, ...]:
        """Return the further fields of `Scores`, from reports that were made with statistics."""
        # Each is (ranks, tokens).
        logsumexps, targets, expected_logits, sums, log_squares, peaks = self.by_rank.unbind(2)
        probability_of_rank = logsumexps.softmax(0)
        entropy = self.logsumexp - (probability_of_rank * expected_logits).sum(0)
        mean_logits = sums.sum(0) / vocab_size
        log_sum_of_squares = log_squares.logsumexp(0) - 2 * self.logsumexp
        is_best = targets.sum(0) >= peaks.amax(0)
        return entropy, mean_logits, log_sum_of_squares, is_best


def gather_reports(report: Tensor, group: Group) -> Reports:
    """Exchange the ranks' reports in one collective. Every rank must call it.

    Args:
        report: (tokens, numbers). A token's first number is the log-sum-exp of this rank's logits,
            and its second is the logit of interest. Any others just travel along.
        group: The ranks that share the vocabulary.
    """
    if report.requires_grad:
        one_row_each = split_evenly(group.size, group.size)
        by_rank = gather_slices(report[None], group, 0, one_row_each)
    else:
        by_rank = group.all_gather(report)
    return Reports(by_rank, by_rank[..., 0].logsumexp(0))


def plain_logprobs(logits: Tensor, targets: Targets, group: Group) -> Tensor:
    """Return the targets' log-probabilities by steps that autograd can follow to any order."""
    return gather_reports(make_report(logits, targets), group).logprobs()


def logits_gradient(
    logits: Tensor, logsumexp: Tensor, targets: Targets, gradient: Tensor
) -> Tensor:
    """Return the gradient of this rank's logits, in at least float32 and with one new tensor.

    Args:
        logits: (tokens, columns).
        logsumexp: (tokens,), over the whole vocabulary.
        targets: The tokens that were scored.
        gradient: (tokens,), that of their log-probabilities.
    """
    probabilities = (logits - logsumexp[:, None]).exp_()
    return targets.subtract_from(probabilities).mul_(-gradient[:, None])
