"""What all attention layers of one forward pass have in common, worked out once."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from .rope import RotaryEmbedding, Rotation


class Step:
    def __init__(self, position_ids: Tensor, padding: Tensor | None = None, find_documents: bool = False) -> None:
        self.position_ids = position_ids  # (B or 1, Q)
        self.padding = padding  # (B, all tokens so far), False for padding
        self.length = position_ids.shape[-1]
        self.documents = _document_lengths(position_ids, padding) if find_documents and self.length > 1 else None
        self._rotations: dict[tuple, Rotation] = {}

    def rotation(self, rope: nn.Module, dtype: torch.dtype) -> Rotation | None:
        """The tables of one of our own RoPE modules; None for one that has to be called."""
        if type(rope) is not RotaryEmbedding or rope._forward_hooks or rope._forward_pre_hooks:
            return None
        if torch.compiler.is_compiling():
            return rope.rotation(self.position_ids, dtype)
        if (rope, dtype) not in self._rotations:
            self._rotations[rope, dtype] = rope.rotation(self.position_ids, dtype)
        return self._rotations[rope, dtype]


def _document_lengths(position_ids: Tensor, padding: Tensor | None) -> list[list[int]] | None:
    """Per row, the lengths of the documents that restarting positions mark; None if no row has two."""
    positions, length = torch.atleast_2d(position_ids), position_ids.shape[-1]
    if padding is None:
        restarts = positions[:, 1:] <= positions[:, :-1]
    else:  # padding has arbitrary positions: compare each real token with the real one before it
        last_real = (torch.arange(length, device=padding.device) * padding).cummax(1).values[:, :-1]
        positions = positions.expand_as(padding)
        restarts = padding[:, 1:] & padding.gather(1, last_real) & (positions[:, 1:] <= positions.gather(1, last_real))
    if torch.compiler.is_compiling():  # a graph cannot take its shapes from the data
        torch._assert_async(~restarts.any(), "packed documents need eager attention; position_ids restart here")
        return None
    starts: list[list[int]] = [[0] for _ in positions]
    found = restarts.nonzero().tolist()
    for row, column in found:
        starts[row].append(column + 1)
    return [[stop - start for start, stop in pairwise([*row, length])] for row in starts] if found else None
