"""Multi-head self- and cross-attention with pluggable positional encodings, sharded by heads."""

import math

from torch import Tensor, nn

from ..cache.growing import SpareRoom
from ..parallel.communication.collectives import sum_gradient
from ..parallel.communication.mesh import Mesh
from ..positions.hooks import Encoding, distance_bias, encode_qk, encode_scores, injection_point
from .core.attend import attend
from .core.masks import Mask, for_heads, hide, with_four_dims
from .core.parts import ScoreSettings, weigh
from .given_mask import read_mask
from .head_block import HeadBlock


class MultiHeadAttention(HeadBlock):
    """`pe` is a `PositionalEncoding` or anything like one. With a `mesh`, every rank must build and call it."""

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
        injection_point(pe)
        super().__init__(d_model, n_heads, n_heads, d_model // n_heads, bias)
        self.d_model, self.n_heads, self.scale = d_model, n_heads, math.sqrt(self.head_dim)
        self.dropout, self.pe = nn.Dropout(dropout), pe
        self.sequence_parallel, self._room = sequence_parallel, SpareRoom()
        self.shard(mesh or self.mesh)

    def shard(self, mesh: Mesh) -> None:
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
        """query (B, Q, E), key and value (B, K, E) or from `project_memory` -> (B, Q, E), the same on every rank.

        `mask` broadcasts to (B, all heads, Q, K), with three dimensions read as (B, Q, K). 0 or False hides, but
        a float mask with no positive entry is added to the scores.
        `kv_cache` is a dict whose "k" and "v" grow by this rank's heads. Under sequence parallelism the inputs are
        parts, and `lengths` gives the whole Q and K.
        """
        projected = key.ndim == 4
        inputs = {"query": query} if projected else {"query": query, "key": key, "value": value}
        self.check_inputs(inputs, mask=mask, position_offset=position_offset)
        q, k, v = self._project(inputs, lengths) + ([key, value] if projected else [])
        expected = (*q.shape[:2], k.shape[2], q.shape[3])
        if k.shape != expected or v.shape != expected:
            shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
            raise ValueError(
                f"query, key and value have shapes {shapes}; expected one batch size and one key length"
            )
        if mask is not None:  # checked before the cache changes
            past = kv_cache["k"].shape[2] if kv_cache and kv_cache.get("k") is not None else 0
            mask = read_mask(
                with_four_dims(mask, "mask", q, self.n_heads, past + k.shape[2]), query
            )
            mask = for_heads(
                sum_gradient(mask, self.mesh.tp), self.local_heads
            )  # an additive one may be learned

        point = injection_point(self.pe)
        if point == "qk":
            q, k = encode_qk(
                self.heads,
                self.pe,
                q,
                k,
                position_offset,
                0 if kv_cache is None else position_offset,
            )
        if kv_cache is not None:
            k, v = self._room.append(kv_cache.get("k"), k), self._room.append(kv_cache.get("v"), v)
            kv_cache["k"], kv_cache["v"] = k, v

        dropout = self.dropout.p if self.dropout.training else 0.0
        bias = scores = None
        if point == "scores" and q.shape[2] and k.shape[2]:
            bias = distance_bias(self.heads, self.pe, q, k.shape[2], position_offset)
            if bias is None:
                scores = encode_scores(
                    self.heads, self.pe, q @ k.mT / self.scale, q, position_offset
                )
        with self.dropout_rng(dropout, q):
            if scores is None:
                out = attend(
                    q,
                    k,
                    v,
                    Mask(given=mask, bias=bias),
                    ScoreSettings(1 / self.scale, dropout=dropout),
                )
            else:
                out = weigh(
                    scores if mask is None else hide(scores, mask).to(scores.dtype), v, dropout
                ).out
        return self.for_users_code(self.join_heads(out))

    def project_memory(
        self, key: Tensor, value: Tensor | None = None, *, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Project cross-attention's (B, K, E) once, to this rank's (B, H, K, D); pass both as `key` and `value`."""
        inputs = {"key": key, "value": key if value is None else value}
        self.check_inputs(inputs)
        k, v = self._project(inputs, None if length is None else (0, length))
        return k, v

    def _project(self, inputs: dict[str, Tensor], lengths: tuple[int, int] | None) -> list[Tensor]:
        """Inputs that are one tensor enter together, at the cost of one collective."""
        if lengths is None and self.sequence_parallel and self.mesh.tp_size > 1:
            raise ValueError(
                "sequence-parallel parts are padded; pass lengths=(query length, key length) of the whole"
            )
        q_len, k_len = lengths or (None, None)
        runs: list[tuple[Tensor, list[str], int | None]] = []
        for name, x in inputs.items():
            if not (runs and runs[-1][0] is x):
                runs.append((x, [], q_len if name == "query" else k_len))
            runs[-1][1].append(f"{name[0]}_proj")
        return [self.split_heads(out) for run in runs for out in self.project(*run)]
