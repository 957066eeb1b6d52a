"""Which heads, columns and rows each rank holds."""

from collections.abc import Iterable
from typing import NamedTuple

from ..communication.group import Group


class RankHeads(NamedTuple):
    """The heads of one rank.

    Attributes:
        q: The indices of its query heads.
        kv: The indices of the key/value heads that those read.
    """

    q: range
    kv: range


class HeadShare(NamedTuple):
    """This rank's place in a head plan.

    Attributes:
        plan: Each TP rank's heads.
        tp: The TP group.
        kv_ranks: The ranks of that group that hold this rank's KV heads.
        cp: The ranks of the other TP groups that hold this rank's KV heads, and its query heads.
    """

    plan: tuple[RankHeads, ...]
    tp: Group
    kv_ranks: Group
    cp: Group

    @property
    def q(self) -> range:
        return self.plan[self.tp.rank].q

    @property
    def kv(self) -> range:
        return self.plan[self.tp.rank].kv

    @property
    def total(self) -> int:
        """The number of query heads on all ranks together."""
        return self.plan[-1].q.stop

    @property
    def q_by_kv_rank(self) -> list[range]:
        """The query heads of each of the `kv_ranks`."""
        return self.q_sharing_kv_with(self.tp.rank)

    def q_sharing_kv_with(self, rank: int) -> list[range]:
        """Return the query heads of each TP rank that holds the same KV heads as `rank`."""
        kv = self.plan[rank].kv
        return [heads.q for heads in self.plan if heads.kv == kv]


def split_evenly(total: int, parts: int, start: int = 0) -> tuple[range, ...]:
    """Split `total` items into adjacent ranges whose lengths differ by at most one.

    The longer ranges come first, and the first begins at `start`.
    """
    size, extra = divmod(total, parts)
    edges = [start + part * size + min(part, extra) for part in range(parts + 1)]
    return tuple(range(edges[part], edges[part + 1]) for part in range(parts))


def widened(slices: Iterable[range], width: int) -> tuple[range, ...]:
    """Turn ranges of items, such as heads, into ranges of their elements, `width` for each item."""
    return tuple(range(items.start * width, items.stop * width) for items in slices)


def plan_heads(num_heads: int, num_kv_heads: int, tp_size: int) -> tuple[RankHeads, ...]:
    """Decide which heads each TP rank holds. It needs no other rank.

    A KV group is the query heads that read one key/value head. A rank gets whole groups or, where
    there are more ranks than groups, a part of exactly one. So each rank's own attention is plain
    grouped-query attention.

    Args:
        num_heads: The number of query heads.
        num_kv_heads: The number of key/value heads.
        tp_size: The number of ranks.

    Returns:
        For each rank, the range `q` of its query heads and the range `kv` of its key/value heads.

    Raises:
        ValueError: If a number is not positive, `num_heads` is no multiple of `num_kv_heads`, or
            there are more ranks than query heads.

    Example:
        >>> [len(heads.q) for heads in plan_heads(9, 3, 4)]
        [2, 1, 3, 3]
    """
    if min(num_heads, num_kv_heads, tp_size) < 1:
        raise ValueError(
            "heads and ranks must be positive, "
            f"got {num_heads}/{num_kv_heads} heads on {tp_size} ranks"
        )
    if num_heads % num_kv_heads:
        raise ValueError(f"{num_heads} query heads are no multiple of {num_kv_heads} KV heads")
    if tp_size > num_heads:
        raise ValueError(
            f"{tp_size} ranks exceed the {num_heads} query heads; "
            f"use 1 to {num_heads} for tensor parallelism and the rest for data parallelism"
        )

    group_size = num_heads // num_kv_heads
    plan = []
    if tp_size <= num_kv_heads:
        # Split the groups among the ranks.
        for kv in split_evenly(num_kv_heads, tp_size):
            plan.append(RankHeads(range(kv.start * group_size, kv.stop * group_size), kv))
    else:
        # Split the ranks among the groups, and then each group among its ranks.
        for kv_head, ranks in enumerate(split_evenly(tp_size, num_kv_heads)):
            for q in split_evenly(group_size, len(ranks), start=kv_head * group_size):
                plan.append(RankHeads(q, range(kv_head, kv_head + 1)))
    return tuple(plan)
