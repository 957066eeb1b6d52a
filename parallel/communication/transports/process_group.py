"""Collectives through `torch.distributed`: NCCL between GPUs, and gloo between hosts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

# torch 2.13 renames these two and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(eq=False)
class ProcessGroupTransport:
    """Sends tensors through one of torch's process groups.

    Attributes:
        group: The process group.
        unfinished: If it is a list, collectives do not wait, and add their handles to it.
    """

    group: dist.ProcessGroup
    unfinished: list[dist.Work] | None = field(default=None, kw_only=True)

    def all_reduce(self, out: Tensor) -> None:
        self._run(dist.all_reduce, out)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._run(_all_gather, out.view(-1), x.view(-1))

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        self._run(_reduce_scatter, out.view(-1), x.view(-1))

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        self._run(dist.all_to_all_single, out, x)

    def _run(self, collective: Callable[..., Any], *tensors: Tensor) -> None:
        if self.unfinished is None:
            collective(*tensors, group=self.group)
        else:
            self.unfinished.append(collective(*tensors, group=self.group, async_op=True))
