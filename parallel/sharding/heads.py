"""Which heads, columns and rows each rank holds."""

from collections.abc import Iterable
from typing import NamedTuple

from ..communication.group import Group


class RankHeads(NamedTuple):
    """The query and KV heads of one rank."""

    q: range
    kv: range


class HeadShare(NamedTuple):
    """This rank's place in a head plan."""

    plan: tuple[RankHeads, ...]  # by TP rank
    tp: Group
    kv_ranks: Group  # the ranks that hold this rank's KV heads
    cp: Group  # and those of other TP groups, which hold the same query heads too

    @property
    def q(self) -> range:
        return self.plan[self.tp.rank].q

    @property
    def kv(self) -> range:
        return self.plan[self.tp.rank].kv

    @property
    def total(self) -> int:
        """Query heads on all ranks."""
        return self.plan[-1].q.stop

    @property
    def q_by_kv_rank(self) -> list[range]:
        return [rank.q for rank in self.plan if rank.kv == self.kv]


def split_evenly(total: int, parts: int, start: int = 0) -> tuple[range, ...]:
    """Cut `total` items into adjacent ranges whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(total, parts)
    edges = [start + part * size + min(part, extra) for part in range(parts + 1)]
    return tuple(range(edges[part], edges[part + 1]) for part in range(parts))


def widened(slices: Iterable[range], width: int) -> tuple[range, ...]:
    """From items, such as heads, to their `width` elements each."""
    return tuple(range(part.start * width, part.stop * width) for part in slices)


def plan_heads(num_heads: int, num_kv_heads: int, tp_size: int) -> tuple[RankHeads, ...]:
    """Give each rank whole GQA groups or, where ranks outnumber KV heads, part of exactly one."""
    if min(num_heads, num_kv_heads, tp_size) < 1:
        raise ValueError(
            f"heads and ranks must be positive, got {num_heads}/{num_kv_heads} heads on {tp_size} ranks"
        )
    if num_heads % num_kv_heads:
        raise ValueError(f"{num_heads} query heads are no multiple of {num_kv_heads} KV heads")
    if tp_size > num_heads:
        raise ValueError(
            f"{tp_size} ranks exceed the {num_heads} query heads; use 1 to {num_heads} for tensor parallelism "
            "and the rest for data parallelism"
        )
    group = num_heads // num_kv_heads
    if tp_size <= num_kv_heads:
        return tuple(
            RankHeads(range(kv.start * group, kv.stop * group), kv)
            for kv in split_evenly(num_kv_heads, tp_size)
        )
    return tuple(
        RankHeads(q, range(head, head + 1))
        for head, ranks in enumerate(split_evenly(tp_size, num_kv_heads))
        for q in split_evenly(group, len(ranks), start=head * group)
    )
