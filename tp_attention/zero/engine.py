"""Start a DeepSpeed engine, and correct it where it would differ from one device."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..optional import require
from ..parallel.inventory import mesh_of
from ..parallel.mesh import Mesh
from .checkpoint import load, save
from .config import check_config, check_optimizer, read_config
from .marks import DeepSpeedMPU, mark_for_deepspeed


def initialize_deepspeed(
    args: Any = None, model: Any = None, *, mesh: Mesh | None = None, config: Any = None, **kwargs: Any
) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize` for a sharded model; `mesh` defaults to the model's. Every rank must call it."""
    mesh = mesh or mesh_of(model)
    os.environ.setdefault("DS_ACCELERATOR", mesh.device.type)
    deepspeed = require("deepspeed")
    if (device := deepspeed.get_accelerator().device_name()) != mesh.device.type:
        raise ValueError(f"DeepSpeed runs on {device} and the model does not; set DS_ACCELERATOR={mesh.device.type}")
    if mesh.tp_size * mesh.dp_size != (dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(f"{mesh} does not cover the ranks that were started; pass mesh=tpa.init(...)")
    from_args = getattr(args, "deepspeed_config", None)
    settings = read_config(config or kwargs.pop("config_params", None) or from_args)
    check_config(settings)
    if kwargs.get("mesh_param"):
        raise ValueError("mesh_param is DeepSpeed's sequence parallelism; shard with sequence_parallel=True instead")
    if isinstance(kwargs.get("optimizer"), torch.optim.Optimizer):
        check_optimizer(type(kwargs["optimizer"]).__name__)

    if not dist.is_initialized():  # one plain process: DeepSpeed would go looking for MPI
        dist.init_process_group(
            "nccl" if mesh.device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute to compile, and only inference uses it
    mark_for_deepspeed(model)
    model.mesh = mesh
    results = deepspeed.initialize(
        args=args, model=model, mpu=DeepSpeedMPU(mesh), config=settings if config or not from_args else None, **kwargs
    )
    engine = results[0]
    check_optimizer(type(engine.basic_optimizer).__name__)
    if type(engine.optimizer).__name__ in ("FP16_Optimizer", "FP16_UnfusedOptimizer"):
        _undo_warm_up_step(engine)
    if type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer":
        engine.get_global_grad_norm = partial(_unscaled_norm, engine)
    model.tensor_access.optimizer = engine.optimizer
    engine.clip_fp32_gradients = partial(_clip_and_record, engine)
    engine.save_checkpoint = partial(save, engine, mesh)
    engine.load_checkpoint = partial(load, engine, mesh)
    return results


def _undo_warm_up_step(engine: Any) -> None:
    """ZeRO-0's 16-bit wrappers allocate the state by a step on zero gradients, which decays the weights and puts
    Adam's bias correction one step ahead.
    """
    for state in engine.basic_optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, Tensor | int | float):
                state[key] = value.zero_() if isinstance(value, Tensor) else 0
    for group in engine.basic_optimizer.param_groups:
        if "step" in group:
            group["step"] = 0
    engine.optimizer.refresh_fp32_params()


def _unscaled_norm(engine: Any) -> float | None:
    """This wrapper alone reports the norm with float16's loss scale still in it."""
    norm = engine._global_grad_norm
    return norm and norm / engine.optimizer.loss_scale_config.cur_scale


def _clip_and_record(engine: Any) -> None:
    """ZeRO-0 in float32 is the one case in which DeepSpeed drops the norm that it computed."""
    clip = require("deepspeed").runtime.utils.clip_grad_norm_
    engine._global_grad_norm = clip(engine.module.parameters(), engine.gradient_clipping(), mpu=engine.mpu)
