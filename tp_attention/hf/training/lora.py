"""PEFT's LoRA on a sharded model.

PEFT builds whole factors. We then shard the one that meets the sharded side of its projection: B
on a column-parallel one, and A on a row-parallel one.
"""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ...parallel.layers.linear import ColumnParallelLinear, ParallelLinear, RowParallelLinear
from ...parallel.layers.randomness import drop_by_rank
from ...parallel.layers.replicas import call_with_parameters, sum_gradients
from ...parallel.sharding.model_state import mesh_of, state_of
from ...parallel.sharding.shards import convert
from ...plans.blocks import put_children_first
from ..compat import override
from .adapter_files import fill_adapter, read_adapter, save_adapter
from .lora_in_place import shard_factors_in_place, whole_shapes
from .lora_options import check_options, check_targets, peft


def get_peft_model(model: nn.Module, lora_config: peft.LoraConfig) -> peft.PeftModel:
    """Add a LoRA adapter to a sharded model, as `peft.get_peft_model` does to a whole one.

    Every rank must call it, and also the result's `save_pretrained`.

    Args:
        model: A sharded model that has no adapter yet.
        lora_config: PEFT's settings.

    Returns:
        PEFT's wrapper around `model`.

    Raises:
        ValueError: If an option or a target of `lora_config` cannot be sharded.
    """
    check_options(lora_config)
    check_targets(model, lora_config)
    mesh = mesh_of(model)
    with _fused_as_in_checkpoints(model):
        wrapped = call_with_parameters(whole_shapes(model), peft.get_peft_model, model, lora_config)
        for layer in _lora_layers(model):
            for factor in (*layer.lora_A.parameters(), *layer.lora_B.parameters()):
                mesh.cp_tp.broadcast(factor.detach())
    for layer in _lora_layers(model):
        if isinstance(layer.base_layer, ParallelLinear):
            _shard_factors(layer, mesh)
        else:
            shard_factors_in_place(layer, mesh)

    state = state_of(model)
    state.sharded_adapters = set(wrapped.peft_config)
    state.stored_with_adapter = set()
    override(wrapped, "save_pretrained", save_adapter)
    return wrapped.train(model.training)


def load_adapter(
    model: nn.Module, name_or_folder: str | os.PathLike, is_trainable: bool = False
) -> peft.PeftModel:
    """Load a LoRA adapter onto a sharded model, as `PeftModel.from_pretrained` does.

    Every rank must call it.

    Args:
        model: A sharded model that has no adapter yet.
        name_or_folder: An adapter's name on the hub, or a folder that PEFT or we have saved.
        is_trainable: Whether the adapter's weights require gradients.

    Returns:
        PEFT's wrapper around `model`.
    """
    with raise_on_all_ranks(mesh_of(model).cp_tp):
        config, file = read_adapter(name_or_folder)
    config.inference_mode = not is_trainable
    wrapped = get_peft_model(model, config)
    fill_adapter(wrapped, file, name_or_folder)
    return wrapped


def _lora_layers(model: nn.Module) -> list[peft.tuners.lora.LoraLayer]:
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


@contextmanager
def _fused_as_in_checkpoints(model: nn.Module) -> Iterator[None]:
    """Show PEFT each fused projection as one layer, so that the adapter fits a whole model too."""
    blocks = [block for block in model.modules() if isinstance(block, Block) and block.stored_as]
    parts_of = {block: _put_in_fused(block) for block in blocks}
    try:
        yield
        for parts in parts_of.values():  # PEFT has frozen all the others
            for part in parts.values():
                part.requires_grad_(False)
    finally:
        for block, parts in parts_of.items():
            fused = block._modules.pop(_fused_name(block))
            if type(fused) is nn.Linear:  # it was no target
                put_children_first(block, parts)
            else:
                put_children_first(block, _split_adapter(fused, parts))


def _fused_name(block: Block) -> str:
    (name,) = set(block.stored_as.values())
    return name


def _put_in_fused(block: Block) -> dict[str, nn.Linear]:
    """Replace the parts of a fused projection by a layer without weights, and return them."""
    parts = {name: getattr(block, name) for name in block.stored_as}
    for name in parts:
        delattr(block, name)
    first = next(iter(parts.values()))
    width = sum(part.out_features for part in parts.values())
    fused = nn.Linear(first.in_features, width, bias=False, device="meta")
    fused.weight = nn.Parameter(first.weight.new_empty(0))  # PEFT reads its device and dtype
    block._modules[_fused_name(block)] = fused
    return parts


def _split_adapter(
    fused: peft.tuners.lora.LoraLayer, parts: dict[str, nn.Linear]
) -> dict[str, nn.Module]:
    """Give each part of a fused projection the adapter's A, and its own rows of B."""
    whole_b = fused.lora_B["default"].weight
    rows_by_part = whole_b.split([part.out_features for part in parts.values()])
    layers = {}
    for (name, part), rows in zip(parts.items(), rows_by_part, strict=True):
        layer = copy.deepcopy(fused)
        layer.base_layer = part
        layer.out_features = part.out_features
        layer.lora_A = fused.lora_A
        b = layer.lora_B["default"]
        b.out_features = part.out_features
        b.weight = nn.Parameter(rows.detach().clone(), whole_b.requires_grad)
        layers[name] = layer
    return layers


def _shard_factors(layer: peft.tuners.lora.LoraLayer, mesh: Mesh) -> None:
    base = layer.base_layer
    is_row = isinstance(base, RowParallelLinear)
    sharded: ParallelLinear
    if is_row:
        sharded = convert(layer.lora_A["default"], RowParallelLinear)
        sharded.shard(mesh, base.shards["weight"].slices)
        replicated = layer.lora_B["default"]
    else:
        sharded = convert(layer.lora_B["default"], ColumnParallelLinear)
        sharded.shard_sections(mesh, base.shards["weight"].sections)
        sharded.gather_output = base.gather_output
        replicated = layer.lora_A["default"]
    sharded.in_block = base.in_block
    sharded.sequence_parallel = base.sequence_parallel

    if base.in_block or base.sequence_parallel:  # it sees this rank's term, or this rank's tokens
        sum_gradients(replicated, mesh)
    dropout = layer.lora_dropout["default"]
    if isinstance(dropout, nn.Dropout) and (is_row or base.sequence_parallel):
        drop_by_rank(dropout, mesh.tp)
