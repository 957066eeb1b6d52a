"""The tuned twin of a hosted attention."""

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from ....attention.batch import Batch
from ....attention.grouped_query import GroupedQueryAttention
from ....parallel.communication.collectives import sum_statistic
from ....parallel.layers.watchers import take_hooks
from ....plans.attention import PlannedAttention
from ....plans.norms import FullWidthNorm
from ...architectures.families import Family
from ...compat import CACHE
from ..blocks import DecoderBlock, refuse_other_mask


class TunedAttention(DecoderBlock, GroupedQueryAttention):
    """`GroupedQueryAttention` with a decoder layer's shards, scale, window and norms."""

    q_norm: nn.Module
    k_norm: nn.Module
    layer_type: str | None = None
    whole_parts = ("rope",)  # it treats all heads alike

    def __init__(
        self, hosted: PlannedAttention, config: PretrainedConfig, family: Family, rope: nn.Module
    ) -> None:
        with torch.device("meta"):
            super().__init__(config)
        original = hosted.original
        self.rope = rope
        self.layer_idx = original.layer_idx
        self.scaling = original.scaling
        self.attention_dropout = getattr(original, "attention_dropout", self.attention_dropout)
        if family.window:
            self.window = getattr(config, family.window)
        elif getattr(original, "sliding_window", None):
            self.window = config.sliding_window
        if family.softcap:
            self.softcap = getattr(config, family.softcap)
        self.qk_norm = family.qk_norm

        names = [*self.input_names, self.output_name]
        if family.qk_norm:
            names += ["q_norm", "k_norm"]
        for name in names:
            setattr(self, name, hosted.get_submodule(name))
        self.stored_as = hosted.stored_as
        self.mesh = hosted.mesh
        self.plan = hosted.plan
        self.heads = hosted.heads
        self.local_heads = hosted.heads.q
        self.local_kv_heads = hosted.heads.kv
        self.train(hosted.training)
        take_hooks(self, hosted)

    def follow_config(self, config: PretrainedConfig, layer_type: str | None) -> None:
        """Do nothing, since the original module says what its family makes of the config."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, *, tpa_batch: Batch, **kwargs: object
    ) -> tuple[Tensor, None]:
        refuse_other_mask(tpa_batch, kwargs)
        if kwargs.get("position_embeddings") is not None:
            raise ValueError(
                "a hook or a patch has set position_embeddings, which a sharded layer would not "
                "read"
            )
        batch = tpa_batch.for_layer(self.layer_type)
        return self.run(hidden_states, batch, kwargs.get(CACHE), self.layer_idx), None

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the family's norms to q (B, Q, H × D) and k (B, Q, KV × D)."""
        if self.qk_norm is None:
            return q, k
        q_norm = self.q_norm
        k_norm = self.k_norm
        if self.qk_norm == "head":
            by_head = (-1, self.head_dim)
            q = q_norm(q.unflatten(2, by_head)).flatten(2)
            k = k_norm(k.unflatten(2, by_head)).flatten(2)
            return q, k
        if isinstance(q_norm, FullWidthNorm) and isinstance(k_norm, FullWidthNorm):
            terms = torch.stack([q_norm.own_term(q), k_norm.own_term(k)])
            q_mean_square, k_mean_square = sum_statistic(terms, self.mesh.tp)  # one collective
            return q_norm(q, q_mean_square), k_norm(k, k_mean_square)
        return q_norm(q), k_norm(k)  # a single KV head is whole on every rank
