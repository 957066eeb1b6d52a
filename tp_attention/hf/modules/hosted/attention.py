"""A model's own attention code makes q, k and v for this rank's heads, and we cache and attend.

We come in as one of transformers' attention functions. What that function needs to know of the
pass reaches it as its `attention_mask`, which transformers hands on without looking at it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, Cache, PretrainedConfig

from ....attention.batch import BATCH, Batch
from ....attention.causal import CausalBlock
from ....attention.core.parts import ScoreSettings
from ....plans.attention import PlannedAttention
from ....plans.sizes import ConfigOverride
from ...architectures.plans import settings_at
from ...compat import CACHE
from ..blocks import DecoderBlock, refuse_other_mask
from .rotary import LengthDependentRope

_IMPLEMENTATION = "tp_attention"


@dataclass
class PassthroughCache:
    """What the model's code gets for a cache. It hands K and V straight back, and remembers them.

    It has none of a cache's other methods, so code that relies on one fails in the probe.
    """

    given: tuple[Tensor, ...] = ()

    def update(self, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.given = (k, v)
        return k, v


@dataclass
class AttentionCall:
    """One call of a hosted attention, on its way through the model's own code."""

    attention: "HostedAttention"
    batch: Batch
    cache: Cache | None
    passthrough: PassthroughCache


class HostedAttention(DecoderBlock, PlannedAttention, CausalBlock):
    """A decoder's attention. `follow_config` must be called before it runs."""

    rope: LengthDependentRope | None  # of any other kind, the model's code applies RoPE

    def follow_config(
        self, config: PretrainedConfig, layer_idx: int, rope: LengthDependentRope | None
    ) -> None:
        """Take the settings of layer `layer_idx`, and have the model's code call our attention."""
        self.config = config
        self.layer_idx = layer_idx  # in a store of ours, which counts only layers with K and V
        self.foreign_idx = layer_idx  # in one of transformers' caches
        self.reuses_kv = getattr(self.original, "is_kv_shared_layer", False)
        self.rope = rope
        self.layer_settings = settings_at(config, layer_idx)
        self.layer_type = self.layer_settings.get("layer_types")
        if self.layer_type in (None, "sliding_attention"):
            self.window = getattr(config, "sliding_window", None)
        # The model's code passes the softcap in each call. The decode kernel's trial reads this.
        self.softcap = getattr(config, "attn_logit_softcapping", None)
        self.original.config = ConfigOverride(
            config,
            _attn_implementation=_IMPLEMENTATION,
            num_heads=len(self.heads.q),
            num_attention_heads=len(self.heads.q),
            num_key_value_heads=len(self.heads.kv),
        )

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: Any) -> tuple[Tensor, None]:
        batch = kwargs.pop(BATCH, None)
        if batch is None:
            raise ValueError(
                f"the layer around {type(self.original).__name__} does not hand its keyword "
                "arguments on"
            )
        refuse_other_mask(batch, kwargs)
        batch = batch.for_layer(self.layer_type)

        cache_key = _key_of_cache(kwargs)
        call = AttentionCall(self, batch, kwargs.get(cache_key), PassthroughCache())
        kwargs[cache_key] = call.passthrough
        kwargs["attention_mask"] = call
        sees_part_of_text = batch.placement or batch.context_split
        if self.rope and sees_part_of_text and kwargs.get("position_embeddings") is not None:
            make_tables = partial(self.rope.tables, hidden_states, batch)
            kwargs["position_embeddings"] = batch.once(self.rope, make_tables)

        x, results = self.enter(hidden_states, self.names_to_project_early(), batch.length)
        with self.projected(x, results):
            return self.original_forward(x, *args, **kwargs)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, settings: ScoreSettings
    ) -> Tensor:
        """Cache K and V, and attend. q and the result are (B, H, Q, D), k and v (B, KV, Q, D)."""
        if not k.shape[3] == v.shape[3] == self.head_dim:
            raise ValueError(
                f"{type(self.original).__name__} has keys of size {k.shape[3]} and values of size "
                f"{v.shape[3]}"
            )
        index = self.layer_idx if call.batch.placement else self.foreign_idx
        return self.attend_heads(q, k, v, call.batch, call.cache, index, settings)

    def fingerprint(self) -> list:
        rope = getattr(self.config, "rope_parameters", None)
        sizes = [self.num_heads, self.num_kv_heads, self.head_dim]
        return [*sizes, self.window, rope, self.layer_settings]

    def why_no_replay(self) -> str | None:
        if self.rope is None:
            return None
        return f"has {self.rope.rope_type} RoPE, which reads the length on the host"


def _key_of_cache(kwargs: dict[str, object]) -> str:
    for key, value in kwargs.items():
        if isinstance(value, Cache):
            return key
    return CACHE


def _attention_function(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    **_: object,
) -> tuple[Tensor, None]:
    """Return the output as (B, Q, H, D), and no attention weights, as transformers expects."""
    if not isinstance(attention_mask, AttentionCall):
        raise ValueError(f"{type(module).__name__} makes a mask of its own")
    call = attention_mask
    if scaling is None:
        scaling = q.shape[3] ** -0.5
    settings = ScoreSettings(scaling, softcap, dropout, s_aux)
    # Under autocast, RoPE's tables have widened q and k.
    out = call.attention.attend(q.to(v.dtype), k.to(v.dtype), v, call, settings)
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attention_function)
