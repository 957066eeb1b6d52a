"""What `GroupedQueryAttention` makes of a transformers config, beyond its sizes and RoPE."""

from dataclasses import dataclass

from transformers import PretrainedConfig

from ..positions.rope import head_size

# Where one of these is set, the model's own attention computes something that ours does not.
_UNSUPPORTED = (
    "alibi",
    "attention_chunk_size",
    "attention_k_eq_v",
    "attention_out_bias",
    "attn_output_gate",
    "attn_temperature_tuning",
    "clip_qkv",
    "kv_lora_rank",
    "num_kv_shared_layers",
    "qk_layernorm",
    "qk_norm",
    "qkv_bias",
    "rope_interleave",
    "use_bias",
    "use_bidirectional_attention",
    "use_qk_norm",
    "use_qkv_bias",
)


@dataclass(frozen=True)
class Settings:
    """One layer's settings, under the same names whichever family the config is of."""

    layer_type: str | None
    scaling: float  # the factor of the scores
    window: int | None
    softcap: float | None
    has_bias: bool  # whether the four projections have biases


def read_settings(config: PretrainedConfig, layer_type: str | None) -> Settings:
    """Read the settings of a layer of that type, and refuse those that we cannot honour."""
    _refuse_unsupported(config)
    layer_type = _resolve_layer_type(config, layer_type)

    scaling = getattr(config, "attention_multiplier", None)
    if not scaling:
        size = getattr(config, "query_pre_attn_scalar", None) or head_size(config)
        scaling = size**-0.5
    window = None
    if layer_type != "full_attention" and getattr(config, "use_sliding_window", True):
        window = getattr(config, "sliding_window", None)
    return Settings(
        layer_type=layer_type,
        scaling=scaling,
        window=window,
        softcap=getattr(config, "attn_logit_softcapping", None),
        has_bias=bool(getattr(config, "attention_bias", False)),
    )


def _resolve_layer_type(config: PretrainedConfig, layer_type: str | None) -> str | None:
    """Return the type that the user gave, or else the one that all the config's layers have."""
    types = sorted(set(getattr(config, "layer_types", None) or ()))
    if layer_type is None and len(types) > 1:
        raise ValueError(
            f"this config has layers of the types {types}; pass layer_type=config.layer_types[i]"
        )
    if not layer_type:
        layer_type = types[0] if types else None
    if layer_type not in (None, "full_attention", "sliding_attention"):
        raise ValueError(
            f"GroupedQueryAttention has full_attention and sliding_attention, and not {layer_type}"
        )
    return layer_type


def _refuse_unsupported(config: PretrainedConfig) -> None:
    found = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    if getattr(config, "is_causal", True) is False:
        found.append("is_causal")
    if not all(getattr(config, "no_rope_layers", None) or ()):  # a 0 marks a layer without RoPE
        found.append("no_rope_layers")
    if found:
        name = found[0]
        raise ValueError(
            f"GroupedQueryAttention cannot honour the config's {name}={getattr(config, name)}; "
            "remove it, or shard the model's own attention with tpa.parallelize"
        )
