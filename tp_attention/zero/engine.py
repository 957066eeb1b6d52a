"""Start a DeepSpeed engine on a sharded model."""

import os
from argparse import Namespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..optional import require
from ..parallel.communication.mesh import Mesh
from ..parallel.sharding.model_state import mesh_of, state_of
from .config import check_config, read_config
from .marks import DeepSpeedMPU, mark_for_deepspeed

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def initialize_deepspeed(
    args: object = None,
    model: torch.nn.Module | None = None,
    *,
    mesh: Mesh | None = None,
    config: dict[str, Any] | str | os.PathLike | None = None,
    **kwargs: Any,
) -> tuple["DeepSpeedEngine", Any, Any, Any]:
    """`deepspeed.initialize` for a sharded model; `mesh` defaults to the model's. Every rank must call it."""
    if model is None:
        raise ValueError("pass model=, sharded with tpa.from_pretrained or tpa.parallelize")
    mesh = mesh or mesh_of(model)
    os.environ.setdefault("DS_ACCELERATOR", mesh.device.type)
    deepspeed = require("deepspeed")
    if (device := deepspeed.get_accelerator().device_name()) != mesh.device.type:
        raise ValueError(
            f"DeepSpeed runs on {device} and the model does not; set DS_ACCELERATOR={mesh.device.type}"
        )
    if mesh.size != (dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(
            f"{mesh} does not cover the ranks that were started; pass mesh=tpa.init(...)"
        )
    from_args = getattr(args, "deepspeed_config", None)
    settings = read_config(config or kwargs.pop("config_params", None) or from_args)
    check_config(settings)
    if kwargs.get("mesh_param"):
        raise ValueError(
            "mesh_param is DeepSpeed's sequence parallelism; shard with sequence_parallel=True instead"
        )
    if mesh.cp_size > 1:
        if kwargs.get("training_data") is not None:
            raise ValueError(
                "training_data would give the cp ranks different rows; deal them out by mesh.dp_rank"
            )
        if isinstance(
            rows := settings.get("train_batch_size"), int
        ):  # DeepSpeed counts a row on each of those ranks
            settings = settings | {"train_batch_size": rows * mesh.cp_size}
            if from_args and not config:  # it takes its config from one place only
                args, from_args = Namespace(**vars(args) | {"deepspeed_config": None}), None

    if not dist.is_initialized():  # one plain process: DeepSpeed would go looking for MPI
        dist.init_process_group(
            "nccl" if mesh.device.type == "cuda" else "gloo",
            store=dist.HashStore(),
            rank=0,
            world_size=1,
        )
    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # a minute to compile, and only inference uses it
    )
    mark_for_deepspeed(model)
    state_of(model).mesh = mesh
    return deepspeed.initialize(
        args=args,
        model=model,
        mpu=DeepSpeedMPU(mesh),
        config=settings if config or not from_args else None,
        **kwargs,
    )
