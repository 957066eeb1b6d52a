"""The model families that have the tuned attention and MLP, as data. Any other runs its own code (`hosted/`)."""

from dataclasses import dataclass
from typing import Literal

from transformers import PretrainedConfig


@dataclass(frozen=True)
class Family:
    """How a decoder differs from Llama's. Biases, the score scale and per-layer windows are read off the model."""

    qk_norm: Literal["head", "full"] | None = (
        None  # `q_norm` and `k_norm` span each head, or all heads together
    )
    window: str | None = (
        None  # the config attribute with a sliding window that applies to every layer
    )
    softcap: str | None = None  # the config attribute with the softcap of the attention scores
    fused: bool = False  # checkpoints hold `qkv_proj` and `gate_up_proj`
    norm_offset: float | None = (
        None  # norms are rms(x) × (offset + weight); None: leave the model's own code in place
    )
    refills_cache: bool = (
        False  # `generate` starts over when LongRoPE changes to its long frequencies
    )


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
_LISTED = dict(FAMILIES)


def register_family(model_type: str, family: Family) -> None:
    """Give models whose `config.model_type` is `model_type` the tuned attention and MLP, in place of their own code.

    A probe compares the two before such a model is used, and refuses it if they differ.
    """
    FAMILIES[model_type] = family


def is_listed(config: PretrainedConfig) -> bool:
    """Whether our tests are its proof."""
    return (
        config.model_type in _LISTED and FAMILIES[config.model_type] == _LISTED[config.model_type]
    )


class Unsupported(ValueError):
    reason: str


def unsupported(config: PretrainedConfig, reason: object) -> Unsupported:
    registered = " as registered" * (config.model_type in FAMILIES and not is_listed(config))
    error = Unsupported(
        f"the architecture {config.model_type!r} is not supported{registered}: {reason}"
    )
    error.reason = str(reason)
    return error


def check_config(config: PretrainedConfig) -> None:
    """Refuse what a config alone shows that we cannot honour."""
    if getattr(config, "quantization_config", None):
        raise ValueError(
            "a quantised model (quantization_config) cannot be sharded; use tpa.from_pretrained"
        )
    check_is_causal(config)
    if unknown := set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }:
        is_recurrent = any(
            word in name for name in unknown for word in ("linear", "mamba", "hybrid")
        )
        kind = "state-space or linear-attention layers" if is_recurrent else "layers"
        raise unsupported(config, f"it has {kind} of the types {sorted(unknown)}")


def check_is_causal(config: PretrainedConfig) -> None:
    if (
        getattr(config, "use_bidirectional_attention", False)
        or getattr(config, "is_causal", True) is False
    ):
        raise ValueError(
            "bidirectional attention (use_bidirectional_attention, is_causal=False) is not supported"
        )
