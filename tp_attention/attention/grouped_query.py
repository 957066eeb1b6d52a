"""Grouped-query attention with RoPE, sharded by heads."""

from contextlib import nullcontext

from torch import Tensor, nn
from transformers import Cache, PretrainedConfig

from ..cache.foreign import update_foreign
from ..cache.interface import StoreCache
from ..cache.reads import PoolPlacement
from ..parallel.collectives import sum_gradient
from ..parallel.mesh import Mesh
from ..positions.rope import RotaryEmbedding, check_positions, head_size
from .batch import Batch, find_documents
from .cached import attend_cached
from .core import Scoring, attend
from .head_block import HeadBlock
from .masks import Mask, for_heads, whole_mask
from .pooled import attend_pooled


class GroupedQueryAttention(HeadBlock):
    """Llama-3's attention, built from a transformers config. With a `mesh`, every rank must build and call it."""

    output_name = "o_proj"
    window: int | None = None
    softcap: float | None = None

    def __init__(self, config: PretrainedConfig, *, mesh: Mesh | None = None, sequence_parallel: bool = False) -> None:
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        super().__init__(config.hidden_size, heads, kv_heads, head_size(config), bias=False)
        self.num_groups = heads // kv_heads
        self.attention_dropout: float = getattr(config, "attention_dropout", None) or 0.0
        self.scaling: float = self.head_dim**-0.5
        self.rope: nn.Module = self.build_rope(config)
        self.sequence_parallel = sequence_parallel
        self.shard(mesh or self.mesh)

    def forward(
        self,
        x: Tensor,
        position_ids: Tensor,
        cache: Cache | None = None,
        layer_idx: int = 0,
        causal_mask: Tensor | None = None,
    ) -> Tensor:
        """x (B, Q, E) and position_ids (B or 1, Q) -> (B, Q, E), the same on every rank.

        `cache` is any transformers `Cache`, and gets this rank's KV heads at `layer_idx`. `causal_mask` is
        (B or 1, all heads or 1, Q, K), True to attend or additive, and alone governs when given. Without it attention
        is causal and, when there is no cache, stays within the documents that restarting positions mark.
        """
        self.check_inputs({"x": x}, position_ids=position_ids, causal_mask=causal_mask)
        length = position_ids.shape[-1] if self.sequence_parallel else x.shape[1]
        check_positions(position_ids, len(x), length)
        documents = find_documents(position_ids) if cache is None and causal_mask is None else None
        with cache.extend(len(x), length, layer_idx) if isinstance(cache, StoreCache) else nullcontext() as placement:
            batch = Batch(position_ids.to(x.device), documents=documents, mask=causal_mask, placement=placement)
            return self.run(x, batch, cache, layer_idx)

    def run(self, x: Tensor, batch: Batch, cache: Cache | None, layer_idx: int) -> Tensor:
        """Project, rotate, cache, attend, project, all-reduce."""
        q, k, v = self.project(x, self.input_names, batch.length)
        return self.join(self.attend(q, k, v, batch, cache, layer_idx))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache | None, layer_idx: int) -> Tensor:
        """All that lies between the projections, on this rank's heads: (B, Q, heads × D) in and out."""
        q, k = self.normalize(q, k)
        q, k, v = self.split_heads(q), self.split_heads(k), self.split_heads(v)
        rotation, factor = batch.rotation(self.rope, q.dtype), getattr(self.rope, "attention_scaling", 1.0)
        if rotation is None:
            q, k, factor = self.rope(q, k, batch.positions)
        elif not batch.uses_kernels:  # the decode kernel rotates as it reads
            q, k, rotation = rotation(q), rotation(k), None
        scoring = Scoring(self.scaling * float(factor), self.softcap, self.attention_dropout if self.training else 0.0)

        if isinstance(batch.placement, PoolPlacement):
            out = attend_pooled(q, k, v, batch, layer_idx, scoring, self.window, rotation)
        elif batch.placement is not None:  # this rank may store only a part of the tokens
            out = attend_cached(q, k, v, batch, layer_idx, scoring, rotation)
        else:
            k, v, mask = self._keys_and_mask(q, k, v, batch, cache, layer_idx)
            with self.dropout_rng(scoring.dropout, q):
                out = attend(q, k, v, mask, scoring)
        return out.transpose(1, 2).flatten(2)

    def build_rope(self, config: PretrainedConfig) -> nn.Module:
        return RotaryEmbedding(config)

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """For model families with a QK norm."""
        return q, k

    def _keys_and_mask(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache | None, layer_idx: int
    ) -> tuple[Tensor, Tensor, Mask]:
        """K and V with whatever one of transformers' caches adds to them, and which of them each query sees."""
        offset, window, padding = 0, None, batch.padding
        if cache is not None:
            k, v, offset, window, padding = update_foreign(cache, k, v, layer_idx, padding)
        if batch.mask is None:
            given = None if padding is None else padding[:, None, None]
            return k, v, Mask(offset, self.window or window, given, documents=batch.documents)
        if (count := batch.mask.shape[-1]) == offset + batch.length:  # a static cache's unwritten end may be left out
            k, v = k[:, :, :count], v[:, :, :count]
        given = whole_mask(batch.mask, "causal_mask", q, self.num_heads, k.shape[2])
        given = sum_gradient(given, self.mesh.tp)  # a learned bias: each rank sees its own heads' gradient
        return k, v, Mask(given=for_heads(given, self.local_heads))
