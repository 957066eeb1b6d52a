"""The model families that can be sharded, as data."""

from dataclasses import dataclass
from typing import Literal

from transformers import PretrainedConfig


@dataclass(frozen=True)
class Family:
    """How a decoder differs from Llama's. Biases, the score scale and per-layer windows are read off the model."""

    qk_norm: Literal["head", "full"] | None = None  # `q_norm` and `k_norm` span each head, or all heads together
    window: str | None = None  # the config attribute with a sliding window that applies to every layer
    softcap: str | None = None  # the config attribute with the softcap of the attention scores
    fused: bool = False  # checkpoints hold `qkv_proj` and `gate_up_proj`
    norm_offset: float | None = None  # norms are rms(x) × (offset + weight); None: leave the model's own code in place
    refills_cache: bool = False  # `generate` starts over when LongRoPE changes to its long frequencies


FAMILIES = {
    "llama": Family(norm_offset=0),
    "mistral": Family(window="sliding_window", norm_offset=0),
    "qwen2": Family(norm_offset=0),
    "qwen3": Family(qk_norm="head", norm_offset=0),
    "gemma2": Family(softcap="attn_logit_softcapping", norm_offset=1),
    "gemma3_text": Family(qk_norm="head", norm_offset=1),
    "phi3": Family(window="sliding_window", fused=True, norm_offset=0, refills_cache=True),
    "olmo2": Family(qk_norm="full", norm_offset=0),
    "granite": Family(norm_offset=0),
}


def register_family(model_type: str, family: Family) -> None:
    """Let models whose `config.model_type` is `model_type` be sharded. Check the result with `tp-attention verify`."""
    FAMILIES[model_type] = family


def family_of(config: PretrainedConfig) -> Family:
    """The family of a config that we can honour in full."""
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"the architecture {config.model_type!r} is not supported; the known ones are {', '.join(FAMILIES)}, "
            "and tpa.register_family adds others"
        )
    if getattr(config, "quantization_config", None):
        raise ValueError("quantised checkpoints (quantization_config) cannot be sharded; use the unquantised weights")
    if getattr(config, "use_bidirectional_attention", False) or getattr(config, "is_causal", True) is False:
        raise ValueError("bidirectional attention (use_bidirectional_attention, is_causal=False) is not supported")
    if unknown := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"the layer types {sorted(unknown)} are not supported")
    return FAMILIES[config.model_type]
