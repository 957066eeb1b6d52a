"""Start a DeepSpeed engine on a sharded model."""

import os
from argparse import Namespace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..parallel.communication.gloo_workers import wait_for_workers_at_exit
from ..parallel.communication.mesh import Mesh
from ..parallel.sharding.model_state import mesh_of, state_of
from .compat import import_deepspeed, skip_shared_memory_op
from .config import Config, check_config, read_config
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
    """Call `deepspeed.initialize` for a sharded model, with ZeRO over its DP × CP ranks.

    In the config's batch sizes, a "GPU" is a replica of TP × CP ranks. This call fills in no
    "auto": `Trainer` and `tp-attention train` do that. Every rank must call it.

    Args:
        args: DeepSpeed's parsed command line, whose `deepspeed_config` may name the config.
        model: A model from `from_pretrained` or `parallelize`.
        mesh: The mesh of all ranks that were started. It defaults to the model's.
        config: DeepSpeed's config, as a dict or the path of a file.
        **kwargs: The other arguments of `deepspeed.initialize`, such as `optimizer`.

    Returns:
        The engine, the optimizer, the data loader and the scheduler, as DeepSpeed returns them.

    Raises:
        ValueError: If a setting or the optimizer would compute something wrong on shards.
        ImportError: If DeepSpeed is missing or too old.
    """
    if model is None:
        raise ValueError("pass model=, sharded with tpa.from_pretrained or tpa.parallelize")
    mesh = mesh or mesh_of(model)
    os.environ.setdefault("DS_ACCELERATOR", mesh.device.type)
    deepspeed = import_deepspeed()
    _check_mesh(mesh, deepspeed)

    path_in_args = getattr(args, "deepspeed_config", None)
    settings = read_config(config or kwargs.pop("config_params", None) or path_in_args)
    check_config(settings)
    _check_arguments(mesh, kwargs)

    # DeepSpeed takes its config from one place only: from `args` or from `config`.
    reads_args = bool(path_in_args) and not config
    if mesh.cp_size > 1 and isinstance(settings.get("train_batch_size"), int):
        settings = _with_cp_ranks_counted(settings, mesh)
        if reads_args:
            args = Namespace(**vars(args) | {"deepspeed_config": None})
            reads_args = False

    _prepare_process(mesh)
    mark_for_deepspeed(model)
    state_of(model).mesh = mesh
    return deepspeed.initialize(
        args=args,
        model=model,
        mpu=DeepSpeedMPU(mesh),
        config=None if reads_args else settings,
        **kwargs,
    )


def _check_mesh(mesh: Mesh, deepspeed: ModuleType) -> None:
    device = deepspeed.get_accelerator().device_name()
    if device != mesh.device.type:
        raise ValueError(
            f"DeepSpeed runs on {device} and the model does not; "
            f"set DS_ACCELERATOR={mesh.device.type}"
        )
    started_ranks = dist.get_world_size() if dist.is_initialized() else 1
    if mesh.size != started_ranks:
        raise ValueError(
            f"{mesh} does not cover the ranks that were started; pass mesh=tpa.init(...)"
        )


def _check_arguments(mesh: Mesh, kwargs: dict[str, Any]) -> None:
    if kwargs.get("mesh_param"):
        raise ValueError(
            "mesh_param is DeepSpeed's sequence parallelism; "
            "shard with sequence_parallel=True instead"
        )
    if mesh.cp_size > 1 and kwargs.get("training_data") is not None:
        raise ValueError(
            "training_data would give the cp ranks different rows; deal them out by mesh.dp_rank"
        )


def _with_cp_ranks_counted(config: Config, mesh: Mesh) -> Config:
    """DeepSpeed takes the CP ranks for replicas, and so counts each row once on each of them."""
    return config | {"train_batch_size": config["train_batch_size"] * mesh.cp_size}


def _prepare_process(mesh: Mesh) -> None:
    """Set up what DeepSpeed expects of its own launcher."""
    if not dist.is_initialized():  # in one plain process, DeepSpeed would go looking for MPI
        backend = "nccl" if mesh.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        wait_for_workers_at_exit()
    os.environ.setdefault("LOCAL_RANK", str(mesh.device.index or 0))
    skip_shared_memory_op()
