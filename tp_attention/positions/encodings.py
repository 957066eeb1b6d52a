"""Positional encodings for `MultiHeadAttention`. Each is written for all heads, as on one device."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from .rope import base_frequencies
from .rotation import Rotation

Hook = TypeVar("Hook", bound=Callable)


def on_local_heads(hook: Hook) -> Hook:
    """Declare that an `apply_to_qk` or `apply_to_scores` treats each head by itself, which saves gathering them.

    It is then given only this rank's heads, and their numbers as the keyword `heads`, a range.
    """
    hook.runs_on_local_heads = True  # type: ignore[attr-defined]
    return hook


class PositionalEncoding(nn.Module):
    """`injection_point` names the one hook that counts: "qk", "scores" or "embedding"."""

    injection_point = "embedding"

    def apply_to_qk(
        self, q: Tensor, k: Tensor, q_offset: int = 0, k_offset: int = 0
    ) -> tuple[Tensor, Tensor]:
        """q (B, H, Q, D) and the new keys (B, H, K, D), whose first tokens stand at these positions."""
        return q, k

    def apply_to_scores(
        self, scores: Tensor, q_len: int, k_len: int, q_offset: int = 0, query: Tensor | None = None
    ) -> Tensor:
        """Scaled scores (B, H, Q, K), before the mask. Keys count from 0, and `query` is (B, H, Q, D)."""
        return scores

    def apply_to_embedding(self, x: Tensor, offset: int = 0) -> Tensor:
        """x (B, Q, E). The model calls this, and attention does not."""
        return x

    def forward(self, x: Tensor, offset: int = 0) -> Tensor:
        return self.apply_to_embedding(x, offset)


class RotaryPE(PositionalEncoding):
    """Half-split rotation of the first `dim` channels of each head."""

    injection_point = "qk"

    def __init__(self, dim: int, base: float = 10000) -> None:
        super().__init__()
        if dim < 2 or dim % 2:
            raise ValueError(
                f"RotaryPE rotates pairs of channels, so dim must be even and positive, got {dim}"
            )
        self.dim, self.base = dim, base

    @on_local_heads
    def apply_to_qk(
        self, q: Tensor, k: Tensor, q_offset: int = 0, k_offset: int = 0, heads: range | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.dim > q.shape[-1]:
            raise ValueError(
                f"RotaryPE has dim={self.dim}, more than the {q.shape[-1]} channels of a head"
            )
        frequencies = base_frequencies(self.dim, self.base, q.dtype, q.device)
        q, k = (
            Rotation.at(_positions(x, offset)[None], frequencies, x.dtype)(x)
            for x, offset in ((q, q_offset), (k, k_offset))
        )
        return q, k


class DistanceBias(PositionalEncoding):
    """A term of the scores that depends on key position minus query position.

    Q + K - 1 values describe all of it, so attention can build it a tile at a time and hand that to SDPA.
    """

    injection_point = "scores"

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """(H, distances)"""
        raise NotImplementedError

    def terms(self, q_len: int, k_len: int, q_offset: int, like: Tensor) -> Tensor:
        """From the last query's first key to the first query's last key."""
        return self.by_distance(
            torch.arange(1 - q_len, k_len, device=like.device) - q_offset, like.dtype
        )

    def tile(self, terms: Tensor, query: Tensor | None, k_len: int, heads: range) -> Tensor:
        """The bias (B or 1, heads, Q, K) that a span of Q + K - 1 `terms` describes."""
        return terms[heads.start : heads.stop].unfold(1, k_len, 1).flip(1)[None]

    def check_heads(self, count: int) -> None:
        if getattr(self, "n_heads", count) != count:
            raise ValueError(
                f"{type(self).__name__} was built for {self.n_heads} heads, and attention has {count}"
            )

    def apply_to_scores(
        self, scores: Tensor, q_len: int, k_len: int, q_offset: int = 0, query: Tensor | None = None
    ) -> Tensor:
        self.check_heads(scores.shape[1])
        terms = self.terms(q_len, k_len, q_offset, scores)
        return scores + self.tile(terms, query, k_len, range(scores.shape[1])).to(scores.dtype)


class ALiBiPE(DistanceBias):
    """Subtracts slope × absolute distance, with the slopes of Press et al. for any head count."""

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        power = 1 << (n_heads.bit_length() - 1)
        # Heads past a power of two take the slopes that lie between the others'.
        steps = [head + 1.0 for head in range(power)] + [
            head + 0.5 for head in range(n_heads - power)
        ]
        self.slopes = [
            2 ** (-8 * step / power) for step in steps
        ]  # no buffer, which a cast would round

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        slopes = torch.tensor(
            self.slopes, dtype=torch.promote_types(dtype, torch.float32), device=distances.device
        )
        return -slopes[:, None] * distances.abs()


class T5RelativeBias(DistanceBias):
    """A learned number per head and bucket of distance. Half the buckets are exact, and the rest grow by a factor."""

    def __init__(
        self,
        n_heads: int,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
    ):
        super().__init__()
        self.n_heads, self.num_buckets = n_heads, num_buckets
        self.max_distance, self.bidirectional = max_distance, bidirectional
        if not 0 < num_buckets // (4 if bidirectional else 2) < max_distance:
            raise ValueError(
                f"{num_buckets} buckets leave none exact, or none to grow up to {max_distance=}"
            )
        self.embedding = nn.Embedding(num_buckets, n_heads)

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        per_side = self.num_buckets // (2 if self.bidirectional else 1)
        exact = per_side // 2
        away = distances.abs() if self.bidirectional else (-distances).clamp(min=0)
        # In float32 and in this order, since T5's checkpoints were trained with this rounding at the buckets' edges.
        progress = (away.clamp(min=exact).float() / exact).log() / math.log(
            self.max_distance / exact
        )
        buckets = away.clamp(max=exact) + (progress * (per_side - exact)).long().clamp(
            max=per_side - exact - 1
        )
        return self.embedding(
            buckets + per_side * (distances > 0) if self.bidirectional else buckets
        ).T


class RelativePE(DistanceBias):
    """Shaw et al.: adds query · embedding / √head_dim for the distance, clipped to ±(max_seq_len - 1)."""

    def __init__(self, head_dim: int, max_seq_len: int) -> None:
        super().__init__()
        self.head_dim, self.max_seq_len = head_dim, max_seq_len
        self.embedding = nn.Embedding(2 * max_seq_len - 1, head_dim)

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """(D, distances)"""
        reach = self.max_seq_len - 1
        return self.embedding(distances.clamp(-reach, reach) + reach).T / math.sqrt(self.head_dim)

    def tile(self, terms: Tensor, query: Tensor | None, k_len: int, heads: range) -> Tensor:
        if query is None or query.shape[3] != self.head_dim:
            raise ValueError(
                f"RelativePE needs the query, as (batch, heads, length, {self.head_dim})"
            )
        rows = _positions(query, 0).flip(0)
        columns = rows[:, None] + torch.arange(k_len, device=rows.device)
        return (query @ terms.to(query.dtype)).gather(3, columns.expand(*query.shape[:2], -1, -1))


class SinusoidalPE(PositionalEncoding):
    """Adds sines on the even channels and cosines on the odd ones."""

    def __init__(
        self, d_model: int, max_seq_len: int | None = None, *, base: float = 10000
    ) -> None:
        super().__init__()
        self.d_model, self.max_seq_len, self.base = d_model, max_seq_len, base

    def apply_to_embedding(self, x: Tensor, offset: int = 0) -> Tensor:
        angles = _positions(x, offset, self.max_seq_len)[:, None] * base_frequencies(
            self.d_model, self.base, x.dtype, x.device
        )
        return x + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, : self.d_model].to(
            x.dtype
        )


class LearnedPE(PositionalEncoding):
    """Adds a learned vector for each position."""

    def __init__(self, d_model: int, max_seq_len: int) -> None:
        super().__init__()
        self.d_model, self.max_seq_len = d_model, max_seq_len
        self.embedding = nn.Embedding(max_seq_len, d_model)

    def apply_to_embedding(self, x: Tensor, offset: int = 0) -> Tensor:
        return x + self.embedding(_positions(x, offset, self.max_seq_len))


def _positions(x: Tensor, offset: int, max_seq_len: int | None = None) -> Tensor:
    if max_seq_len is not None and offset + x.shape[-2] > max_seq_len:
        raise ValueError(f"{offset} + {x.shape[-2]} positions exceed the encoding's {max_seq_len=}")
    return torch.arange(offset, offset + x.shape[-2], device=x.device)
