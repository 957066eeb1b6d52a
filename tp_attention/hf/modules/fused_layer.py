"""A decode step of one sequence through a Llama-like layer, with the norms, activation and sums inside the products."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...attention.batch import BATCH
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.watchers import is_library_code
from ..compat import CACHE
from .tuned import DecoderAttention, GatedMLP, HFModule, QuickNorm

# The layers that are x += attention(norm(x)); x += mlp(norm(x)), and nothing else.
_KNOWN = {
    f"transformers.models.{name}.modeling_{name}"
    for name in ("llama", "mistral", "qwen2", "qwen3", "phi3")
}
_SILU = nn.SiLU, type(ACT2FN["silu"])


def fuse(layer: HFModule) -> None:
    forward = type(layer).forward
    if forward.__module__ in _KNOWN and is_library_code(forward) and "forward" not in vars(layer):
        layer.forward = FusedLayer(layer)


@dataclass(eq=False)
class FusedLayer:
    """A layer's `forward`. Whatever the kernels cannot stand in for goes to the `original`."""

    layer: HFModule

    def original(self, *args: object, **kwargs: object) -> Tensor:
        # Looked up late: FSDP2 changes the class, and transformers checkpoints only in the latest one's `forward`.
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def __call__(self, hidden_states: Tensor, *args: object, **kwargs: HFModule) -> Tensor:
        x, batch, attention, mlp = (
            hidden_states,
            kwargs.get(BATCH),
            self.layer.self_attn,
            self.layer.mlp,
        )
        if not (
            batch and batch.uses_kernels and self._fits(x) and (first := attention.bare_weights())
        ):
            return self.original(x, *args, **kwargs)
        if batch.unread_mask is not None or not (second := mlp.bare_weights()):
            return self.original(x, *args, **kwargs)

        ((weight, bias, widths), output), x = first, x.contiguous()
        q, k, v = _project(x, self.layer.input_layernorm, weight, bias, False).split_with_sizes(
            widths, -1
        )
        out = attention.attend(q, k, v, batch, kwargs.get(CACHE), attention.layer_idx)
        x = _join(out, output, x, attention.mesh)
        (weight, bias, _), output = second
        return _join(
            _project(x, self.layer.post_attention_layernorm, weight, bias, True),
            output,
            x,
            mlp.mesh,
        )

    def _fits(self, x: Tensor) -> bool:
        layer = self.layer
        if len(x) > 1 or layer.training or torch.is_autocast_enabled(x.device.type):
            return False
        if (type(layer.self_attn), type(layer.mlp)) != (DecoderAttention, GatedMLP):
            return False
        norms, parts = (
            (layer.input_layernorm, layer.post_attention_layernorm),
            [*layer.children(), layer.mlp.act_fn],
        )
        return (
            type(layer.mlp.act_fn) in _SILU
            and all(isinstance(norm.forward, QuickNorm) for norm in norms)
            and all(part in norms or "forward" not in vars(part) for part in parts)
            and not any(part._forward_hooks or part._forward_pre_hooks for part in parts)
            and all(
                type(weight) is nn.Parameter and weight.dtype == x.dtype
                for weight in layer.parameters()
            )
        )


def _project(x: Tensor, norm: HFModule, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    from ...kernels.jit.matvec import Projection

    return Projection(weight, bias, norm=norm.weight, epsilon=norm.variance_epsilon, gated=gated)(x)


def _join(x: Tensor, output: tuple[Tensor, Tensor | None], residual: Tensor, mesh: Mesh) -> Tensor:
    from ...kernels.jit.chain import add
    from ...kernels.jit.matvec import Projection

    if mesh.tp_size == 1:
        return Projection(*output, residual=residual)(x)
    # Inside the all-reduce, the large residual would be rounded once for each rank.
    return add(residual, mesh.tp.all_reduce(Projection(*output)(x), in_place=True))
