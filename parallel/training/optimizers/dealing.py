"""Deal whole tensors out to the ranks, and bring each rank its shares of them back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from math import prod

import torch
from torch import Tensor

from ...communication.group import Group
from ...sharding.inventory import Entry, concatenate_parts, local_part, stored_shape

# The entries of one tensor of the unsharded model. There are several where that fuses projections.
Parts = list[Entry]


@dataclass
class Round:
    """Up to one tensor for each rank of a TP group, which travel in one all-to-all.

    Attributes:
        tensors: Rank r holds all of `tensors[r]`.
        replica: Under FSDP2, the replica whose ranks hold them.
        group: The TP group.
    """

    tensors: list[Parts]
    replica: int
    group: Group

    @property
    def own(self) -> Parts:
        """The tensor that this rank holds. It has no parts if the round has none for this rank."""
        if self.group.rank < len(self.tensors):
            return self.tensors[self.group.rank]
        return []

    @property
    def entries(self) -> list[Entry]:
        return [entry for parts in self.tensors for entry in parts]

    def collect(self, shares: Sequence[Tensor]) -> Tensor | None:
        """Send this rank's share of each of the `entries` to its holder. Every rank must call it.

        Returns:
            The whole of this rank's own tensor, or None if it has none.
        """
        remaining = iter(shares)
        messages = [list(islice(remaining, len(parts))) for parts in self.tensors]
        received = self._exchange(messages)
        if not self.own:
            return None

        shares_by_rank = [_unpack(row, self.own, rank) for rank, row in enumerate(received)]
        wholes = []
        for index, entry in enumerate(self.own):
            wholes.append(_join(entry, [of_rank[index] for of_rank in shares_by_rank]))
        return concatenate_parts(wholes)

    def hand_back(self, whole: Tensor | None) -> list[Tensor]:
        """Invert `collect`, and return this rank's share of each entry. Every rank must call it."""
        messages = []
        if whole is not None:
            wholes: Sequence[Tensor] = [whole]
            if len(self.own) > 1:
                wholes = whole.split([entry.shape[0] for entry in self.own])
            for rank in range(self.group.size):
                pairs = zip(self.own, wholes, strict=True)
                messages.append([_share(entry, x, rank) for entry, x in pairs])
        received = self._exchange(messages)

        shares = []
        for holder, parts in enumerate(self.tensors):
            shares += _unpack(received[holder], parts, self.group.rank)
        return shares

    def _exchange(self, messages: Sequence[Sequence[Tensor]]) -> Tensor:
        """Send rank r the tensors `messages[r]`, end to end, and return a padded row from each."""
        longest = max(
            sum(prod(_share_shape(entry, rank)) for entry in parts)
            for parts in self.tensors
            for rank in range(self.group.size)
        )
        rows = local_part(self.entries[0].tensor).new_zeros(self.group.size, longest)
        for rank, message in enumerate(messages):
            length = sum(x.numel() for x in message)
            torch.cat([x.reshape(-1) for x in message], out=rows[rank, :length])
        return self.group.all_to_all(rows)


def deal(tensors: Sequence[Parts], group: Group, replicas: int) -> list[Round]:
    """Sort the tensors into rounds, which go to the `replicas` in turn.

    A round's tensors have one dtype and about one size, so that all ranks get about the same work
    and little of what they send is padding.
    """

    def dtype_of(parts: Parts) -> str:
        return str(parts[0].tensor.dtype)

    in_order = sorted(tensors, key=lambda parts: (dtype_of(parts), -prod(stored_shape(parts))))
    rounds: list[Round] = []
    for _, run in groupby(in_order, key=dtype_of):
        same_dtype = list(run)
        for start in range(0, len(same_dtype), group.size):
            replica = len(rounds) % replicas
            rounds.append(Round(same_dtype[start : start + group.size], replica, group))
    return rounds


def _share(entry: Entry, whole: Tensor, rank: int) -> Tensor:
    """Return that rank's share of the whole of `entry`."""
    if entry.shard is None:
        return whole
    return replace(entry.shard, rank=rank).take(whole)


def _share_shape(entry: Entry, rank: int) -> tuple[int, ...]:
    if entry.shard is None:
        return entry.shape
    return entry.shard.shape_of(rank)


def _join(entry: Entry, shares: Sequence[Tensor]) -> Tensor:
    """Return the whole of `entry`, as a new tensor, from every rank's share."""
    if entry.shard is None:
        return shares[0].clone()
    return entry.shard.join(shares)


def _unpack(row: Tensor, parts: Parts, rank: int) -> list[Tensor]:
    """Return that rank's shares of `parts`, which stand end to end at the start of `row`."""
    shares = []
    start = 0
    for entry in parts:
        shape = _share_shape(entry, rank)
        stop = start + prod(shape)
        shares.append(row[start:stop].view(shape))
        start = stop
    return shares
