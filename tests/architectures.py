"""A small model of any causal LM in transformers, made from its default config."""

import copy

import torch
import transformers

import tp_attention as tpa
from tests.models import VOCABULARY

LAYERS = 4


def small_config(model_type, heads=(10, 2), **changes):
    default = transformers.AutoConfig.for_model(model_type)
    if hasattr(default, "text_config"):
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        text = small_config(
            changes.pop("text_type", default.text_config.model_type), heads, **changes
        )
        more = (
            {"vision_config": default.vision_config.to_dict() | vision}
            if getattr(default, "vision_config", None)
            else {}
        )
        return type(default)(text_config=text.to_dict(), **more)
    given = default.to_dict()
    sizes = {
        "hidden_size": 8 * heads[0],
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
    }
    sizes |= {
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 64,
        "head_dim": 8,
    }
    sizes |= {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        "first_k_dense_replace": 1,
    }
    sizes |= dict.fromkeys(
        ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 6
    )
    sizes |= {
        "num_experts_per_tok": 2,
        "moe_k": 2,
        "moe_topk": 2,
        "n_group": 2,
        "topk_group": 1,
        "n_shared_experts": 1,
    }
    if given.get("kv_lora_rank"):
        sizes |= {
            "kv_lora_rank": 12,
            "q_lora_rank": given.get("q_lora_rank") and 20,
            "num_key_value_heads": heads[0],
        }
        sizes |= {
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 6,
            "qk_head_dim": 10,
            "v_head_dim": 8,
            "head_dim": 4,
        }
    for key, value in given.items():
        if "intermediate_size" in key and value != 0 and not isinstance(value, list):
            sizes[key] = 40
        elif isinstance(value, list) and len(value) == given.get("num_hidden_layers"):
            sizes[key] = [heads[0]] * LAYERS if "heads" in key else value[: LAYERS - 1] + value[-1:]
    if given.get("per_layer_config"):  # Gemma 4's last layer has wider heads
        sizes["per_layer_config"] = {str(LAYERS - 1): {"head_dim": 16}}
        sizes |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    if given.get("sliding_window"):
        sizes["sliding_window"] = 6
    ropes = given.get("rope_parameters") or {}
    for rope in (each for each in (ropes, *ropes.values()) if isinstance(each, dict)):
        rope.update({key: 0.5 for key in ["partial_rotary_factor"] if rope.get(key, 1) < 1})
        rope.update({key: 16 for key in ["original_max_position_embeddings"] if key in rope})
    sizes |= {"partial_rotary_factor": 0.5} if (given.get("partial_rotary_factor") or 1) < 1 else {}
    return type(default).from_dict(
        given | {key: value for key, value in sizes.items() if key in given} | changes
    )


def small_model(config, kind=transformers.AutoModelForCausalLM, **options):
    """With weights, biases and routers' corrections that matter."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager", dtype=torch.float32, **options)
    for x in {
        x.data_ptr(): x for x in model.state_dict().values() if x.is_floating_point()
    }.values():
        x += torch.randn_like(x) * (0.1 if x.ndim > 1 else 0.2)
    return model.eval()


def small_pair(
    mesh, model_type, sequence_parallel=False, kind=transformers.AutoModelForCausalLM, **changes
):
    """A sharded model and transformers' own."""
    reference = small_model(
        small_config(model_type, **changes), kind, experts_implementation="eager"
    )
    return tpa.parallelize(copy.deepcopy(reference), mesh, sequence_parallel), reference
