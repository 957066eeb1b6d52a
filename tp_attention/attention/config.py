"""What `GroupedQueryAttention` makes of a transformers config, beyond its sizes and RoPE."""

from dataclasses import dataclass

from transformers import PretrainedConfig

from ..positions.rope import head_size

# Where one of these is set, the model's own attention computes something that ours does not.
_REFUSED = (
    "alibi", "attention_chunk_size", "attention_k_eq_v", "attention_out_bias", "attn_output_gate",
    "attn_temperature_tuning", "clip_qkv", "kv_lora_rank", "num_kv_shared_layers", "qk_layernorm", "qk_norm",
    "qkv_bias", "rope_interleave", "use_bias", "use_bidirectional_attention", "use_qk_norm", "use_qkv_bias",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    layer_type: str | None
    scaling: float
    window: int | None
    softcap: float | None
    has_bias: bool


def read_settings(config: PretrainedConfig, layer_type: str | None) -> Settings:
    _refuse_others(config)
    types = set(getattr(config, "layer_types", None) or ())
    if layer_type is None and len(types) > 1:
        raise ValueError(
            f"this config has layers of the types {sorted(types)}; pass layer_type=config.layer_types[i]"
        )
    layer_type = layer_type or next(iter(types), None)
    if layer_type not in (None, "full_attention", "sliding_attention"):
        raise ValueError(
            f"GroupedQueryAttention has full_attention and sliding_attention, and not {layer_type}"
        )

    has_window = layer_type != "full_attention" and getattr(config, "use_sliding_window", True)
    scaling = (getattr(config, "query_pre_attn_scalar", None) or head_size(config)) ** -0.5
    return Settings(
        layer_type=layer_type,
        scaling=getattr(config, "attention_multiplier", None) or scaling,
        window=getattr(config, "sliding_window", None) if has_window else None,
        softcap=getattr(config, "attn_logit_softcapping", None),
        has_bias=bool(getattr(config, "attention_bias", False)),
    )


def _refuse_others(config: PretrainedConfig) -> None:
    found = [name for name in _REFUSED if getattr(config, name, None)]
    if getattr(config, "is_causal", True) is False:
        found.append("is_causal")
    if not all(getattr(config, "no_rope_layers", None) or ()):  # a 0 marks a layer without RoPE
        found.append("no_rope_layers")
    if found:
        raise ValueError(
            f"GroupedQueryAttention cannot honour the config's {found[0]}={getattr(config, found[0])}; remove it, or "
            "shard the model's own attention with tpa.parallelize"
        )
