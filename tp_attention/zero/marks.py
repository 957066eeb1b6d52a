"""What DeepSpeed has to know about a sharded model, and how we reach the tensors that it then holds."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..attention.multi_head import MultiHeadAttention
from ..optional import require
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.block import Block
from ..parallel.layers.replicas import sums_gradients
from ..parallel.sharding.inventory import entries
from ..parallel.sharding.model_state import Access, state_of
from .adoption import adopt_engines


@dataclass
class DeepSpeedMPU:
    """The `mpu` argument of `deepspeed.initialize`. DeepSpeed probes for other methods, so it has only these.

    To DeepSpeed, CP ranks are more replicas.
    """

    mesh: Mesh

    def get_model_parallel_rank(self) -> int:
        return self.mesh.tp_rank

    def get_model_parallel_world_size(self) -> int:
        return self.mesh.tp_size

    def get_model_parallel_group(self) -> dist.ProcessGroup | None:
        return self.mesh.tp.process_group(self.mesh.device) or dist.group.WORLD

    def get_data_parallel_rank(self) -> int:
        return self.mesh.dp_cp.rank

    def get_data_parallel_world_size(self) -> int:
        return self.mesh.dp_cp.size

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        return self.mesh.dp_cp.process_group(self.mesh.device) or dist.group.WORLD


def mark_for_deepspeed(model: nn.Module) -> None:
    """Prepare a sharded model for `deepspeed.initialize`, so that the gradient norm counts every element once."""
    deepspeed = require("deepspeed")
    for entry in entries(model, buffers=False, ties=False):
        # DeepSpeed counts all of TP rank 0's parameters, and the marked ones of the others.
        parameter: Any = entry.tensor
        parameter.tensor_model_parallel = entry.shard is not None and entry.shard.is_owner
        if parameter.tensor_model_parallel and parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_mark_gradient)
    # These may read their children's parameters before or without calling them: have ZeRO-3 gather those too.
    encodings = [module.pe for module in model.modules() if isinstance(module, MultiHeadAttention)]
    for module in model.modules():
        if sums_gradients(module) or module in encodings:
            for parameter in (each for child in module.children() for each in child.parameters()):
                deepspeed.zero.register_external_parameter(module, parameter)
        if (
            isinstance(module, Block) and module.runs_in_pieces
        ):  # gather once, whatever a replica's length is
            deepspeed.utils.set_z3_leaf_module(module, True)
    state_of(model).engine_access = ZeroAccess()
    adopt_engines(deepspeed.DeepSpeedEngine)


def _mark_gradient(parameter: Any) -> None:
    # Before 0.20.4, ZeRO-0's 16-bit wrapper of a torch optimizer looks for the mark on the gradient.
    if parameter.grad is not None:
        parameter.grad.tensor_model_parallel = True


@dataclass(eq=False)
class ZeroAccess(Access):
    optimizer: object = None

    def read(self, tensor: Tensor) -> Tensor:
        with require("deepspeed").zero.GatheredParameters([tensor]):  # does nothing below ZeRO-3
            return tensor.detach().clone()

    def stored(self, tensor: Any) -> Tensor:
        if getattr(tensor, "ds_tensor", None) is None:
            return tensor.detach()
        start = dist.get_rank(tensor.ds_process_group) * tensor.ds_tensor.numel()
        return tensor.ds_tensor.detach()[
            : max(0, tensor.ds_numel - start)
        ]  # without ZeRO-3's padding

    def is_partitioned(self, tensor: Tensor) -> bool:
        return getattr(tensor, "ds_tensor", None) is not None

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return (
            require("deepspeed").utils.safe_get_full_grad(parameter)
            if parameter.requires_grad
            else None
        )

    def write(self, tensor: Tensor, value: Tensor) -> None:
        with require("deepspeed").zero.GatheredParameters([tensor], modifier_rank=0):
            tensor.detach().copy_(value)

    def finish_writing(self) -> None:
        if hasattr(
            self.optimizer, "refresh_fp32_params"
        ):  # or the next step would put the old weights back
            self.optimizer.refresh_fp32_params()
