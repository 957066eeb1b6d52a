"""What we have to be told of an architecture, as data.

Most architectures need no entry: `plans.py` reads their roles from the `base_model_tp_plan` in
their config. An entry is for one that has no such plan, or whose plan leaves something open.
"""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PretrainedConfig

from ...plans.roles import AttentionParallel, MLPParallel, Plan, Replicated, VocabParallel
from .roles import DeltaNetParallel, ExpertsParallel


def _no_roles(config: PretrainedConfig) -> Plan:
    return {}


@dataclass(frozen=True)
class Architecture:
    """How a decoder is laid out. The probe proves it before any such model is used.

    Attributes:
        layers: The name of the base model's list of decoder layers.
        roles: Gives a plan, with paths from the base model. It wins over `base_model_tp_plan`.
        logit_factor: The setting by which the model multiplies its head's output, if its config's
            class has that setting. The next two are applied after it, on the same condition.
        logit_divisor: The setting by which the model divides the logits.
        logit_softcap: The setting with the softcap of the logits.
        other_layer_types: The layer types beside attention for which `roles` has a role.
        is_in_place: Whether it is sharded in place although it looks like Llama, because its layers
            do not hand on the arguments that our attention needs.
    """

    layers: str = "layers"
    roles: Callable[[PretrainedConfig], Plan] = _no_roles
    logit_factor: str | None = "logit_scale"
    logit_divisor: str | None = "logits_scaling"
    logit_softcap: str | None = "final_logit_softcapping"
    other_layer_types: tuple[str, ...] = ()
    is_in_place: bool = False


def _gpt_neox(config: PretrainedConfig) -> Plan:
    return {
        "layers.*.attention": AttentionParallel(
            config.num_attention_heads, qkv="query_key_value", interleaved=True, out="dense"
        ),
        "layers.*.mlp": MLPParallel(up="dense_h_to_4h", down="dense_4h_to_h"),
    }


def _persimmon(config: PretrainedConfig) -> Plan:
    return {
        "layers.*.self_attn": AttentionParallel(
            config.num_attention_heads,
            qkv="query_key_value",
            interleaved=True,
            out="dense",
            shared=["q_layernorm", "k_layernorm"],
        ),
        "layers.*.mlp": MLPParallel(up="dense_h_to_4h", down="dense_4h_to_h"),
    }


def _delta_nets(config: PretrainedConfig) -> Plan:
    return {
        "layers.*.linear_attn": DeltaNetParallel(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            is_interleaved=config.model_type == "qwen3_next",
        )
    }


def _gemma4(config: PretrainedConfig) -> Plan:
    return {
        "embed_tokens_per_layer": VocabParallel(),
        "per_layer_model_projection": Replicated(),
        "layers.*.per_layer_input_gate": Replicated(),
        "layers.*.per_layer_projection": Replicated(),
        "layers.*.router": Replicated(),
        "layers.*.experts": ExpertsParallel(experts="", shared={}, whole=()),
    }


_QWEN_HYBRID = Architecture(roles=_delta_nets, other_layer_types=("linear_attention",))

ARCHITECTURES = {
    "gemma4_text": Architecture(roles=_gemma4),
    "gpt_neox": Architecture(roles=_gpt_neox),
    "hyperclovax": Architecture(logit_factor="logits_scaling", logit_divisor=None),
    "minicpm3": Architecture(logit_divisor=None),  # it divides before its head
    "nemotron": Architecture(is_in_place=True),
    "persimmon": Architecture(roles=_persimmon),
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_next": _QWEN_HYBRID,
    "stablelm": Architecture(is_in_place=True),
}

# What a block is taken for where its model's `base_model_tp_plan` leaves it out, as many do for
# shared experts. These are Llama's names, in the styles of that plan.
USUAL_ATTENTION = {
    "q_proj": "colwise",
    "k_proj": "colwise",
    "v_proj": "colwise",
    "o_proj": "rowwise",
}
USUAL_MLP = {
    "gate_proj": "colwise",
    "up_proj": "colwise",
    "gate_up_proj": "colwise",
    "down_proj": "rowwise",
}


def architecture_of(config: PretrainedConfig) -> Architecture:
    """Return the entry for a config's `model_type`, or the defaults."""
    return ARCHITECTURES.get(config.model_type) or _DEFAULT


_DEFAULT = Architecture()
