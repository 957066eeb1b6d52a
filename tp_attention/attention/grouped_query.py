"""Grouped-query attention with RoPE, sharded by heads."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn
from transformers import Cache, PretrainedConfig

from ..cache.interface import StoreCache
from ..cache.store import Placement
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
    """Llama 3's causal self-attention, built from a transformers config and sharded by heads.

    With a `mesh`, every rank must build it and call it.

    Args:
        config: It gives the sizes, RoPE, and any dropout, biases, sliding window, softcap or scale.
        mesh: The ranks to shard over. Without one, the module is whole.
        sequence_parallel: Whether the input and the output are this rank's part of the tokens.
        layer_type: This layer's entry of `config.layer_types`. It is needed only if those differ.

    Attributes:
        num_heads: The number of query heads on all ranks together.
        num_kv_heads: The number of distinct KV heads.
        num_groups: The number of query heads for each KV head.
        head_dim: The number of channels of a head.
        rope: A `RotaryEmbedding`. You may replace it with any module that maps
            `(q, k, position_ids)` to `(q, k, attention_scaling)`.

    Raises:
        ValueError: If the config has a setting that changes attention in a way that this module
            does not, such as `clip_qkv`, or if there are more TP ranks than query heads.
    """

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
        num_heads = config.num_attention_heads
        num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
        super().__init__(config.hidden_size, num_heads, num_kv_heads, head_size(config), bias=False)
        self.num_groups = num_heads // num_kv_heads
        self.attention_dropout: float = getattr(config, "attention_dropout", None) or 0.0
        self.follow_config(config, layer_type)
        self.sequence_parallel = sequence_parallel
        self.shard(mesh or self.mesh)

    def follow_config(self, config: PretrainedConfig, layer_type: str | None) -> None:
        """Take the scale, window, softcap, RoPE and biases from the config, before sharding."""
        settings = read_settings(config, layer_type)
        self.scaling: float = settings.scaling
        self.window = settings.window
        self.softcap = settings.softcap
        self.rope: nn.Module = RotaryEmbedding(config, settings.layer_type)
        if settings.has_bias:
            for layer in (self.q_proj, self.k_proj, self.v_proj, self.o_proj):
                # transformers starts its biases at zero too.
                layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_features))
                layer.zero_if_missing = ("bias",)

    def forward(
        self,
        x: Tensor,
        position_ids: Tensor,
        cache: Cache | None = None,
        layer_idx: int = 0,
        causal_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend from each token to itself and those before it. Every rank must call it alike.

        Args:
            x: (B, Q, hidden size). Under sequence parallelism it is this rank's part of the tokens.
            position_ids: (B or 1, Q), for all Q tokens. With neither a cache nor a mask, positions
                that restart mark packed documents, and attention stays within each of them.
            cache: Any transformers `Cache`, or a `ShardedCache`. It gets this rank's KV heads.
            layer_idx: Which layer of the cache to use.
            causal_mask: (B or 1, all heads or 1, Q, K). True attends, and floats are added to the
                scores. If it is given, it alone governs: attention is causal only if it is.

        Returns:
            A tensor of x's shape. It is the same on every rank, unless x is a part of the tokens.

        Raises:
            ValueError: If a shape is wrong, the cache is full, or the ranks' inputs differ.
        """
        self.check_inputs({"x": x}, position_ids=position_ids, causal_mask=causal_mask)
        length = position_ids.shape[-1] if self.sequence_parallel else x.shape[1]
        check_positions(position_ids, len(x), length)
        documents = None
        if cache is None and causal_mask is None:
            documents = find_documents(position_ids)

        extension: AbstractContextManager[Placement | None] = nullcontext()
        if isinstance(cache, StoreCache):
            cache.check_serves([self])
            extension = cache.extend(len(x), length, layer_idx)
        with extension as placement:
            positions = position_ids.to(x.device)
            batch = Batch(positions, documents=documents, mask=causal_mask, placement=placement)
            if cache is None and self.mesh.cp_size > 1 and length:
                return self._run_own_tokens(x, batch)
            return self.for_users_code(self.run(x, batch, cache, layer_idx))

    def _run_own_tokens(self, x: Tensor, batch: Batch) -> Tensor:
        """Under context parallelism, run on this rank's tokens of x and gather the outputs."""
        if self.sequence_parallel and self.mesh.tp_size > 1:
            raise ValueError(
                "in a model of your own, sequence_parallel does not go with cp; drop one of them"
            )
        average_over_cp(self, self.mesh)
        batch = batch.part(self.mesh.cp)
        context_split = batch.context_split
        assert context_split is not None
        # The ranks have different tokens, which must not be dropped alike.
        own_randomness = rank_rng(self.mesh.cp, x) if self.training else nullcontext()
        with own_randomness:
            own_out = self.run(context_split.split(x), batch, None, 0)
            return context_split.gather(own_out)

    def run(self, x: Tensor, batch: Batch, cache: Cache | None, layer_idx: int) -> Tensor:
        """Project, attend, project again and all-reduce: `forward`, for a batch that is known."""
        q, k, v = self.project(x, self.input_names, batch.length)
        return self.join(self.attend(q, k, v, batch, cache, layer_idx))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache | None, layer_idx: int
    ) -> Tensor:
        """Do all that lies between the projections: normalize, rotate, cache and attend.

        q, k, v and the result are (B, Q, heads × D), for this rank's heads.
        """
        q, k = self.normalize(q, k)
        q = self.split_heads(q)  # (B, H, Q, D)
        k = self.split_heads(k)  # (B, KV, Q, D)
        v = self.split_heads(v)

        rotation = batch.rotation(self.rope, q.dtype)
        rope_scaling = getattr(self.rope, "attention_scaling", 1.0)
        if rotation is None:
            q, k, rope_scaling = self.rope(q, k, batch.positions)
        elif not batch.uses_kernels:  # the decode kernel rotates as it reads
            q = rotation(q)
            k = rotation(k)
            rotation = None

        dropout = self.attention_dropout if self.training else 0.0
        scoring = ScoreSettings(self.scaling * float(rope_scaling), self.softcap, dropout)
        out = self.attend_heads(q, k, v, batch, cache, layer_idx, scoring, rotation)
        return out.transpose(1, 2).flatten(2)

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Return q and k, (B, Q, heads × D), as they are. A family with a QK norm overrides it."""
        return q, k

    def rotated_channels(self) -> int:
        """Return how many channels the decode kernel rotates: none, with a rope of the user's."""
        if type(self.rope) is RotaryEmbedding:
            return self.rope.width
        return 0

    def fingerprint(self) -> list:
        """Return the settings by which a stored file knows its model. They must never change."""
        return [
            self.num_heads,
            self.num_kv_heads,
            self.head_dim,
            self.window,
            self.softcap,
            self.scaling,
            getattr(self.rope, "settings", None),
        ]

    def why_no_replay(self) -> str | None:
        """Say what in this layer needs Python at every step, and so rules out a CUDA graph."""
        if type(self.rope) is not RotaryEmbedding:
            return "has a rope of your own"
        if self.rope.rope_type == "dynamic":
            return "has dynamic RoPE, which reads the length on the host"
        return None
