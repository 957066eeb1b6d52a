"""One sequence's decode step through a Llama-like layer, in the Triton kernels.

The norms, the activation and the residual sums all happen inside the four products.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ....attention.batch import BATCH, Batch
from ....parallel.communication.mesh import Mesh
from ....parallel.layers.block import BareWeights
from ....parallel.layers.watchers import has_forward_hook, has_own_forward, is_library_code
from ...compat import CACHE, HFModule
from .attention import TunedAttention
from .mlp import TunedMLP
from .norm import TunedNorm

# The layers of these families are x += attention(norm(x)); x += mlp(norm(x)), and nothing else.
_PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3")
_PLAIN_FILES = {f"transformers.models.{name}.modeling_{name}" for name in _PLAIN_FAMILIES}
_SILU = (nn.SiLU, type(ACT2FN["silu"]))


def fuse(layer: HFModule) -> None:
    """Give a decoder layer the fused `forward`, if its own code is one that we know."""
    forward = type(layer).forward
    is_known = forward.__module__ in _PLAIN_FILES and is_library_code(forward)
    if is_known and not has_own_forward(layer):
        layer.forward = FusedLayer(layer)


@dataclass(eq=False)
class FusedLayer:
    """A layer's `forward`. A call that the kernels cannot take goes to the layer's own code."""

    layer: HFModule

    def __call__(self, hidden_states: Tensor, *args: object, **kwargs: Any) -> Tensor:
        layer = self.layer
        batch = kwargs.get(BATCH)
        weights = self._bare_weights(hidden_states, batch)
        if batch is None or weights is None:
            # The class is looked up late, since FSDP2 changes it, and transformers checkpoints
            # only in the latest class's `forward`.
            return type(layer).forward(layer, hidden_states, *args, **kwargs)

        attention = layer.self_attn
        attention_weights, mlp_weights = weights
        x = hidden_states.contiguous()  # (1, 1, E)
        qkv = _project(x, layer.input_layernorm, attention_weights, gated=False)
        q, k, v = qkv.split_with_sizes(attention_weights.inputs.widths, -1)
        attended = attention.attend(q, k, v, batch, kwargs.get(CACHE), attention.layer_idx)
        x = _join(attended, attention_weights, x, attention.mesh)
        hidden = _project(x, layer.post_attention_layernorm, mlp_weights, gated=True)
        return _join(hidden, mlp_weights, x, attention.mesh)

    def _bare_weights(
        self, x: Tensor, batch: Batch | None
    ) -> tuple[BareWeights, BareWeights] | None:
        """Return the weights of the attention and the MLP, if the kernels can take this call."""
        if batch is None or not batch.uses_kernels or batch.unread_mask is not None:
            return None
        if len(x) > 1 or self.layer.training or torch.is_autocast_enabled(x.device.type):
            return None
        if not self._is_as_tuned(x.dtype):
            return None
        attention_weights = self.layer.self_attn.bare_weights()
        mlp_weights = self.layer.mlp.bare_weights()
        if attention_weights is None or mlp_weights is None:
            return None
        return attention_weights, mlp_weights

    def _is_as_tuned(self, dtype: torch.dtype) -> bool:
        """Whether nobody has replaced or hooked a part whose call the kernels would skip."""
        layer = self.layer
        if type(layer.self_attn) is not TunedAttention or type(layer.mlp) is not TunedMLP:
            return False
        if type(layer.mlp.act_fn) not in _SILU:
            return False
        norms = (layer.input_layernorm, layer.post_attention_layernorm)
        if not all(isinstance(norm.forward, TunedNorm) for norm in norms):
            return False
        for part in (*layer.children(), layer.mlp.act_fn):
            if has_forward_hook(part) or (has_own_forward(part) and part not in norms):
                return False
        weights = layer.parameters()
        return all(type(weight) is nn.Parameter and weight.dtype == dtype for weight in weights)


def _project(x: Tensor, norm: HFModule, weights: BareWeights, gated: bool) -> Tensor:
    """Normalise `x` and apply the input projections. `gated` also applies the activation."""
    from ....kernels.jit.matvec import Projection

    projection = Projection(
        weights.inputs.weight,
        weights.inputs.bias,
        norm=norm.weight,
        epsilon=norm.variance_epsilon,
        gated=gated,
    )
    return projection(x)


def _join(x: Tensor, weights: BareWeights, residual: Tensor, mesh: Mesh) -> Tensor:
    """Apply the output projection, add up the ranks' results, and add the residual."""
    from ....kernels.jit.chain import add
    from ....kernels.jit.matvec import Projection

    if mesh.tp_size == 1:
        return Projection(weights.output_weight, weights.output_bias, residual=residual)(x)
    # Inside the all-reduce, the large residual would be rounded once for each rank.
    term = Projection(weights.output_weight, weights.output_bias)(x)
    return add(residual, mesh.tp.all_reduce(term, in_place=True))
