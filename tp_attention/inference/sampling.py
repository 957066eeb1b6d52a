"""Pick the next token on the device, from logits that stay split by vocabulary."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kernels.transfer import to_device
from ..parallel.communication.collectives import gather_slices
from ..parallel.communication.group import Group
from ..parallel.layers.linear import local_ids
from ..parallel.loss.log_softmax import gather_reports, widen
from .requests import Sampling


@dataclass
class Vocabulary:
    """A vocabulary of which each rank of `group` holds one of the `slices`.

    Every rank must call the methods, each with its own columns of the logits, (rows, columns).
    """

    group: Group
    slices: tuple[range, ...]

    @property
    def own(self) -> range:
        return self.slices[self.group.rank]

    def scores(self, logits: Tensor, sampling: Sampling, keys: Tensor, positions: Tensor) -> Tensor:
        """Return scores (rows, columns) whose highest, over all ranks, marks the token to take.

        A sample is the best token once Gumbel noise is added. That noise depends only on the row's
        key, its position and the token, and so neither on the ranks nor on the other rows. Only
        `top_k`, `top_p` and `min_p` need to gather the logits.
        """
        if not sampling.temperature:
            return logits
        logits = widen(logits)
        scores = logits + sampling.temperature * _gumbel_noise(keys, positions, self.own)
        if sampling.top_k or sampling.top_p < 1 or sampling.min_p:
            all_logits = gather_slices(logits, self.group, -1, self.slices)
            scores = scores.masked_fill(logits < _lowest_allowed(all_logits, sampling), -torch.inf)
        return scores

    def choose(
        self, logits: Tensor, sampling: Sampling, keys: Tensor, positions: Tensor, penalised: Tensor
    ) -> Tensor:
        """Pick a token for each row.

        Args:
            logits: The model's own logits, from which the log-probability comes.
            sampling: The settings.
            keys: (rows,), the seed of each row's request.
            positions: (rows,), the position of the new token in its sequence.
            penalised: The logits after `Penalties`, from which the token comes.

        Returns:
            (2, rows): the tokens, as floats, and their log-probabilities.
        """
        logits = widen(logits)
        scores = self.scores(widen(penalised), sampling, keys, positions)
        if sampling.logprobs_at_temperature:
            logits = logits / sampling.temperature

        # Each rank proposes the best of its own tokens. All four numbers are (rows, 1).
        best_score, column = scores.max(1, keepdim=True)
        logsumexp = logits.logsumexp(1, keepdim=True)
        logit = logits.gather(1, column)
        token = column + self.own.start
        reports = gather_reports(torch.cat([logsumexp, logit, token, best_score], 1), self.group)

        winner = reports.by_rank[..., 3:].argmax(0, keepdim=True)  # (1, rows, 1)
        winning_report = reports.by_rank.gather(0, winner.expand(-1, -1, 4))[0]
        _, logit, token, _ = winning_report.unbind(1)
        return torch.stack([token, logit - reports.logsumexp])

    def logprobs(self, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        """Return the log-probability of each of `tokens` under its entry of `rows`."""
        logits = widen(logits)
        columns, foreign = local_ids(tokens, self.own, self.slices[-1].stop)
        logsumexp = logits.logsumexp(1)[rows]
        logit = logits[rows, columns].masked_fill(foreign, 0)
        return gather_reports(torch.stack([logsumexp, logit], 1), self.group).logprobs()


class Penalties:
    """Applies `repetition_penalty` and `suppress_tokens` to this rank's `own` columns.

    Each running sequence has one of the `slots`, which remembers the tokens of its text.
    """

    def __init__(self, sampling: Sampling, own: range, slots: int, device: torch.device) -> None:
        self._own = own
        self._device = device
        self._factor = sampling.repetition_penalty
        self._suppressed = self._own_columns(np.array(sampling.suppress_tokens, np.int64))
        # (slots, columns + 1): whether the text has that token. The last column takes the tokens
        # of other ranks, so that no shape depends on the data.
        self._seen: Tensor | None = None
        if self._factor != 1:
            self._seen = torch.zeros(slots, len(own) + 1, dtype=torch.bool, device=device)

    def begin(self, slot: int, prompt: np.ndarray) -> None:
        """Give `slot` to a new sequence, whose text so far is `prompt`."""
        if self._seen is not None:
            self._seen[slot].zero_().index_fill_(0, self._own_columns(prompt), True)

    def note(self, slots: Tensor, tokens: Tensor) -> None:
        """Add one token to the text in each of the `slots`."""
        if self._seen is not None:
            is_own = (tokens >= self._own.start) & (tokens < self._own.stop)
            columns = (tokens - self._own.start).where(is_own, len(self._own))
            self._seen.view(-1).index_fill_(0, slots * self._seen.shape[1] + columns, True)

    def apply(self, logits: Tensor, slots: Tensor) -> Tensor:
        """Return the penalised `logits` (rows, columns), whose rows belong to the `slots`."""
        if self._seen is not None:
            logits = widen(logits)
            lowered = torch.where(logits < 0, logits * self._factor, logits / self._factor)
            logits = torch.where(self._seen[slots, :-1], lowered, logits)
        if len(self._suppressed):
            logits = logits.index_fill(1, self._suppressed, -torch.inf)
        return logits

    def _own_columns(self, tokens: np.ndarray) -> Tensor:
        is_own = (tokens >= self._own.start) & (tokens < self._own.stop)
        return to_device(tokens[is_own] - self._own.start, self._device)


def _lowest_allowed(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return the lowest logit of each row that may be sampled, as (rows, 1).

    As in transformers, `top_k` applies first, then `top_p`, and then `min_p`.
    """
    vocab_size = logits.shape[1]
    candidates = logits.topk(min(sampling.top_k or vocab_size, vocab_size)).values  # Best first.
    best = candidates[:, :1]
    lowest = candidates[:, -1:]
    if sampling.top_p < 1:
        probabilities = ((candidates - best) / sampling.temperature).softmax(1)
        is_short_of_top_p = probabilities.cumsum(1)[:, :-1] < sampling.top_p
        lowest = candidates.gather(1, is_short_of_top_p.sum(1, keepdim=True))
    if sampling.min_p:
        lowest = lowest.maximum(best + sampling.temperature * math.log(sampling.min_p))
    return lowest


def _gumbel_noise(keys: Tensor, positions: Tensor, tokens: range) -> Tensor:
    """Return Gumbel noise, (rows, tokens), from a hash of the key, the position and the token.

    The hash is rounds of an odd multiplier and a shift, in integers that wrap.
    """
    # 64 bits for each row, as two halves of (rows, 1).
    seeds = (keys + positions) * 0x2545F4914F6CDD1D
    seeds = (seeds ^ (seeds >> 31)) * 0x5851F42D4C957F2D
    seeds = seeds ^ (seeds >> 29)
    first_half, second_half = seeds[:, None].view(torch.int32).split(1, 1)

    # 32 bits for each row and token.
    ids = torch.arange(tokens.start, tokens.stop, dtype=torch.int32, device=keys.device)
    bits = (ids * 0x61C88647) ^ first_half
    bits.mul_(0x21F0AAAD)
    bits.bitwise_xor_(bits >> 16).add_(second_half)
    bits.mul_(0x735A2D97)
    bits.bitwise_xor_(bits >> 15).mul_(0x2C1B3C6D)

    # The noise is -log(-log(1 - u)) for a uniform u. That way tokens win where u is near 0, which
    # is where floats are finest.
    uniform = bits.float().abs_().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
