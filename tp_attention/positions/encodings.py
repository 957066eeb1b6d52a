"""Positional encodings for `MultiHeadAttention`, each written for all heads as on one device."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from .rope import base_frequencies
from .rotation import Rotation

Hook = TypeVar("Hook", bound=Callable)


def on_local_heads(hook: Hook) -> Hook:
    """Declare that an encoding's hook treats each head by itself, which saves gathering them.

    The hook is then given only this rank's heads, and their numbers as the keyword `heads`, a
    range. The gradients of the encoding's parameters are summed over the ranks for you.

    Args:
        hook: An `apply_to_qk` or `apply_to_scores` method.

    Returns:
        The same method, so that this can be used as a decorator.
    """
    hook.runs_on_local_heads = True  # type: ignore[attr-defined]
    return hook


class PositionalEncoding(nn.Module):
    """The base of the encodings. A subclass sets `injection_point` and overrides that one hook.

    An encoding is whole on every rank. Its hook is given all heads, unless it is marked with
    `on_local_heads`.

    Attributes:
        injection_point: Which hook counts: "qk", "scores" or "embedding".
    """

    injection_point = "embedding"

    def apply_to_qk(
        self, q: Tensor, k: Tensor, q_offset: int = 0, k_offset: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Encode positions in the queries and the new keys, before those are cached.

        Args:
            q: (B, H, Q, D).
            k: (B, H, K, D). It does not include the cached keys.
            q_offset: The position of the first query.
            k_offset: The position of the first of these keys.

        Returns:
            The encoded q and k, of the same shapes.
        """
        return q, k

    def apply_to_scores(
        self, scores: Tensor, q_len: int, k_len: int, q_offset: int = 0, query: Tensor | None = None
    ) -> Tensor:
        """Encode positions in the scores, after their scaling and before the mask.

        Args:
            scores: (B, H, Q, K).
            q_len: Q.
            k_len: K. The keys' positions count from 0.
            q_offset: The position of the first query.
            query: (B, H, Q, D). The queries that the scores came from.

        Returns:
            The encoded scores, of the same shape.
        """
        return scores

    def apply_to_embedding(self, x: Tensor, offset: int = 0) -> Tensor:
        """Encode positions in the embeddings. Your model calls this, and attention does not.

        Args:
            x: (B, Q, E).
            offset: The position of the first token.

        Returns:
            The encoded embeddings, of the same shape.
        """
        return x

    def forward(self, x: Tensor, offset: int = 0) -> Tensor:
        """Call `apply_to_embedding`, with the same arguments."""
        return self.apply_to_embedding(x, offset)


class RotaryPE(PositionalEncoding):
    """Rotates q and k by their positions, pairing channel i with channel i + `dim` / 2.

    Args:
        dim: How many first channels of each head to rotate. It must be even.
        base: The base of the frequencies, often called theta.
    """

    injection_point = "qk"

    def __init__(self, dim: int, base: float = 10000) -> None:
        super().__init__()
        if dim < 2 or dim % 2:
            raise ValueError(
                f"RotaryPE rotates pairs of channels, so dim must be even and positive, got {dim}"
            )
        self.dim = dim
        self.base = base

    @on_local_heads
    def apply_to_qk(
        self, q: Tensor, k: Tensor, q_offset: int = 0, k_offset: int = 0, heads: range | None = None
    ) -> tuple[Tensor, Tensor]:
        """Rotate q and k as `PositionalEncoding.apply_to_qk` describes. All `heads` turn alike."""
        if self.dim > q.shape[-1]:
            raise ValueError(
                f"RotaryPE has dim={self.dim}, more than the {q.shape[-1]} channels of a head"
            )
        frequencies = base_frequencies(self.dim, self.base, q.dtype, q.device)
        rotate_q = Rotation.at(_positions(q, q_offset)[None], frequencies, q.dtype)
        rotate_k = Rotation.at(_positions(k, k_offset)[None], frequencies, k.dtype)
        return rotate_q(q), rotate_k(k)


