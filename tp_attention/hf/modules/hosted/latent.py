"""Latent attention, as in DeepSeek-V3. With a cache it has one KV head, the latent, which all ranks share."""

import torch
from torch import Tensor
from transformers import Cache

from ....attention.batch import Batch
from ....attention.core.parts import ScoreSettings
from ....cache.layer import LayerShape
from ....parallel.layers.block import is_plain
from ....parallel.layers.linear import ColumnParallelLinear
from .attention import HostedAttention, PassthroughCache


class LatentAttention(HostedAttention):
    whole_names = ("q_a_proj", "kv_a_proj_with_mqa")
    inner_names = ("q_b_proj", "kv_b_proj")

    def cache_shape(self) -> LayerShape:
        latent = self.config.kv_lora_rank
        return LayerShape(self.heads, latent + self.config.qk_rope_head_dim, self.window, latent)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: Batch,
        cache: Cache | None,
        relay: PassthroughCache,
        scoring: ScoreSettings,
    ) -> Tensor:
        """Stored tokens are never expanded: the matrix that makes keys goes into q, and that for values after."""
        if cache is None and batch.placement is None:
            return self.attend_heads(q, k, v, batch, None, self.layer_idx, scoring)
        latent, rotated = (x.to(q.dtype) for x in relay.given)
        plain = q.shape[3] - rotated.shape[3]
        to_keys, to_values = (
            self._expansion(latent).unflatten(0, (q.shape[1], -1)).split([plain, v.shape[3]], 1)
        )
        q = torch.cat([torch.einsum("bhqd,hdl->bhql", q[..., :plain], to_keys), q[..., plain:]], 3)
        out = self.attend_heads(
            q, torch.cat([latent, rotated], 3), latent, batch, cache, self.layer_idx, scoring
        )
        return torch.einsum("bhql,hdl->bhqd", out, to_values)

    def _expansion(self, like: Tensor) -> Tensor:
        """The weight of `kv_b_proj`. Only a call shows what an adapter adds to it, or makes ZeRO-3 gather it."""
        layer = self.get_submodule("kv_b_proj")
        if is_plain(layer, ColumnParallelLinear):
            return layer.weight
        return layer(torch.eye(like.shape[3], dtype=like.dtype, device=like.device)).T
