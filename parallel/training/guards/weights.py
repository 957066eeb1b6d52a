"""Before training begins, refuse shards that other code has overwritten as if they were whole."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...sharding.shards import Sharded
from .repeats import are_alike, opening_of
from .wrappers import ADVICE, check_replicas


def check_weights(modules: Iterable[nn.Module]) -> None:
    """Raise a ValueError if the first and the last rank's shards have come to repeat each other.

    Every rank of a TP group must call it, with the same modules in the same order.
    """
    layers = [layer for layer in modules if isinstance(layer, Sharded)]
    check_places([(layer, name) for layer in layers for name in layer.shards])


def check_places(places: Iterable[tuple[Sharded, str]]) -> None:
    """Do what `check_weights` does for some parameters, each given by its layer and name."""
    sharded = [(layer, name) for layer, name in places if not layer.mesh.cp_tp.is_local]
    if not sharded:
        return
    first_layer, _ = sharded[0]
    mesh = first_layer.mesh

    own = []
    for layer, name in sharded:
        parameter = getattr(layer, name)
        if isinstance(parameter, DTensor):
            check_replicas("fully_shard", parameter.device_mesh.get_group(-1), mesh)
        opening = opening_of(parameter)
        own.append((opening.numpy(), layer.origin.has_changed(name, opening)))
    by_rank = mesh.tp.gather_objects(own)

    for index, (layer, name) in enumerate(sharded):
        if layer.shards[name].is_whole:
            continue
        first_opening, first_has_changed = by_rank[0][index]
        last_opening, last_has_changed = by_rank[-1][index]
        if not are_alike(torch.from_numpy(first_opening), torch.from_numpy(last_opening)):
            continue
        if first_has_changed or last_has_changed:
            raise ValueError(
                f"the ranks' shards of the {name} of {type(layer).__name__}({layer.extra_repr()}) "
                "repeat each other. If you initialised them after sharding, do that before "
                "tpa.parallelize, or layer by layer through model.apply. "
                f"If a wrapper broadcast them: {ADVICE}"
            )
        layer.origin.may_repeat.add(name)  # The whole weight repeats itself.


def note_origins(model: nn.Module) -> None:
    """Record that the shards of `model` were just read from whole weights."""
    for layer in model.modules():
        if isinstance(layer, Sharded):
            layer.note_origin()
