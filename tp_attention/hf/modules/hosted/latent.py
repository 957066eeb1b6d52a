"""Latent attention, as in DeepSeek-V3. Its cache has one KV head, the latent, for all ranks."""

import torch
from torch import Tensor, nn

from ....attention.core.parts import ScoreSettings
from ....cache.layer import LayerShape
from ....parallel.communication.mesh import Mesh
from ....parallel.layers.block import is_plain
from ....parallel.layers.linear import ColumnParallelLinear
from ...architectures.roles import LatentAttentionParallel
from .attention import AttentionCall, HostedAttention


class LatentAttention(HostedAttention):
    """With a cache, it attends to the stored latents and never expands them to keys and values."""

    def __init__(self, original: nn.Module, role: LatentAttentionParallel, mesh: Mesh) -> None:
        super().__init__(original, role, mesh)
        self.expansion_name = role.expansion

    def cache_shape(self) -> LayerShape:
        latent = self.config.kv_lora_rank
        return LayerShape(self.heads, latent + self.config.qk_rope_head_dim, self.window, latent)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, settings: ScoreSettings
    ) -> Tensor:
        batch = call.batch
        if call.cache is None and batch.placement is None:
            return self.attend_heads(q, k, v, batch, None, self.layer_idx, settings)

        # The model's code has offered its cache the latent (B, 1, Q, L) and the rotated channels.
        latent, rotated = (x.to(q.dtype) for x in call.passthrough.given)
        heads = q.shape[1]
        unrotated = q.shape[3] - rotated.shape[3]
        by_head = self._expansion(latent).unflatten(0, (heads, -1))  # (H, key + value, L)
        to_keys, to_values = by_head.split([unrotated, v.shape[3]], 1)

        # The matrix that would make the keys goes into q, and that for the values comes after.
        q_for_latent = torch.einsum("bhqd,hdl->bhql", q[..., :unrotated], to_keys)
        q = torch.cat([q_for_latent, q[..., unrotated:]], 3)
        k = torch.cat([latent, rotated], 3)
        out = self.attend_heads(q, k, latent, batch, call.cache, self.layer_idx, settings)
        return torch.einsum("bhql,hdl->bhqd", out, to_values)

    def _expansion(self, latent: Tensor) -> Tensor:
        """Return the weight that expands the latent."""
        layer = self.get_submodule(self.expansion_name)
        if is_plain(layer, ColumnParallelLinear):
            return layer.weight
        # Only a call shows what an adapter adds to the weight, or makes ZeRO-3 gather it.
        identity = torch.eye(latent.shape[3], dtype=latent.dtype, device=latent.device)
        return layer(identity).T