class DistanceBias(PositionalEncoding):
    """A term of the scores that depends on the distance: key position minus query position.

    There are only Q + K - 1 distances. So attention can build the term a tile at a time, and hand
    each tile to SDPA.
    """

    injection_point = "scores"

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each head's term for each of the `distances`, (H, distances)."""
        raise NotImplementedError

    def terms(self, q_len: int, k_len: int, q_offset: int, like: Tensor) -> Tensor:
        """Return `by_distance` for all Q + K - 1 distances, on `like`'s device.

        They run from that of the last query's first key to that of the first query's last key.
        """
        distances = torch.arange(1 - q_len, k_len, device=like.device) - q_offset
        return self.by_distance(distances, like.dtype)

    def tile(self, terms: Tensor, query: Tensor | None, k_len: int, heads: range) -> Tensor:
        """Return the bias (B or 1, heads, Q, K) that a span of Q + K - 1 `terms` describes."""
        own_terms = terms[heads.start : heads.stop]
        last_query_first = own_terms.unfold(1, k_len, 1)  # (heads, Q, K)
        return last_query_first.flip(1)[None]

    def check_heads(self, count: int) -> None:
        """Raise a `ValueError` if the encoding was built for another number of heads."""
        if getattr(self, "n_heads", count) != count:
            raise ValueError(
                f"{type(self).__name__} was built for {self.n_heads} heads, "
                f"and attention has {count}"
            )

    def apply_to_scores(
        self, scores: Tensor, q_len: int, k_len: int, q_offset: int = 0, query: Tensor | None = None
    ) -> Tensor:
        """Add the whole bias, as `PositionalEncoding.apply_to_scores` describes."""
        heads = scores.shape[1]
        self.check_heads(heads)
        terms = self.terms(q_len, k_len, q_offset, scores)
        bias = self.tile(terms, query, k_len, range(heads))
        return scores + bias.to(scores.dtype)


class ALiBiPE(DistanceBias):
    """Subtracts slope × absolute distance from the scores, with the slopes of Press et al.

    Args:
        n_heads: The number of heads on all ranks together. It need not be a power of two.
    """

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        power_of_two = 1 << (n_heads.bit_length() - 1)  # the largest that is at most `n_heads`
        steps = [head + 1.0 for head in range(power_of_two)]
        # Further heads take the slopes that lie between those of the others.
        steps += [head + 0.5 for head in range(n_heads - power_of_two)]
        # They are kept as a list, since a cast of the model would round a buffer.
        self.slopes = [2 ** (-8 * step / power_of_two) for step in steps]

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each head's penalty for each distance, (H, distances), in at least float32."""
        dtype = torch.promote_types(dtype, torch.float32)
        slopes = torch.tensor(self.slopes, dtype=dtype, device=distances.device)
        return -slopes[:, None] * distances.abs()


class T5RelativeBias(DistanceBias):
    """Adds to the scores a learned number for each head and each bucket of distances, as T5 does.

    Half of the buckets hold one distance each, and the rest grow by a constant factor.

    Args:
        n_heads: The number of heads on all ranks together.
        num_buckets: The number of buckets, for both directions together.
        max_distance: The distance from which on all share the last bucket.
        bidirectional: Whether keys after the query have buckets of their own, as in an encoder.
    """

    def __init__(
        self,
        n_heads: int,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
    ):
        super().__init__()
        self.n_heads = n_heads
        self.num_buckets = num_buckets
        self.max_distance = max_distance
        self.bidirectional = bidirectional
        exact_buckets = num_buckets // 4 if bidirectional else num_buckets // 2
        if not 0 < exact_buckets < max_distance:
            raise ValueError(
                f"{num_buckets} buckets leave none exact, or none to grow up to {max_distance=}"
            )
        self.embedding = nn.Embedding(num_buckets, n_heads)

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each head's learned number for each distance, (H, distances)."""
        if self.bidirectional:
            per_side = self.num_buckets // 2
            buckets = self._buckets(distances.abs(), per_side)
            buckets = torch.where(distances > 0, buckets + per_side, buckets)
        else:
            buckets = self._buckets((-distances).clamp(min=0), self.num_buckets)
        return self.embedding(buckets).T

    def _buckets(self, distances: Tensor, count: int) -> Tensor:
        """Sort `distances`, none of them negative, into `count` buckets."""
        exact = count // 2
        growing = count - exact
        # This is in float32 and in this order, since T5's checkpoints were trained with this
        # rounding at the edges of the buckets.
        log_ratio = (distances.clamp(min=exact).float() / exact).log()
        progress = log_ratio / math.log(self.max_distance / exact)
        beyond_exact = (progress * growing).long().clamp(max=growing - 1)
        return distances.clamp(max=exact) + beyond_exact


