"""Take the bare weights of a model whose code we know in full, for a prepared decode step."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from ....inference.steps.decoder import BareDecoder, BareLayer, Norm
from ....parallel.layers.watchers import has_forward_hook, has_users_patch, is_library_code
from ....parallel.sharding.model_state import mesh_of
from ....positions.rope import RotaryEmbedding
from ...architectures.plans import layers_of
from ...compat import HFModule
from ..vocabulary import Head
from .attention import TunedAttention
from .mlp import TunedMLP

# These families do what `BareDecoder` describes, and nothing else.
_PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3")
_PLAIN_FILES = {f"transformers.models.{name}.modeling_{name}" for name in _PLAIN_FAMILIES}
_SILU = (nn.SiLU, type(ACT2FN["silu"]))


def bare_decoder(model: PreTrainedModel) -> BareDecoder | None:
    """Return the model's bare weights, or None if a step has to call its modules."""
    decoder = model.base_model
    if not _is_known(model) or not _is_known(decoder) or type(model.lm_head) is not Head:
        return None
    if not all(map(_is_untouched, model.modules())) or not _is_known(decoder.norm):
        return None
    dtype = model.lm_head.weight.dtype
    if any(type(each) is not nn.Parameter or each.dtype != dtype for each in model.parameters()):
        return None

    layers = []
    for layer in layers_of(decoder)[: model.config.num_hidden_layers]:
        with torch.no_grad():
            bare = _bare_layer(layer)
        if bare is None:
            return None
        layers.append(bare)
    return BareDecoder(
        embedding=decoder.embed_tokens,
        layers=layers,
        norm=_norm(decoder.norm),
        head=model.lm_head,
        group=mesh_of(model).tp,
    )


def _bare_layer(layer: HFModule) -> BareLayer | None:
    if not _is_known(layer):
        return None
    attention = layer.self_attn
    mlp = layer.mlp
    if type(attention) is not TunedAttention or type(attention.rope) is not RotaryEmbedding:
        return None
    if type(mlp) is not TunedMLP or type(mlp.act_fn) not in _SILU:
        return None
    head_norms = [attention.q_norm, attention.k_norm] if attention.qk_norm else []
    if not all(
        map(_is_known, [layer.input_layernorm, layer.post_attention_layernorm, *head_norms])
    ):
        return None
    attention_weights = attention.bare_weights()
    mlp_weights = mlp.bare_weights()
    if attention_weights is None or mlp_weights is None:
        return None
    return BareLayer(
        index=attention.layer_idx,
        attention=attention,
        rope=attention.rope,
        attention_norm=_norm(layer.input_layernorm),
        attention_weights=attention_weights,
        head_norms=(_norm(attention.q_norm), _norm(attention.k_norm)) if head_norms else None,
        mlp_norm=_norm(layer.post_attention_layernorm),
        mlp_weights=mlp_weights,
    )


def _is_known(module: nn.Module) -> bool:
    return type(module).forward.__module__ in _PLAIN_FILES


def _is_untouched(module: nn.Module) -> bool:
    """Whether it runs as the libraries wrote it, for inference."""
    is_watched = has_forward_hook(module) or has_users_patch(module)
    return not (module.training or is_watched) and is_library_code(type(module).forward)


def _norm(module: HFModule) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)
