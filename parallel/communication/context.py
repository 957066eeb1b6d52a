"""Context parallelism: which tokens of a row each rank holds, and how to split and join them.

DDP, FSDP2 and ZeRO average gradients over the CP ranks. So where a tensor is whole, each rank has
its whole gradient. Where it is a part, the gradient is `cp` times this rank's term.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .collectives import begin_paired, ceil_div, paired
from .group import Group, Pending


@dataclass(frozen=True)
class ContextSplit:
    """A row of `length` tokens, padded to 2 × cp equal chunks.

    Rank r holds the r-th chunk from the start and the r-th from the end, so that all ranks have
    equal work under a causal mask. Every rank must call the methods, except for `take`.
    """

    length: int
    group: Group

    @property
    def chunk(self) -> int:
        """The number of tokens in a chunk."""
        return ceil_div(self.length, 2 * self.group.size)

    @property
    def padded(self) -> int:
        """The length of the row with its padding."""
        return 2 * self.group.size * self.chunk

    @property
    def starts(self) -> tuple[int, int]:
        """The positions at which this rank's two chunks begin."""
        early = self.group.rank * self.chunk
        late = self.padded - (self.group.rank + 1) * self.chunk
        return early, late

    def take(self, x: Tensor, fill: int | None = None) -> Tensor:
        """Return this rank's part of (B, length, ...), padded with `fill` or the last token."""
        chunks = [torch.arange(start, start + self.chunk, device=x.device) for start in self.starts]
        positions = torch.cat(chunks)
        part = x.index_select(1, positions.clamp(max=self.length - 1))
        if fill is None:
            return part
        return part.masked_fill(positions >= self.length, fill)

    def split(self, x: Tensor) -> Tensor:
        """Return what `take` does, and gather the gradient."""
        return paired(
            x,
            self.group,
            forward=self.take,
            backward=lambda grad: self._join(grad)[:, : self.length] / self.group.size,
        )

    def gather(self, part: Tensor) -> Tensor:
        """Invert `split`. All ranks go on alike, so each keeps its part of the gradient."""
        whole = paired(
            part,
            self.group,
            forward=self._join,
            backward=lambda grad: self._own_chunks(grad) * self.group.size,
        )
        if self.padded == self.length:
            return whole
        return whole[:, : self.length].contiguous()

    def gather_for_parts(self, part: Tensor, dim: int) -> Pending:
        """Begin to gather the padded row along `dim`.

        Each rank will use the row for its own tokens, so backward is a reduce-scatter.
        """
        return begin_paired(
            part,
            self.group,
            forward=partial(self.begin_join, dim=dim),
            backward=partial(self._begin_reduce_scatter, dim=dim),
        )

    def begin_join(self, part: Tensor, dim: int) -> Pending:
        """Begin to gather the padded row along `dim`, without a gradient."""
        arrival = self.group.begin("all_gather", part)
        return lambda: _in_token_order(arrival(), dim)

    def _join(self, part: Tensor) -> Tensor:
        return _in_token_order(self.group.all_gather(part), 1)

    def _own_chunks(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(1, start, self.chunk) for start in self.starts], 1)

    def _begin_reduce_scatter(self, whole: Tensor, dim: int) -> Pending:
        chunks = whole.split(self.chunk, dim)
        part_shape = list(whole.shape)
        part_shape[dim] = 2 * self.chunk
        parts = whole.new_empty(self.group.size, *part_shape)
        for rank, part in enumerate(parts):
            early, late = part.chunk(2, dim)
            early.copy_(chunks[rank])
            late.copy_(chunks[-1 - rank])
        return self.group.begin("reduce_scatter", parts)


def _in_token_order(parts: Tensor, dim: int) -> Tensor:
    """Join the ranks' parts, which are stacked on a first dimension, along their `dim`."""
    early, late = parts.chunk(2, dim + 1)
    return torch.cat([*early, *reversed(late.unbind())], dim)


def sum_terms(x: Tensor, group: Group) -> Tensor:
    """Add up what each rank has found for its own tokens, such as their loss."""
    return paired(x, group, forward=group.all_reduce, backward=lambda grad: grad * group.size)


def use_in_parts(x: Tensor, group: Group) -> Tensor:
    """Return `x`, which is whole on all ranks, for each rank to use on its own tokens only."""
    return paired(
        x, group, forward=lambda x: x, backward=lambda grad: group.all_reduce(grad) / group.size
    )
