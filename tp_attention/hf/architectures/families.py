"""The families that get the tuned twins of their attention and MLP, as data."""

from dataclasses import dataclass
from typing import Literal

from transformers import PretrainedConfig


@dataclass(frozen=True)
class Family:
    """How a decoder differs from Llama's, for `register_family`.

    Biases, the scale of the scores and each layer's window are read from the model itself.

    Attributes:
        qk_norm: Whether `q_norm` and `k_norm` span each "head", or the "full" width of all heads.
            None if the attention has no such norms.
        window: The config's attribute with a sliding window that applies to every layer.
        softcap: The config's attribute with the softcap of the attention scores.
        fused: Whether checkpoints hold `qkv_proj` and `gate_up_proj`.
        norm_offset: The norms compute rms(x) × (offset + weight). With None they keep the model's
            own code.
        refills_cache: Whether `generate` starts over when LongRoPE turns to its long frequencies.
    """

    qk_norm: Literal["head", "full"] | None = None
    window: str | None = None
    softcap: str | None = None
    fused: bool = False
    norm_offset: float | None = None
    refills_cache: bool = False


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
_BUILT_IN = dict(FAMILIES)


def register_family(model_type: str, family: Family) -> None:
    """Give an architecture the tuned attention and MLP in place of its own code.

    A probe compares the two before such a model is used, and refuses the model if they differ.
    Every rank must call it, before it loads or shards the model.

    Args:
        model_type: The `model_type` of the architecture's config.
        family: How the architecture differs from Llama.
    """
    FAMILIES[model_type] = family


def is_built_in(config: PretrainedConfig) -> bool:
    """Whether the config is of one of our own families. Our tests prove those, and no probe."""
    model_type = config.model_type
    return model_type in _BUILT_IN and FAMILIES[model_type] == _BUILT_IN[model_type]
