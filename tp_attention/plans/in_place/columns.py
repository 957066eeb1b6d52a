"""Which output features of a projection each rank holds."""

from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from ...parallel.communication.collectives import gather_slices, sum_gradient
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.heads import RankHeads, split_evenly, widened
from ...parallel.sharding.shards import Section, repeated, shifted
from ..roles import AttentionParallel


@dataclass(frozen=True)
class Columns:
    """The split of a projection's output features.

    Where ranks share a KV head, a projection of its own is copied to all of them. A fused one
    cannot be, since a share is owned as a whole. So they divide the head's rows, and pool their
    results.

    Attributes:
        sections: The sections of the weight, as in a `Shard`.
        holders: The ranks that share this rank's KV head.
        pooled_width: The width of that head's part of each section after the queries', if the
            holders pool those. With 0 they hold copies.
    """

    sections: tuple[Section, ...]
    holders: Group = field(default_factory=Group)
    pooled_width: int = 0

    @property
    def copies(self) -> Group:
        """The ranks that hold the same rows as this one."""
        return Group() if self.pooled_width else self.holders

    def pool(self, y: Tensor, rank: int) -> Tensor:
        """Complete the keys and values in this rank's result, (..., its features)."""
        if not self.pooled_width or self.holders.size == 1:
            return y
        queries, *keys_and_values = y.split([len(section[rank]) for section in self.sections], -1)
        slices = split_evenly(self.pooled_width, self.holders.size)
        parts = [queries]
        for part in keys_and_values:
            # Each holder then uses the whole head for its own queries.
            parts.append(sum_gradient(gather_slices(part, self.holders, -1, slices), self.holders))
        return torch.cat(parts, -1)


def columns_by_head(
    role: AttentionParallel, name: str, size: int, plan: tuple[RankHeads, ...], mesh: Mesh
) -> Columns:
    """Split the `size` features of the role's part `name`. Every rank must call it."""
    q_heads, kv_heads = role.heads_in(name)
    if size % (q_heads + kv_heads):
        raise ValueError(
            f"{name}, of size {size}, does not divide among {q_heads + kv_heads} heads"
        )
    head_dim = size // (q_heads + kv_heads)
    queries = widened([own.q for own in plan], head_dim)
    if kv_heads == 0:
        return Columns((queries,))

    groups = [own.kv for own in plan]
    holders = mesh.holders_of(groups)
    is_any_head_shared = len(plan) > role.kv_heads
    if role.interleaved and not (q_heads and is_any_head_shared):
        return Columns((widened(groups, size // role.kv_heads),), holders)
    if q_heads == 0:
        return Columns(repeated(widened(groups, head_dim), kv_heads // role.kv_heads), holders)
    if role.interleaved:
        sections = _interleaved_sections(role, plan, head_dim)
        return Columns(sections, holders, pooled_width=2 * head_dim)
    keys, values = repeated(_divided(groups, head_dim), 2)
    width = q_heads * head_dim
    return Columns((queries, shifted(keys, width), shifted(values, width)), holders, head_dim)


def _interleaved_sections(
    role: AttentionParallel, plan: tuple[RankHeads, ...], head_dim: int
) -> tuple[Section, Section]:
    """Return the queries' section and the rest, where each rank has one KV head or a part of it."""
    q_width = role.num_heads // role.kv_heads * head_dim  # of one group
    kv_width = 2 * head_dim
    own_queries = widened([own.q for own in plan], head_dim)
    own_rest = _divided([own.kv for own in plan], kv_width)
    queries: list[range] = []
    rest: list[range] = []
    for own, q_rows, kv_rows in zip(plan, own_queries, own_rest, strict=True):
        group = own.kv.start
        queries.extend(shifted((q_rows,), group * kv_width))  # past the earlier keys and values
        rest.extend(shifted((kv_rows,), (group + 1) * q_width))  # past the queries so far
    return tuple(queries), tuple(rest)


def _divided(groups: list[range], width: int) -> Section:
    """Return each rank's rows of its KV heads, where ranks that share a head divide its rows."""
    section: list[range] = []
    for heads, same in groupby(groups):
        count = len(list(same))
        if count > width:
            raise ValueError(f"{count} ranks cannot share a fused KV head of size {width}")
        section.extend(split_evenly(len(heads) * width, count, start=heads.start * width))
    return tuple(section)
