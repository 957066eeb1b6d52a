"""LoRA's factors on the layers of a model that is sharded in place."""

from functools import partial

import torch
from torch import Tensor, nn

from ...parallel.communication.collectives import sum_gradient
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.replicas import Substitutes, call_with_parameters
from ...plans.in_place.columns import Columns
from ...plans.in_place.multihead import ShardedMultiheadAttention
from ...plans.in_place.projections import Column, Entrance, Row, shard_column, shard_row
from ...plans.parts import is_transposed
from .lora_options import peft


def whole_shapes(model: nn.Module) -> Substitutes:
    """Return stand-ins for the weights from whose shapes PEFT takes the sizes of its factors."""
    stand_ins: dict[tuple[nn.Module, str], Tensor] = {}
    for layer in model.modules():
        if isinstance(layer, Column | Row) and is_transposed(layer):
            shape = layer.shards["weight"].shape
            stand_ins[layer, "weight"] = layer.weight.new_empty(()).expand(shape)
    return stand_ins


def shard_factors_in_place(layer: peft.tuners.lora.LoraLayer, mesh: Mesh) -> None:
    """Shard the factor that meets the sharded side. It makes its own collective, as those do."""
    base = layer.base_layer
    if isinstance(base, Column):
        shard_column(layer.lora_B["default"], mesh, base.columns, Entrance())
    elif isinstance(base, Row):
        shard_row(layer.lora_A["default"], mesh, base.shards["weight"].slices, Entrance())
    elif isinstance(base, ShardedMultiheadAttention):
        columns = Columns(base.shards["in_proj_weight"].sections)
        shard_column(layer.lora_B["default"], mesh, columns, Entrance())
        layer.forward = partial(_attend_with_adapter, layer)


def _attend_with_adapter(
    layer: peft.tuners.lora.LoraLayer, *args: object, **kwargs: object
) -> object:
    """As PEFT does for `nn.MultiheadAttention`, add the factors' products to its weights."""
    attention = layer.base_layer
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if layer.disable_adapters or layer.merged:
        return attention(*args, **kwargs)
    out = attention.output_layer
    substitutes = {
        (attention, "in_proj_weight"): _merged(attention.in_proj_weight, layer, attention.mesh),
        (out, "weight"): _merged(out.weight, attention.out_proj, attention.mesh),
    }
    return call_with_parameters(substitutes, attention, *args, **kwargs)


def _merged(weight: Tensor, layer: peft.tuners.lora.LoraLayer, mesh: Mesh) -> Tensor:
    factors = []
    for factor in (layer.lora_B["default"], layer.lora_A["default"]):
        is_whole = not isinstance(factor, Column | Row)
        factors.append(sum_gradient(factor.weight, mesh.tp) if is_whole else factor.weight)
    return weight + (torch.matmul(*factors) * layer.scaling["default"]).to(weight.dtype)
