"""Read and write the parameters of a model while a DeepSpeed engine holds them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from ..optional import require
from ..parallel.sharding.model_state import Access

if TYPE_CHECKING:
    from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer


@dataclass(eq=False)
class ZeroAccess(Access):
    """Reaches a TP rank's share of a tensor, which ZeRO-3 partitions again over the replicas."""

    # The engine's optimizer, if it keeps float32 master copies of the weights.
    master_weights: "DeepSpeedOptimizer | None" = None

    def read(self, tensor: Tensor) -> Tensor:
        with require("deepspeed").zero.GatheredParameters([tensor]):  # does nothing below ZeRO-3
            return tensor.detach().clone()

    def stored(self, tensor: Tensor) -> Tensor:
        if not self.is_partitioned(tensor):
            return tensor.detach()
        return _partition_without_padding(tensor)

    def is_partitioned(self, tensor: Tensor) -> bool:
        return getattr(tensor, "ds_tensor", None) is not None

    def gradient(self, parameter: Tensor) -> Tensor | None:
        if not parameter.requires_grad:
            return None
        return require("deepspeed").utils.safe_get_full_grad(parameter)

    def write(self, tensor: Tensor, value: Tensor) -> None:
        with require("deepspeed").zero.GatheredParameters([tensor], modifier_rank=0):
            tensor.detach().copy_(value)

    def finish_writing(self) -> None:
        if self.master_weights is not None:  # or the next step would put the old weights back
            self.master_weights.refresh_fp32_params()


def _partition_without_padding(parameter: Any) -> Tensor:
    """ZeRO-3 pads a flattened parameter at its end, so that all partitions have one size."""
    partition = parameter.ds_tensor.detach()
    start = dist.get_rank(parameter.ds_process_group) * partition.numel()
    remaining = max(0, parameter.ds_numel - start)
    return partition[:remaining]
