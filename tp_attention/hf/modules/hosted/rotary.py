"""A model's own rotary embedding: kept exact through casts, and told the length of the text."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PretrainedConfig

from ....attention.batch import Batch
from ....positions.rope import RotaryEmbedding

_KINDS_THAT_DEPEND_ON_LENGTH = ("dynamic", "longrope")


class LengthDependentRope(RotaryEmbedding):
    """Dynamic RoPE or LongRoPE. We say when the frequencies change, and the model makes the tables.

    The model's code takes the length of the text from the last position that it is given. That is
    wrong for a chunk of a prompt, for one rank's part of a row, and for a batch of several texts.
    """

    def __init__(self, config: PretrainedConfig, original: nn.Module) -> None:
        super().__init__(config)
        self.unused = [_fresh_copy(original)]  # in a list, so that it is no part of the model

    def tables(self, x: Tensor, batch: Batch) -> object:
        """Return what the model's `rotary_emb` would give each token in a pass over its text."""
        positions = batch.positions
        last = positions if isinstance(batch.planned_length, Tensor) else positions.max()
        lengths = (last + 1).clamp(min=batch.planned_length)
        length_by_regime = {self.regime(length): length for length in lengths.unique().tolist()}

        # From short to long, each regime overwrites the tokens whose text is too long for the last.
        tables = None
        shorter = 0
        for length in length_by_regime.values():
            found = self._tables_at(x, positions, length)
            if tables is None:
                tables = found
            else:
                is_longer = (lengths > shorter)[..., None]
                tables = tree_map(partial(torch.where, is_longer), found, tables)
            shorter = length
        return tables

    def _tables_at(self, x: Tensor, positions: Tensor, length: int) -> object:
        """Show the model's code the length by one more position, and drop that from the result."""
        with_last = F.pad(positions.clamp(max=length - 1), (0, 1), value=length - 1)
        tables = _fresh_copy(self.unused[0])(x, with_last)
        return tree_map(lambda table: table[:, :-1], tables)


def length_dependent_rope(
    decoder: nn.Module, config: PretrainedConfig
) -> LengthDependentRope | None:
    """Return the decoder's RoPE if it depends on the length of the text."""
    settings = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in settings.values() if isinstance(each, dict)]
    if any(each.get("rope_type") in _KINDS_THAT_DEPEND_ON_LENGTH for each in by_layer_type):
        raise ValueError(
            "RoPE that depends on the length (dynamic, longrope) is not supported per layer type"
        )
    if settings.get("rope_type") not in _KINDS_THAT_DEPEND_ON_LENGTH:
        return None
    return LengthDependentRope(config, decoder.get_submodule("rotary_emb"))


def keep_frequencies_exact(decoder: nn.Module) -> None:
    """Keep `model.bfloat16()` from rounding RoPE's frequencies, which turns far tokens wrongly."""
    for module in decoder.modules():
        if any(name.endswith("inv_freq") for name in module._buffers):
            module._apply = partial(_move_without_casting, module)  # type: ignore[method-assign]


def _move_without_casting(
    module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    return nn.Module._apply(module, lambda x: x.to(change(x).device), recurse)


def _fresh_copy(rotary: nn.Module) -> nn.Module:
    """Dynamic RoPE remembers the longest text that it has seen, so each call needs a copy."""
    fresh = copy.copy(rotary)
    fresh._buffers = dict(rotary._buffers)
    return fresh
