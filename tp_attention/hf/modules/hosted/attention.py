"""A model's own attention code makes q, k and v for this rank's heads, and we cache and attend."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache, PretrainedConfig

from ....attention.batch import BATCH, Batch
from ....attention.causal import CausalBlock
from ....attention.core.parts import ScoreSettings
from ....kernels.cpu import linear
from ....parallel.communication.collectives import sum_gradient, sum_statistic
from ....parallel.communication.mesh import Mesh
from ....parallel.layers.replicas import sum_gradients
from ....parallel.sharding.heads import HeadShare, plan_heads, widened
from ...architectures.layout import (
    ATTENTION_OUTPUTS,
    has_parameters,
    heads_of,
    output_of,
    settings_at,
)
from ...compat import CACHE
from ..tuned import FullWidthNorm, HFModule, refuse_other_mask
from .base import ConfigOverride, Hosted, HostedBlock
from .rotary import LengthRope

_IMPLEMENTATION = "tp_attention"
AttentionInterface.register(
    _IMPLEMENTATION, lambda stand_in, *args, **kwargs: stand_in.tpa_attend(*args, **kwargs)
)


@dataclass
class PassthroughCache:
    """Stands in for the cache. It hands K and V straight back, and has nothing else that the code could rely on."""

    given: tuple[Tensor, ...] = ()

    def update(self, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.given = k, v
        return k, v


class HostedAttention(HostedBlock, CausalBlock):
    rope: LengthRope | None
    whole_names: tuple[str, ...] = ()  # projections that no rank cuts
    inner_names: tuple[str, ...] = ()  # those that read something else than the layer's input

    def __init__(
        self,
        original: HFModule,
        config: PretrainedConfig,
        layer_idx: int,
        rope: LengthRope | None,
        mesh: Mesh,
    ) -> None:
        super().__init__(original)
        self.config, self.layer_idx, self.rope, self.at_layer = (
            config,
            layer_idx,
            rope,
            settings_at(config, layer_idx),
        )
        self.layer_type = self.at_layer.get("layer_types")
        is_sliding = self.at_layer.get("layer_types", "sliding_attention") == "sliding_attention"
        self.window = getattr(config, "sliding_window", None) if is_sliding else None
        self.softcap = getattr(
            config, "attn_logit_softcapping", None
        )  # for the decode kernel's trial
        self.num_heads, self.num_kv_heads = heads, kv_heads = heads_of(config)
        self.plan = plan_heads(heads, kv_heads, mesh.tp_size)
        output = self.take_row(output_of(original, ATTENTION_OUTPUTS))
        self.head_dim = output.in_features // heads
        if "qkv_proj" in self._modules:
            widths = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
            self.unfuse("qkv_proj", {name: count * self.head_dim for name, count in widths.items()})

        linears = [name for name, child in self.named_children() if isinstance(child, nn.Linear)]
        columns = [name for name in linears if name not in (*self.whole_names, self.output_name)]
        self.input_names = tuple(name for name in columns if name not in self.inner_names)
        self.whole_parts = [name for name in linears if name in self.whole_names]
        slices = {
            name: self._by_head(name, self.take_column(name).out_features) for name in columns
        }
        rows = self._by_head(self.output_name, output.in_features)
        self.shard_projections(mesh, [*map(slices.get, self.input_names), rows], linear)
        for name in (name for name in columns if name in self.inner_names):
            layer = getattr(self, name)
            layer.shard(mesh, slices[name])
            layer.in_block, layer.matmul = True, linear
        q, kv = zip(*self.plan, strict=True)
        self.heads = HeadShare(self.plan, mesh.tp, mesh.holders_of(kv), mesh.cp)
        for name, child in list(self.named_children()):
            if name not in linears and has_parameters(child):
                setattr(self, name, self._norm(name, child, mesh))
        if own := {
            name: each for name, each in self._parameters.items() if each is not None
        }:  # sinks, say
            widths = {
                name: len(self._by_head(name, len(each))[0]) // len(q[0])
                for name, each in own.items()
            }
            self.shard_parameters(mesh, dict.fromkeys(own, 0), q, widths=widths)

    def forward(
        self, hidden_states: Tensor, *args: object, **kwargs: HFModule
    ) -> tuple[Tensor, None]:
        if (batch := kwargs.pop(BATCH, None)) is None:
            raise ValueError(
                f"the layer around {self.kind.__name__} does not hand its keyword arguments on"
            )
        refuse_other_mask(batch, kwargs)
        key = next((key for key, value in kwargs.items() if isinstance(value, Cache)), CACHE)
        cache, kwargs[key], kwargs["attention_mask"] = kwargs.get(key), PassthroughCache(), None
        if (
            self.rope
            and (batch.placement or batch.context_split)
            and kwargs.get("position_embeddings") is not None
        ):
            kwargs["position_embeddings"] = batch.once(
                self.rope, partial(self.rope.tables, hidden_states, batch)
            )
        x, results = self.enter(hidden_states, self.input_names, batch.length)
        parts = self.projections(x, results) | self.replicated() | {self.output_name: self.join}
        heads, kv_heads = len(self.heads.q), len(self.heads.kv)
        sizes = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        config = ConfigOverride(self.config, sizes | {"_attn_implementation": _IMPLEMENTATION})
        attend = partial(self._attend, batch, cache, kwargs[key])
        return self.own_code(**sizes, **parts, config=config, tpa_attend=attend)(x, *args, **kwargs)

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
        if not k.shape[3] == v.shape[3] == self.head_dim:
            raise ValueError(
                f"{self.kind.__name__} has keys of size {k.shape[3]} and values of size {v.shape[3]}"
            )
        return self.attend_heads(q, k, v, batch, cache, self.layer_idx, scoring)

    def fingerprint(self) -> list:
        rope = getattr(self.config, "rope_parameters", None)
        return [self.num_heads, self.num_kv_heads, self.head_dim, self.window, rope, self.at_layer]

    def why_no_replay(self) -> str | None:
        return (
            f"has {self.rope.rope_type} RoPE, which reads the length on the host"
            if self.rope
            else None
        )

    def _attend(
        self, batch: Batch, cache: Cache | None, relay: PassthroughCache, /, q: Tensor, k: Tensor, v: Tensor,
        attention_mask: Tensor | None = None, *, scaling: float | None = None, dropout: float = 0.0,
        softcap: float | None = None, s_aux: Tensor | None = None, **_: object,
    ) -> tuple[Tensor, None]:  # fmt: skip
        """One of transformers' attention functions."""
        if attention_mask is not None:
            raise ValueError(f"{self.kind.__name__} makes a mask of its own")
        scoring = ScoreSettings(
            q.shape[3] ** -0.5 if scaling is None else scaling, softcap, dropout, s_aux
        )
        q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, RoPE's tables widen them
        return self.attend(q, k, v, batch, cache, relay, scoring).transpose(1, 2).contiguous(), None

    def _by_head(self, name: str, size: int) -> tuple[range, ...]:
        is_kv = name[0] in "kv" and not name.startswith("kv_")
        count = self.num_kv_heads if is_kv else self.num_heads
        if size % count:
            raise ValueError(
                f"{self.kind.__name__}'s {name}, of size {size}, does not divide among {count} heads"
            )
        return widened((rank.kv if is_kv else rank.q for rank in self.plan), size // count)

    def _norm(self, name: str, norm: HFModule, mesh: Mesh) -> nn.Module:
        """It spans one head and serves all, has weights for each head, or spans all heads."""
        weight = next(norm.parameters())
        if weight.ndim == 1 and (len(weight) == self.head_dim or self.whole_names):
            return sum_gradients(norm, mesh)
        taken = (HeadNorms if weight.ndim > 1 else SpreadNorm)(norm)
        taken.shard_parameters(
            mesh, dict.fromkeys(dict(norm.named_parameters()), 0), self._by_head(name, len(weight))
        )
        return taken


class HeadNorms(Hosted):
    """A norm with a row of weights for each head."""

    def forward(self, x: Tensor) -> Tensor:
        return self.own_code(
            **{name: sum_gradient(each, self.holders) for name, each in self.named_parameters()}
        )(x)


class SpreadNorm(Hosted, FullWidthNorm):
    """An RMS norm across all heads, which adds up its own statistic."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        squares = x.to(torch.promote_types(x.dtype, torch.float32)).square().sum(-1, keepdim=True)
        mean = sum_statistic(
            squares / (self.holders.size * self.shards["weight"].shape[0]), self.mesh.tp
        )
        return super().forward(x, mean)

    @property
    def variance_epsilon(self) -> float:  # type: ignore[override]
        return self.attributes.get("variance_epsilon") or self.attributes["eps"]
