"""Grouped-query attention with RoPE, sharded by heads."""

from typing import Any

from torch import Tensor, nn

from .cache import ShardedCache
from .cache.foreign import update_foreign
from .core import Scoring, attend, attend_documents
from .head_block import HeadBlock
from .parallel.collectives import sum_gradient
from .parallel.mesh import Mesh
from .rope import RotaryEmbedding, check_positions, head_size
from .sight import Sight, for_heads, whole_mask
from .step import Step


class GroupedQueryAttention(HeadBlock):
    """Llama-3's attention, built from a transformers config. With a `mesh`, every rank must build and call it."""

    output_name = "o_proj"
    window: int | None = None
    softcap: float | None = None

    def __init__(self, config: Any, *, mesh: Mesh | None = None, sequence_parallel: bool = False) -> None:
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
        cache: Any = None,
        layer_idx: int = 0,
        causal_mask: Tensor | None = None,
    ) -> Tensor:
        """x (B, Q, E) and position_ids (B or 1, Q) -> (B, Q, E), the same on every rank.

        `cache` is any transformers `Cache`, and gets this rank's KV heads at `layer_idx`. `causal_mask` is
        (B or 1, all heads or 1, Q, K), True to attend or additive, and alone governs when given. Without it attention
        is causal and, when there is no cache, stays within the documents that restarting positions mark.
        """
        self.check_inputs({"x": x}, position_ids=position_ids, causal_mask=causal_mask)
        check_positions(position_ids, x.shape[0], position_ids.shape[-1] if self.sequence_parallel else x.shape[1])
        step = Step(position_ids.to(x.device), find_documents=cache is None and causal_mask is None)
        return self.run(x, step, cache, layer_idx, causal_mask)

    def run(self, x: Tensor, step: Step, cache: Any, layer_idx: int, mask: Tensor | None) -> Tensor:
        """Project, rotate, cache, attend, project, all-reduce."""
        q, k, v = self.project(x, self.input_names, step.length)
        q, k = self.normalize(q, k)
        q, k, v = self.split_heads(q), self.split_heads(k), self.split_heads(v)

        rotate = step.rotation(self.rope, q.dtype)
        if rotate is None:
            q, k, factor = self.rope(q, k, step.position_ids)
        else:
            factor = self.rope.attention_scaling
        scoring = Scoring(self.scaling * float(factor), self.softcap, self.attention_dropout if self.training else 0.0)

        if isinstance(cache, ShardedCache):  # it may hold only a part of the tokens, so it attends by itself
            return self.join_heads(cache.attend(layer_idx, q, k, v, rotate, scoring, step.padding, mask))
        if rotate is not None:
            q, k = rotate(q), rotate(k)
        with self.dropout_rng(scoring.dropout, q):
            out = self._attend(q, k, v, step, cache, layer_idx, mask, scoring)
        return self.join_heads(out)

    def build_rope(self, config: Any) -> nn.Module:
        return RotaryEmbedding(config)

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """For model families with a QK norm."""
        return q, k

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, step: Step, cache: Any, layer: int, mask: Tensor | None, scoring: Scoring
    ) -> Tensor:
        offset, window, padding = 0, self.window, step.padding
        if cache is not None:
            k, v, offset, cache_window, padding = update_foreign(cache, k, v, layer, padding)
            window = window or cache_window
        if mask is not None:
            if mask.shape[-1] == offset + step.length:  # a static cache's unwritten end may be left out
                k, v = k[:, :, : mask.shape[-1]], v[:, :, : mask.shape[-1]]
            mask = whole_mask(mask, "causal_mask", q, self.num_heads, k.shape[2])
            mask = sum_gradient(mask, self.mesh.tp)  # a learned bias: each rank sees its own heads' gradient
            return attend(q, k, v, Sight(mask=for_heads(mask, self.local_heads)), scoring)
        sight = Sight(offset, window, None if padding is None else padding[:, None, None])
        if step.documents:
            return attend_documents(q, k, v, step.documents, sight, scoring)
        return attend(q, k, v, sight, scoring)
