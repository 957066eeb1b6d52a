"""Multi-head self- and cross-attention with pluggable positional encodings, sharded by heads."""

import math

from torch import Tensor, nn

from ..cache.growing import SpareRoom
from ..parallel.communication.collectives import sum_gradient
from ..parallel.communication.mesh import Mesh
from ..positions.hooks import Encoding, distance_bias, encode_qk, encode_scores, injection_point
from .core.attend import attend
from .core.masks import Mask, apply_mask, for_heads
from .core.parts import ScoreSettings, attend_from_scores
from .given_mask import expand_mask, read_mask
from .head_block import HeadBlock

_PROJECTION_OF = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}


class MultiHeadAttention(HeadBlock):
    """Self- or cross-attention, sharded by heads. It is causal only if the mask says so.

    With a `mesh`, every rank must build it and call it.

    Args:
        d_model: The number of channels of the inputs and of the output.
        n_heads: The number of heads on all ranks together. It must divide `d_model`.
        dropout: The probability with which each attention weight is dropped in training.
        bias: Whether the four projections have biases.
        pe: A `PositionalEncoding`, or any object with an `injection_point` and that one hook.
        mesh: The ranks to shard over. Without one, the module is whole.
        sequence_parallel: Whether the inputs and the output are this rank's part of the tokens.

    Attributes:
        scale: The divisor of the scores, at first the square root of a head's size. T5 needs 1.

    Raises:
        ValueError: If `n_heads` does not divide `d_model`, there are more TP ranks than heads,
            `pe` has no valid `injection_point`, or the mesh has context parallelism.
    """

    output_name = "out_proj"

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        dropout: float = 0.1,
        bias: bool = True,
        pe: Encoding = None,
        *,
        mesh: Mesh | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        if n_heads < 1 or d_model % n_heads:
            raise ValueError(f"n_heads={n_heads} does not divide d_model={d_model}")
        injection_point(pe)  # it refuses an encoding that has none
        super().__init__(
            hidden_size=d_model,
            num_heads=n_heads,
            num_kv_heads=n_heads,
            head_dim=d_model // n_heads,
            bias=bias,
        )
        self.d_model = d_model
        self.n_heads = n_heads
        self.scale = math.sqrt(self.head_dim)
        self.dropout = nn.Dropout(dropout)
        self.pe = pe
        self.sequence_parallel = sequence_parallel
        self._room = SpareRoom()
        self.shard(mesh or self.mesh)

    def shard(self, mesh: Mesh) -> None:
        """Keep only this rank's heads of each projection. Every rank must call it.

        Args:
            mesh: The ranks to shard over. It must have no context parallelism.
        """
        if mesh.cp_size > 1:
            raise ValueError(
                "MultiHeadAttention has no context parallelism (cp); GroupedQueryAttention does"
            )
        super().shard(mesh)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        kv_cache: dict[str, Tensor] | None = None,
        position_offset: int = 0,
        *,
        lengths: tuple[int, int] | None = None,
    ) -> Tensor:
        """Attend from `query` to `key` and `value`. Every rank must call it alike.

        Args:
            query: (B, Q, d_model).
            key: (B, K, d_model), or the first result of `project_memory`.
            value: (B, K, d_model), or the second result of `project_memory`.
            mask: It broadcasts to (B, all heads, Q, cached and new keys), and three dimensions are
                read as (B, Q, keys). 0 or False hides, but a mask of floats with no positive entry
                is added to the scores. For a query that sees no key, the heads give zeros.
            kv_cache: A dict, empty at first. Its "k" and "v" are (B, this rank's heads, length,
                head size), and grow by the new tokens. You may reorder or trim them.
            position_offset: The position of the first query, for the encoding. With a cache it is
                also that of the first new key.
            lengths: The whole Q and K. They are needed under sequence parallelism, where the
                inputs are this rank's parts of the tokens.

        Returns:
            A tensor of `query`'s shape. It is the same on every rank, unless `query` is a part of
            the tokens.

        Raises:
            ValueError: If a shape is wrong, or the ranks' inputs differ. Also if the mask has
                entries of both signs, or is torch's boolean causal mask, in which True hides.
        """
        is_projected = key.ndim == 4
        inputs = {"query": query}
        if not is_projected:
            inputs.update(key=key, value=value)
        self.check_inputs(inputs, mask=mask, position_offset=position_offset)
        projections = self._project(inputs, lengths)
        if is_projected:
            projections += [key, value]
        q, k, v = projections  # (B, this rank's heads, Q or K, D)

        expected = (q.shape[0], q.shape[1], k.shape[2], q.shape[3])
        if k.shape != expected or v.shape != expected:
            shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
            raise ValueError(
                f"query, key and value have shapes {shapes}; "
                "expected one batch size and one key length"
            )
        if mask is not None:  # it is checked before the cache changes
            keys = _cached_length(kv_cache) + k.shape[2]
            mask = expand_mask(mask, q, name="mask", heads=self.n_heads, keys=keys)
            mask = read_mask(mask, query)
            mask = sum_gradient(mask, self.mesh.tp)  # an additive one may be learned
            mask = for_heads(mask, self.local_heads)

        point = injection_point(self.pe)
        if point == "qk":
            k_offset = 0 if kv_cache is None else position_offset
            q, k = encode_qk(self.heads, self.pe, q, k, q_offset=position_offset, k_offset=k_offset)
        if kv_cache is not None:
            k = self._room.append(kv_cache.get("k"), k)
            v = self._room.append(kv_cache.get("v"), v)
            kv_cache["k"] = k
            kv_cache["v"] = v

        out = self._attend(q, k, v, mask, encodes_scores=point == "scores", offset=position_offset)
        return self.for_users_code(self.join_heads(out))

    def project_memory(
        self, key: Tensor, value: Tensor | None = None, *, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Project cross-attention's memory once, for many calls. Every rank must call it alike.

        Args:
            key: (B, K, d_model).
            value: (B, K, d_model). By default it is `key`.
            length: The whole K. It is needed under sequence parallelism.

        Returns:
            Two tensors of (B, this rank's heads, K, head size), to pass as `key` and `value`.
        """
        if value is None:
            value = key
        inputs = {"key": key, "value": value}
        self.check_inputs(inputs)
        lengths = None if length is None else (0, length)
        k, v = self._project(inputs, lengths)
        return k, v

    def _project(self, inputs: dict[str, Tensor], lengths: tuple[int, int] | None) -> list[Tensor]:
        """Project each of the named `inputs`, and split the results into this rank's heads."""
        if lengths is None and self.sequence_parallel and self.mesh.tp_size > 1:
            raise ValueError(
                "sequence-parallel parts are padded; "
                "pass lengths=(query length, key length) of the whole"
            )
        q_len, k_len = lengths or (None, None)

        # Adjacent inputs that are one tensor are projected together, at the cost of one collective.
        calls: list[tuple[Tensor, list[str], int | None]] = []
        previous = None
        for name, x in inputs.items():
            if x is not previous:
                layer_names: list[str] = []
                length = q_len if name == "query" else k_len
                calls.append((x, layer_names, length))
            layer_names.append(_PROJECTION_OF[name])
            previous = x

        projections = []
        for x, layer_names, length in calls:
            for projected in self.project(x, layer_names, length):
                projections.append(self.split_heads(projected))
        return projections

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        *,
        encodes_scores: bool,
        offset: int,
    ) -> Tensor:
        """Attend on this rank's heads. All scores are built only for a hook of the user's own."""
        bias = None
        scores = None
        if encodes_scores and q.shape[2] and k.shape[2]:
            bias = distance_bias(self.heads, self.pe, q, k_len=k.shape[2], q_offset=offset)
            if bias is None:
                scores = q @ k.mT / self.scale
                scores = encode_scores(self.heads, self.pe, scores, q, q_offset=offset)

        dropout = self.dropout.p if self.dropout.training else 0.0
        with self.dropout_rng(dropout, q):
            if scores is None:
                scoring = ScoreSettings(scale=1 / self.scale, dropout=dropout)
                return attend(q, k, v, Mask(given=mask, bias=bias), scoring)
            if mask is not None:
                scores = apply_mask(scores, mask).to(scores.dtype)
            return attend_from_scores(scores, v, dropout).out


def _cached_length(kv_cache: dict[str, Tensor] | None) -> int:
    if not kv_cache or kv_cache.get("k") is None:
        return 0
    return kv_cache["k"].shape[2]
