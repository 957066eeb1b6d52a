"""Collectives through `torch.distributed`: NCCL between GPUs, and gloo between hosts."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

# torch 2.13 renames these two and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(eq=False)
class ProcessGroupTransport:
    group: dist.ProcessGroup

    def all_reduce(self, out: Tensor) -> None:
        dist.all_reduce(out, group=self.group)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        _all_gather(out.view(-1), x.view(-1), group=self.group)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        _reduce_scatter(out.view(-1), x.view(-1), group=self.group)

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        dist.all_to_all_single(out, x, group=self.group)
