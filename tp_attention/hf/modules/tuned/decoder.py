"""Put the tuned twins in the places of a sharded decoder's hosted blocks."""

from torch import nn
from transformers import PreTrainedModel

from ....parallel.layers.watchers import has_users_hook_or_patch
from ....plans.parts import has_parameters
from ....positions.rope import RotaryEmbedding, head_size
from ...architectures.families import Family
from ...architectures.plans import layers_of
from ...compat import HFModule
from .attention import TunedAttention
from .mlp import TunedMLP
from .norm import tune_norm

_ROPE_SETTINGS = ("inv_freq", "scaling", "rope_type", "config")


class NoRotary(nn.Module):
    """Stands in for the model's `rotary_emb`, whose tables the tuned attention would not read."""

    def forward(self, *args: object, **kwargs: object) -> None:
        return None

    def is_edited(self) -> bool:
        """Whether the user has tried to change RoPE through this module."""
        if any(name.endswith(_ROPE_SETTINGS) for name in vars(self)):
            return True
        return bool(self._buffers or self._parameters) or has_users_hook_or_patch(self)


def tune_decoder(decoder: PreTrainedModel, family: Family) -> set[type[nn.Module]]:
    """Tune a decoder to which its plan has been applied.

    Returns:
        The model's classes whose `forward` no longer runs.
    """
    config = decoder.config
    layers = layers_of(decoder)
    layer_types = getattr(config, "layer_types", None) or [None] * len(layers)
    ropes = {layer_type: _rope_of(decoder, layer_type) for layer_type in set(layer_types)}
    replaced = set()
    layer: HFModule
    for layer, layer_type in zip(layers, layer_types, strict=False):
        if not has_parameters(layer):  # a miniature has empty ones
            continue
        replaced.add(type(layer.self_attn.original))
        replaced.add(type(layer.mlp.original))
        layer.self_attn = TunedAttention(layer.self_attn, config, family, ropes[layer_type])
        layer.self_attn.layer_type = layer_type
        layer.mlp = TunedMLP(layer.mlp, family)
        if family.qk_norm == "head":
            tune_norm(layer.self_attn.q_norm, family)
            tune_norm(layer.self_attn.k_norm, family)

    for parent in (decoder, *layers):
        for child in parent.children():
            if has_parameters(child):
                tune_norm(child, family, parent)
    decoder.rotary_emb = NoRotary().train(decoder.training)
    return replaced


def _rope_of(decoder: PreTrainedModel, layer_type: str | None) -> RotaryEmbedding:
    """Return the RoPE that the layers of one type share.

    Most families turn all of a head whatever `partial_rotary_factor` says. The number of the
    model's own frequencies shows whether this one does.
    """
    buffers = decoder.rotary_emb._buffers
    frequencies = buffers.get(f"{layer_type}_inv_freq", buffers.get("inv_freq"))
    turns_all = frequencies is not None and 2 * len(frequencies) == head_size(decoder.config)
    return RotaryEmbedding(decoder.config, layer_type, partial=not turns_all)
