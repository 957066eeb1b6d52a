"""The plan for torch's own attention and transformer layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.watchers import has_own_forward
from ...parallel.sharding.heads import plan_heads
from ..parts import check_projections, has_parameters, is_elementwise
from ..roles import MLPParallel, Role
from .mixins import mix_in
from .multihead import ShardedMultiheadAttention

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


@dataclass(frozen=True)
class MultiheadParallel(Role):
    """An `nn.MultiheadAttention`, of which each rank keeps some heads."""

    def check(self, path: str, module: nn.Module) -> None:
        check_projections(path, module, ["out_proj"])


class _UnfusedEncoderLayer(nn.Module):
    """What we add to an encoder layer, whose fused path would take shards for whole weights."""

    def forward(self, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not src.is_nested:
            return super().forward(src, *args, **kwargs)
        # In inference, `nn.TransformerEncoder` drops the padding and puts zeros there afterwards.
        lengths = [len(row) for row in src.unbind()]
        padded = src.to_padded_tensor(0.0)
        columns = torch.arange(padded.shape[1], device=src.device)
        kwargs["src_key_padding_mask"] = (
            columns >= torch.tensor(lengths, device=src.device)[:, None]
        )
        out = super().forward(padded, *args, **kwargs)
        rows = [row[:length] for row, length in zip(out, lengths, strict=True)]
        return torch.nested.as_nested_tensor(rows)


def torch_role(module: nn.Module) -> Role | None:
    """Return the role of one of torch's modules. Any whose code has been changed has none."""
    if isinstance(module, nn.MultiheadAttention):
        has_only_its_projection = list(module._modules) == ["out_proj"]
        if _runs_code_of(nn.MultiheadAttention, module, "forward") and has_only_its_projection:
            return MultiheadParallel()
    for kind in _LAYERS:
        if isinstance(module, kind) and _runs_code_of(kind, module, "forward", "_ff_block"):
            activation = module.activation
            is_learned = isinstance(activation, nn.Module) and has_parameters(activation)
            if not is_learned and is_elementwise(activation):
                return MLPParallel(up="linear1", down="linear2")
    return None


def shard_multihead(module: nn.MultiheadAttention, role: Role, mesh: Mesh) -> nn.Module:
    """Keep this rank's heads, in place."""
    plan_heads(module.num_heads, module.num_heads, mesh.tp_size)
    mix_in(module, ShardedMultiheadAttention, beneath=True).shard(mesh)
    return module


def leave_fused_path(layer: nn.TransformerEncoderLayer) -> None:
    """Have a layer call its modules in inference too."""
    layer.activation_relu_or_gelu = 0  # by which torch asks whether its kernel fits
    mix_in(layer, _UnfusedEncoderLayer)


def _runs_code_of(kind: type[nn.Module], module: nn.Module, *methods: str) -> bool:
    is_inherited = all(getattr(type(module), name) is getattr(kind, name) for name in methods)
    return is_inherited and not has_own_forward(module)
