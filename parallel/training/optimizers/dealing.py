"""Deal whole tensors out to the ranks, and bring each rank its shares of them back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod

import torch
from torch import Tensor

from ...communication.group import Group
from ...sharding.inventory import Entry, local_part, stored_shape

Parts = list[Entry]  # of one tensor of the unsharded model: several where that fuses projections


@dataclass
class Round:
    """Up to one tensor for each rank of a TP group, which travel in one collective. Rank r holds `tensors[r]`."""

    tensors: list[Parts]
    replica: int  # under FSDP2, the one whose ranks hold them
    group: Group

    @property
    def own(self) -> Parts:
        return self.tensors[self.group.rank] if self.group.rank < len(self.tensors) else []

    @property
    def entries(self) -> list[Entry]:
        return [entry for parts in self.tensors for entry in parts]

    def collect(self, shares: Sequence[Tensor]) -> Tensor | None:
        """From this rank's share of each of the `entries`, the whole of its own tensor. Every rank must call it."""
        remaining = iter(shares)
        arrived = self._exchange([[next(remaining) for _ in parts] for parts in self.tensors])
        by_rank = [_unpack(row, self.own, rank) for rank, row in enumerate(arrived)]
        wholes = [
            _join(entry, [row[index] for row in by_rank]) for index, entry in enumerate(self.own)
        ]
        if not wholes:
            return None
        return torch.cat(wholes) if len(wholes) > 1 else wholes[0]

    def hand_back(self, whole: Tensor | None) -> list[Tensor]:
        """The inverse of `collect`."""
        messages = []
        if whole is not None:
            wholes = (
                whole.split([entry.shape[0] for entry in self.own])
                if len(self.own) > 1
                else [whole]
            )
            for rank in range(self.group.size):
                messages.append(
                    [_share(entry, x, rank) for entry, x in zip(self.own, wholes, strict=True)]
                )
        rows = zip(self._exchange(messages), self.tensors, strict=False)
        return [share for row, parts in rows for share in _unpack(row, parts, self.group.rank)]

    def _exchange(self, messages: Sequence[Sequence[Tensor]]) -> Tensor:
        """Send rank r the tensors `messages[r]`, end to end. The rows of the result are padded."""
        ranks = range(self.group.size)
        width = max(
            sum(prod(_share_shape(entry, rank)) for entry in parts)
            for parts in self.tensors
            for rank in ranks
        )
        rows = local_part(self.entries[0].tensor).new_zeros(self.group.size, width)
        for row, message in zip(rows, messages, strict=False):
            torch.cat([x.reshape(-1) for x in message], out=row[: sum(x.numel() for x in message)])
        return self.group.all_to_all(rows)


def deal(tensors: Sequence[Parts], group: Group, replicas: int) -> list[Round]:
    """Rounds of tensors of about one size, so that all ranks get about the same work and little is padding."""
    rounds: list[Round] = []
    in_order = sorted(
        tensors, key=lambda parts: (str(parts[0].tensor.dtype), -prod(stored_shape(parts)))
    )
    for _, run in groupby(in_order, key=lambda parts: parts[0].tensor.dtype):
        alike = list(run)
        for start in range(0, len(alike), group.size):
            rounds.append(Round(alike[start : start + group.size], len(rounds) % replicas, group))
    return rounds


def _share(entry: Entry, whole: Tensor, rank: int) -> Tensor:
    return replace(entry.shard, rank=rank).take(whole) if entry.shard else whole


def _join(entry: Entry, shares: Sequence[Tensor]) -> Tensor:
    if (shard := entry.shard) is None:
        return shares[0].clone()
    return shard.join(
        [share for rank, share in enumerate(shares) if replace(shard, rank=rank).is_owner]
    )


def _share_shape(entry: Entry, rank: int) -> tuple[int, ...]:
    shape = list(entry.shape)
    if entry.shard:
        shape[entry.shard.dim] = len(entry.shard.slices[rank]) * entry.shard.sections
    return tuple(shape)


def _unpack(row: Tensor, parts: Parts, rank: int) -> list[Tensor]:
    """That rank's shares of `parts`, from a message."""
    shapes = [_share_shape(entry, rank) for entry in parts]
    sizes = [prod(shape) for shape in shapes]
    pieces = row.split([*sizes, len(row) - sum(sizes)])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=False)]
