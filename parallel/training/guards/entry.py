"""What a layer checks when a model of the user's own calls it."""

from collections.abc import Mapping

import torch

from ...communication.group import Group
from ...sharding.shards import Sharded
from .inputs import InputWatch, compare_inputs, is_decode_step
from .weights import check_weights


def check_call(
    layer: Sharded, watch: InputWatch | None, group: Group, inputs: Mapping[str, object]
) -> None:
    """Compare the `inputs` over `group` once a pass, and the layer's weights when it first trains.

    Every rank of `group` must call it. The layer's main input comes first in `inputs`.
    """
    if watch is None or group.is_local:
        return
    if torch.compiler.is_compiling():
        # A graph cannot count passes, and a decode step is too short for a check in every layer.
        main_input = next(iter(inputs.values()))
        is_due = not is_decode_step(main_input)
    else:
        is_due = watch.is_due(layer.mesh)
        if layer.training and not watch.has_trained and torch.is_grad_enabled():
            check_weights(layer.modules())
            watch.has_trained = True
            is_due = True
    if is_due:
        compare_inputs(layer.mesh, group, f"the inputs of {type(layer).__name__}", inputs)
