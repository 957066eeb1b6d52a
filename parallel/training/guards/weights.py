"""Before training begins, refuse shards that other code has overwritten as if they were whole weights."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...sharding.shards import Sharded
from .repeats import are_alike, opening_of
from .wrappers import ADVICE, check_replicas


def check_weights(modules: Iterable[nn.Module]) -> None:
    """Every rank of a TP group must call it, with the same modules in the same order."""
    places = [
        (layer, name)
        for layer in modules
        if isinstance(layer, Sharded) and not layer.mesh.cp_tp.is_local
        for name in layer.shards
    ]
    if not places:
        return
    mesh, own = places[0][0].mesh, []
    for layer, name in places:
        if isinstance(parameter := getattr(layer, name), DTensor):
            check_replicas("fully_shard", parameter.device_mesh.get_group(-1), mesh)
        opening = opening_of(parameter)
        own.append((opening, layer.origin.has_changed(name, opening)))
    ranks = mesh.tp.gather_objects([(opening.numpy(), has_changed) for opening, has_changed in own])

    for (layer, name), first, last in zip(places, ranks[0], ranks[-1], strict=True):
        if layer.shards[name].is_whole or not are_alike(
            torch.from_numpy(first[0]), torch.from_numpy(last[0])
        ):
            continue
        if first[1] or last[1]:
            raise ValueError(
                f"the ranks' shards of the {name} of {type(layer).__name__}({layer.extra_repr()}) repeat each other. "
                "If you initialised them after sharding, do that before tpa.parallelize, or layer by layer through "
                f"model.apply. If a wrapper broadcast them: {ADVICE}"
            )
        layer.origin.may_repeat.add(name)


def note_origins(model: nn.Module) -> None:
    """Say that the shards of `model` were just read from whole weights."""
    for layer in model.modules():
        if isinstance(layer, Sharded):
            layer.note_origin()
