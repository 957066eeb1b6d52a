"""A model's own rotary embedding: kept exact through casts, and given the lengths that some kinds depend on."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PretrainedConfig

from ....attention.batch import Batch
from ....positions.rope import RotaryEmbedding

_BY_LENGTH = ("dynamic", "longrope")


class LengthRope(RotaryEmbedding):
    """Says when dynamic RoPE or LongRoPE changes its frequencies. The tables are the model's own."""

    def __init__(self, config: PretrainedConfig, original: nn.Module) -> None:
        super().__init__(config)
        self.fresh = [_twin(original)]  # in a list, so that it is no part of the model

    def tables(self, x: Tensor, batch: Batch) -> Any:
        """The model's code takes the length from the last position, so each call gets one more."""
        positions, planned = batch.positions, batch.planned_length
        lengths = (
            (positions if isinstance(planned, Tensor) else positions.max())
            .add(1)
            .clamp(min=planned)
        )
        by_regime = {self.regime(length): length for length in lengths.unique().tolist()}
        tables, done = None, 0
        for length in (
            by_regime.values()
        ):  # from short to long, and each overwrites the tokens that are long enough
            padded = torch.nn.functional.pad(
                positions.clamp(max=length - 1), (0, 1), value=length - 1
            )
            found = tree_map(lambda table: table[:, :-1], _twin(self.fresh[0])(x, padded))
            tables = (
                tree_map(partial(torch.where, (lengths > done)[..., None]), found, tables)
                if done
                else found
            )
            done = length
        return tables


def length_rope(decoder: nn.Module, config: PretrainedConfig) -> LengthRope | None:
    settings = getattr(config, "rope_parameters", None) or {}
    if any(
        isinstance(each, dict) and each.get("rope_type") in _BY_LENGTH for each in settings.values()
    ):
        raise ValueError(
            "RoPE that depends on the length (dynamic, longrope) is not supported per layer type"
        )
    return (
        LengthRope(config, decoder.get_submodule("rotary_emb"))
        if settings.get("rope_type") in _BY_LENGTH
        else None
    )


def keep_frequencies(decoder: nn.Module) -> None:
    """`model.bfloat16()` would round them, which turns distant tokens wrongly."""
    for module in decoder.modules():
        if any(name.endswith("inv_freq") for name in module._buffers):
            module._apply = partial(_move_only, module)  # type: ignore[method-assign]


def _move_only(
    module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    return nn.Module._apply(module, lambda x: x.to(change(x).device), recurse)


def _twin(module: nn.Module) -> nn.Module:
    """Dynamic RoPE remembers the longest text that it has seen."""
    twin = copy.copy(module)
    twin._buffers = dict(module._buffers)
    return twin