class RelativePE(DistanceBias):
    """Adds query · embedding / √head_dim to the scores, with a learned embedding for each distance.

    This is the encoding of Shaw et al. All heads share the embeddings.

    Args:
        head_dim: The number of channels of a head.
        max_seq_len: Distances are clipped to ±(`max_seq_len` - 1).
    """

    def __init__(self, head_dim: int, max_seq_len: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.max_seq_len = max_seq_len
        self.embedding = nn.Embedding(2 * max_seq_len - 1, head_dim)

    def by_distance(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the scaled embedding of each distance, (D, distances)."""
        reach = self.max_seq_len - 1
        embeddings = self.embedding(distances.clamp(-reach, reach) + reach)
        return embeddings.T / math.sqrt(self.head_dim)

    def tile(self, terms: Tensor, query: Tensor | None, k_len: int, heads: range) -> Tensor:
        """Return the bias (B, heads, Q, K) from `query` and a span of Q + K - 1 embeddings."""
        if query is None or query.shape[3] != self.head_dim:
            raise ValueError(
                f"RelativePE needs the query, as (batch, heads, length, {self.head_dim})"
            )
        products = query @ terms.to(query.dtype)  # (B, heads, Q, Q + K - 1)
        first_columns = _positions(query, 0).flip(0)  # where each query finds its first key
        columns = first_columns[:, None] + torch.arange(k_len, device=query.device)  # (Q, K)
        return products.gather(3, columns.expand(*query.shape[:2], -1, -1))


class SinusoidalPE(PositionalEncoding):
    """Adds sines of the position to an embedding's even channels, and cosines to its odd ones.

    Args:
        d_model: The number of channels of an embedding.
        max_seq_len: If given, later positions are refused.
        base: The base of the frequencies.
    """

    def __init__(
        self, d_model: int, max_seq_len: int | None = None, *, base: float = 10000
    ) -> None:
        super().__init__()
        self.d_model = d_model
        self.max_seq_len = max_seq_len
        self.base = base

    def apply_to_embedding(self, x: Tensor, offset: int = 0) -> Tensor:
        """Add the encoding to x, (B, Q, d_model), whose first token is at position `offset`."""
        positions = _positions(x, offset, self.max_seq_len)
        frequencies = base_frequencies(self.d_model, self.base, x.dtype, x.device)
        angles = positions[:, None] * frequencies
        interleaved = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        return x + interleaved[:, : self.d_model].to(x.dtype)  # an odd size has no last cosine


class LearnedPE(PositionalEncoding):
    """Adds a learned vector for each position to the embeddings.

    Args:
        d_model: The number of channels of an embedding.
        max_seq_len: The number of positions. Later ones are refused.
    """

    def __init__(self, d_model: int, max_seq_len: int) -> None:
        super().__init__()
        self.d_model = d_model
        self.max_seq_len = max_seq_len
        self.embedding = nn.Embedding(max_seq_len, d_model)

    def apply_to_embedding(self, x: Tensor, offset: int = 0) -> Tensor:
        """Add the encoding to x, (B, Q, d_model), whose first token is at position `offset`."""
        return x + self.embedding(_positions(x, offset, self.max_seq_len))


def _positions(x: Tensor, offset: int, max_seq_len: int | None = None) -> Tensor:
    """Return the positions of the tokens of x, (..., tokens, channels), from `offset` on."""
    length = x.shape[-2]
    if max_seq_len is not None and offset + length > max_seq_len:
        raise ValueError(f"{offset} + {length} positions exceed the encoding's {max_seq_len=}")
    return torch.arange(offset, offset + length, device=x.device)
