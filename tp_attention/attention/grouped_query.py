"""Grouped-query attention with RoPE, sharded by heads."""

from contextlib import nullcontext

from torch import Tensor, nn
from transformers import Cache, PretrainedConfig

from ..cache.interface import StoreCache
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.linear import RowParallelLinear
from ..parallel.layers.randomness import rank_rng
from ..parallel.layers.replicas import average_over_cp
from ..positions.rope import RotaryEmbedding, check_positions, head_size
from .batch import Batch, find_documents
from .causal import CausalBlock
from .config import read_settings
from .core.parts import ScoreSettings
from .head_block import HeadBlock


class GroupedQueryAttention(HeadBlock, CausalBlock):
    """Llama-3's attention, built from a transformers config. With a `mesh`, every rank must build and call it."""

    output_name = "o_proj"
    o_proj: RowParallelLinear

    def __init__(
        self,
        config: PretrainedConfig,
        *,
        mesh: Mesh | None = None,
        sequence_parallel: bool = False,
        layer_type: str | None = None,
    ) -> None:
        """`layer_type` is this layer's entry of `config.layer_types`. It is needed only if those differ."""
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        super().__init__(config.hidden_size, heads, kv_heads, head_size(config), bias=False)
        self.num_groups = heads // kv_heads
        self.attention_dropout: float = getattr(config, "attention_dropout", None) or 0.0
        self.follow_config(config, layer_type)
        self.sequence_parallel = sequence_parallel
        self.shard(mesh or self.mesh)

    def follow_config(self, config: PretrainedConfig, layer_type: str | None) -> None:
        settings = read_settings(config, layer_type)
        self.scaling: float = settings.scaling
        self.window = settings.window
        self.softcap = settings.softcap
        self.rope: nn.Module = RotaryEmbedding(config, settings.layer_type)
        for layer in (
            (self.q_proj, self.k_proj, self.v_proj, self.o_proj) if settings.has_bias else ()
        ):
            layer.bias = nn.Parameter(
                layer.weight.new_zeros(layer.out_features)
            )  # as transformers starts them
            layer.zero_if_missing = ("bias",)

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
        if isinstance(cache, StoreCache):
            cache.check_serves([self])
        documents = find_documents(position_ids) if cache is None and causal_mask is None else None
        with (
            cache.extend(len(x), length, layer_idx)
            if isinstance(cache, StoreCache)
            else nullcontext() as placement
        ):
            batch = Batch(
                position_ids.to(x.device),
                documents=documents,
                mask=causal_mask,
                placement=placement,
            )
            if cache is None and self.mesh.cp_size > 1 and length:
                return self._run_own_tokens(x, batch)
            return self.for_users_code(self.run(x, batch, cache, layer_idx))

    def _run_own_tokens(self, x: Tensor, batch: Batch) -> Tensor:
        if self.sequence_parallel and self.mesh.tp_size > 1:
            raise ValueError(
                "in a model of your own, sequence_parallel does not go with cp; drop one of them"
            )
        average_over_cp(self, self.mesh)
        batch = batch.part(self.mesh.cp)
        assert batch.context_split
        with rank_rng(self.mesh.cp, x) if self.training else nullcontext():
            return batch.context_split.gather(
                self.run(batch.context_split.split(x), batch, None, 0)
            )

    def run(self, x: Tensor, batch: Batch, cache: Cache | None, layer_idx: int) -> Tensor:
        """Project, rotate, cache, attend, project, all-reduce."""
        q, k, v = self.project(x, self.input_names, batch.length)
        return self.join(self.attend(q, k, v, batch, cache, layer_idx))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache | None, layer_idx: int
    ) -> Tensor:
        """All that lies between the projections, on this rank's heads: (B, Q, heads × D) in and out."""
        q, k = self.normalize(q, k)
        q, k, v = self.split_heads(q), self.split_heads(k), self.split_heads(v)
        rotation, factor = (
            batch.rotation(self.rope, q.dtype),
            getattr(self.rope, "attention_scaling", 1.0),
        )
        if rotation is None:
            q, k, factor = self.rope(q, k, batch.positions)
        elif not batch.uses_kernels:  # the decode kernel rotates as it reads
            q, k, rotation = rotation(q), rotation(k), None
        scoring = ScoreSettings(
            self.scaling * float(factor),
            self.softcap,
            self.attention_dropout if self.training else 0.0,
        )
        return (
            self.attend_heads(q, k, v, batch, cache, layer_idx, scoring, rotation)
            .transpose(1, 2)
            .flatten(2)
        )

    def rotated_channels(self) -> int:
        return self.rope.width if type(self.rope) is RotaryEmbedding else 0

    def fingerprint(self) -> list:
        sizes = self.num_heads, self.num_kv_heads, self.head_dim
        return [
            *sizes,
            self.window,
            self.softcap,
            self.scaling,
            getattr(self.rope, "settings", None),
        ]

    def why_no_replay(self) -> str | None:
        if type(self.rope) is not RotaryEmbedding:
            return "has a rope of your own"
        return (
            "has dynamic RoPE, which reads the length on the host"
            if self.rope.rope_type == "dynamic"
            else None
        )

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """For model families with a QK norm."""
        return q, k
