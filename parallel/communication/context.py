"""Context parallelism: which tokens of a row each rank of a CP group has, and the ways between a part and the whole.

DDP, FSDP2 and ZeRO average gradients over the CP ranks. So a gradient is whole on each of them where the tensor is
whole, and `cp` times this rank's term where it is a part.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .collectives import begin_paired, paired
from .group import Group, Pending


@dataclass(frozen=True)
class ContextSplit:
    """A row of `length` tokens, padded to 2 × cp equal chunks. Rank r has the r-th from the start and from the end,
    so that under a causal mask all ranks have equal work. Every rank must call the methods that take gradients.
    """

    length: int
    group: Group

    @property
    def chunk(self) -> int:
        return -(-self.length // (2 * self.group.size))

    @property
    def padded(self) -> int:
        return 2 * self.group.size * self.chunk

    @property
    def starts(self) -> tuple[int, int]:
        """Of this rank's two chunks."""
        return self.group.rank * self.chunk, self.padded - (self.group.rank + 1) * self.chunk

    def take(self, x: Tensor, fill: int | None = None) -> Tensor:
        """This rank's part of (B, length, ...). Padding is `fill`, or else repeats the last token."""
        tokens = torch.cat(
            [torch.arange(start, start + self.chunk, device=x.device) for start in self.starts]
        )
        part = x.index_select(1, tokens.clamp(max=self.length - 1))
        return part if fill is None else part.masked_fill(tokens >= self.length, fill)

    def split(self, x: Tensor) -> Tensor:
        """`take`, whose backward gathers."""
        return paired(
            x, self.group, self.take, lambda g: self.join(g)[:, : self.length] / self.group.size
        )

    def gather(self, part: Tensor) -> Tensor:
        """The inverse of `split`. All ranks go on alike, so each keeps its part of the gradient."""
        whole = paired(part, self.group, self.join, lambda g: self._own(g) * self.group.size)
        return whole if self.padded == self.length else whole[:, : self.length].contiguous()

    def gather_for_parts(self, part: Tensor, dim: int) -> Pending:
        """The padded whole, which each rank uses for its own tokens: a reduce-scatter in backward."""
        return begin_paired(
            part, self.group, partial(self.begin_join, dim=dim), partial(self._add_up, dim=dim)
        )

    def join(self, part: Tensor) -> Tensor:
        """The padded whole. No gradient."""
        return _in_order(self.group.all_gather(part), 1)

    def begin_join(self, part: Tensor, dim: int) -> Pending:
        arrival = self.group.begin("all_gather", part)
        return lambda: _in_order(arrival(), dim)

    def _own(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(1, start, self.chunk) for start in self.starts], 1)

    def _add_up(self, whole: Tensor, dim: int) -> Pending:
        chunks = whole.split(self.chunk, dim)
        by_rank = [
            chunk for rank in range(self.group.size) for chunk in (chunks[rank], chunks[-1 - rank])
        ]
        parts = whole.new_empty(
            self.group.size, *whole.shape[:dim], 2 * self.chunk, *whole.shape[dim + 1 :]
        )
        for target, chunk in zip(
            (half for part in parts for half in part.chunk(2, dim)), by_rank, strict=True
        ):
            target.copy_(chunk)
        return self.group.begin("reduce_scatter", parts)


def _in_order(parts: Tensor, dim: int) -> Tensor:
    early, late = parts.chunk(2, dim + 1)
    return torch.cat([*early, *reversed(late.unbind())], dim)


def sum_terms(x: Tensor, group: Group) -> Tensor:
    """Add up what each rank has found for its own tokens, such as their loss."""
    return paired(x, group, group.all_reduce, lambda gradient: gradient * group.size)


def use_in_parts(x: Tensor, group: Group) -> Tensor:
    """`x` is whole on all ranks, and each uses it for its own tokens only."""
    return paired(x, group, lambda x: x, lambda gradient: group.all_reduce(gradient) / group.size)
