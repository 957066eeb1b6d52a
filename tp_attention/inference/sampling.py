"""The next token from logits that stay split by vocabulary, on the device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kernels.transfer import to_device
from ..parallel.communication.collectives import gather_slices
from ..parallel.communication.group import Group
from ..parallel.layers.linear import local_ids
from .requests import Sampling


@dataclass
class Vocabulary:
    """Every rank of `group` must call the methods, each with its own columns of the logits (rows, columns)."""

    group: Group
    slices: tuple[range, ...]

    @property
    def own(self) -> range:
        return self.slices[self.group.rank]

    def scores(self, logits: Tensor, sampling: Sampling, keys: Tensor, positions: Tensor) -> Tensor:
        """Scores whose best is the token to take. Only `top_k`, `top_p` and `min_p` gather the logits.

        A sample is the best token once noise is added, and that noise depends only on the row's key, its position and
        the token: not on the ranks, nor on the other rows.
        """
        if not sampling.temperature:
            return logits
        logits = _widened(logits)
        scores = logits + sampling.temperature * _gumbel(keys, positions, self.own)
        if sampling.top_k or sampling.top_p < 1 or sampling.min_p:
            least = _least_allowed(gather_slices(logits, self.group, -1, self.slices), sampling)
            scores = scores.masked_fill(logits < least, -torch.inf)
        return scores

    def choose(
        self, logits: Tensor, sampling: Sampling, keys: Tensor, positions: Tensor, penalised: Tensor
    ) -> Tensor:
        """(2, rows): each row's token, picked by the `penalised` logits; and its log-probability by the model's own."""
        own, logits = self.own, _widened(logits)
        scores = self.scores(_widened(penalised), sampling, keys, positions)
        best, columns = scores.max(1, keepdim=True)
        report = torch.cat(
            [best, columns + own.start, logits.gather(1, columns), logits.logsumexp(1, True)], 1
        )
        reports = self.group.all_gather(report)
        chosen = reports.gather(0, reports[..., :1].argmax(0, True).expand(-1, -1, 4))[0]
        return torch.stack([chosen[:, 1], chosen[:, 2] - reports[..., 3].logsumexp(0)])

    def logprobs(self, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        """Of each of `tokens`, in its row."""
        logits = _widened(logits)
        columns, foreign = local_ids(tokens, self.slices[self.group.rank], self.slices[-1].stop)
        report = torch.stack(
            [logits[rows, columns].masked_fill(foreign, 0), logits.logsumexp(1)[rows]]
        )
        found, normalisers = self.group.all_gather(report).unbind(1)
        return found.sum(0) - normalisers.logsumexp(0)


class Penalties:
    """`repetition_penalty` and `suppress_tokens`, on this rank's columns, for the sequences in the `seats`."""

    def __init__(self, sampling: Sampling, own: range, seats: int, device: torch.device) -> None:
        self._own, self._device, self._factor = own, device, sampling.repetition_penalty
        self._suppressed = self._columns(np.array(sampling.suppress_tokens, np.int64))
        self._seen = (
            None  # which tokens each seat's text has. The last column takes those of other ranks
        )
        if self._factor != 1:
            self._seen = torch.zeros(seats, len(own) + 1, dtype=torch.bool, device=device)

    def begin(self, seat: int, prompt: np.ndarray) -> None:
        if self._seen is not None:
            self._seen[seat].zero_().index_fill_(0, self._columns(prompt), True)

    def note(self, seats: Tensor, tokens: Tensor) -> None:
        if self._seen is not None:
            is_own = (tokens >= self._own.start) & (tokens < self._own.stop)
            columns = (tokens - self._own.start).where(is_own, len(self._own))
            self._seen.view(-1).index_fill_(0, seats * self._seen.shape[1] + columns, True)

    def apply(self, logits: Tensor, seats: Tensor) -> Tensor:
        if self._seen is not None:
            logits = _widened(logits)
            lowered = torch.where(logits < 0, logits * self._factor, logits / self._factor)
            logits = lowered.where(self._seen[seats, :-1], logits)
        return (
            logits.index_fill(1, self._suppressed, -torch.inf) if len(self._suppressed) else logits
        )

    def _columns(self, tokens: np.ndarray) -> Tensor:
        own = tokens[(tokens >= self._own.start) & (tokens < self._own.stop)]
        return to_device(own - self._own.start, self._device)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _least_allowed(logits: Tensor, sampling: Sampling) -> Tensor:
    """The lowest logit that `top_k`, then `top_p` and then `min_p` leave, as transformers applies them."""
    best = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1])).values
    least = best[:, -1:]
    if sampling.top_p < 1:
        shares = ((best - best[:, :1]) / sampling.temperature).softmax(1)
        least = best.gather(1, (shares.cumsum(1)[:, :-1] < sampling.top_p).sum(1, keepdim=True))
    if sampling.min_p:
        least = least.maximum(best[:, :1] + sampling.temperature * math.log(sampling.min_p))
    return least


def _gumbel(keys: Tensor, positions: Tensor, tokens: range) -> Tensor:
    """(rows, tokens), from a hash: rounds of an odd multiplier and a shift, in integers that wrap."""
    seeds = (keys + positions) * 0x2545F4914F6CDD1D
    seeds = (seeds ^ (seeds >> 31)) * 0x5851F42D4C957F2D
    first, second = (seeds ^ (seeds >> 29))[:, None].view(torch.int32).split(1, 1)
    x = (
        torch.arange(tokens.start, tokens.stop, dtype=torch.int32, device=keys.device) * 0x61C88647
    ) ^ first
    x = x.mul_(0x21F0AAAD).bitwise_xor_(x >> 16).add_(second)
    x = x.mul_(0x735A2D97).bitwise_xor_(x >> 15).mul_(0x2C1B3C6D)
    uniform = (
        x.float().abs_().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    )  # finest near 0, where tokens win
    return uniform.neg_().log1p_().neg_().log_().neg_()
