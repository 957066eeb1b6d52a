"""Attention for a row in which several texts go on from one prefix, which the row holds once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .attend import attend
from .masks import Mask
from .parts import ScoreSettings

FORKS = "tpa_forks"  # the keyword under which a model takes the description of such a row


class Fork(NamedTuple):
    """A prefix and its branches, by their lengths. They stand in the row in that order."""

    prefix: int
    branches: Sequence[int]


def attend_branches(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forks: Sequence[Fork],
    *,
    window: int | None,
    scoring: ScoreSettings,
) -> Tensor:
    """Let each branch see its prefix and itself, as if the two were a row of their own.

    q and the result are (1, H, tokens, D), and k and v are (1, KV, tokens, D).
    """
    lengths = [length for fork in forks for length in (fork.prefix, *fork.branches)]
    pieces = zip(q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True)
    outputs = []
    for fork in forks:
        prefix_q, prefix_k, prefix_v = next(pieces)
        if fork.prefix:
            outputs.append(attend(prefix_q, prefix_k, prefix_v, Mask(0, window), scoring))
        for _ in fork.branches:
            own_q, own_k, own_v = next(pieces)
            keys = torch.cat([prefix_k, own_k], 2)
            values = torch.cat([prefix_v, own_v], 2)
            outputs.append(attend(own_q, keys, values, Mask(fork.prefix, window), scoring))
    return torch.cat(outputs, 2)
