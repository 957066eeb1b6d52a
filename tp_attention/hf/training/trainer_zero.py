"""`deepspeed=` in `tpa.Trainer`. accelerate would start DeepSpeed without our groups, so it is not told of it.

Trainer's loop then runs as on one device, and the engine stands behind its backward, clipping and optimizer.
"""

import copy
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import DistributedType, PartialState
from torch import Tensor
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from ...parallel.communication.mesh import Mesh
from ...zero.config import SCHEDULES, put, read_config, setting
from ...zero.engine import initialize_deepspeed
from ..compat import without_zero_init

_ARGUMENTS = {
    "learning_rate": "optimizer.params.lr",
    "weight_decay": "optimizer.params.weight_decay",
    "adam_beta1": "optimizer.params.betas",
    "adam_beta2": "optimizer.params.betas",
    "adam_epsilon": "optimizer.params.eps",
    "warmup_steps": "scheduler.params.warmup_num_steps",
}


def take_config(args: transformers.TrainingArguments) -> dict[str, Any] | None:
    """The DeepSpeed config of `args`, which accelerate then knows nothing of."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise ValueError(
            "tpa.Trainer takes DeepSpeed's config from TrainingArguments(deepspeed=...); start it with torchrun"
        )
    if not args.deepspeed:
        return None
    args.deepspeed_plugin = args.hf_deepspeed_config = None
    if (state := PartialState()).distributed_type == DistributedType.DEEPSPEED:
        state.distributed_type = (
            DistributedType.MULTI_CPU if state.device.type == "cpu" else DistributedType.MULTI_GPU
        )
    return read_config(args.deepspeed)


class Zero(torch.optim.Optimizer):
    """An engine, in the place of Trainer's optimizer. It has stepped by the time that `step` is called."""

    def __init__(
        self, trainer: transformers.Trainer, config: dict[str, Any], mesh: Mesh, steps: int
    ) -> None:
        config, model = _filled(config, trainer, mesh, steps), trainer.model
        if "optimizer" in config and trainer.optimizer is not None:
            raise ValueError(
                "both the DeepSpeed config and optimizers= give an optimizer; keep one"
            )
        if "scheduler" in config and trainer.lr_scheduler is not None:
            raise ValueError("both the DeepSpeed config and optimizers= give a scheduler; keep one")
        if "optimizer" in config:
            own = {
                "model_parameters": [
                    parameter for parameter in model.parameters() if parameter.requires_grad
                ]
            }
        else:
            own = {"optimizer": trainer.create_optimizer()}
        self.engine, self.inner, _, scheduler = initialize_deepspeed(
            None, model, mesh=mesh, config=config, **own
        )
        self.has_scheduler, self.defaults = scheduler is not None, {}
        self.rate = self.param_groups[0]["lr"]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner.param_groups

    @property
    def was_skipped(self) -> bool:
        return self.engine.fp16_enabled() and bool(self.inner.overflow)

    def begin(self, is_last: bool) -> None:
        """A micro-batch. The last step of an epoch may have fewer than the others."""
        self.engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)
        if not is_last:
            self.engine.step()  # only counts the micro-batch

    def clip_and_step(self) -> Tensor:
        self.rate = self.param_groups[0]["lr"]
        self.engine.step()
        norm = self.engine.get_global_grad_norm()
        return torch.as_tensor(torch.nan if norm is None else norm)

    def step(self, closure: object = None) -> None:  # type: ignore[override]
        pass

    def save(self, folder: str | Path, step: int, extra: object) -> None:
        is_adapter = hasattr(self.engine.module, "peft_config")
        self.engine.save_checkpoint(
            folder, f"global_step{step}", {"extra": extra}, exclude_frozen_parameters=is_adapter
        )

    def load(self, folder: str | Path, weights_only: bool = False) -> Any:
        if not Path(folder, "latest").exists():
            raise ValueError(
                f"{folder} was saved without DeepSpeed or its state; load it with tpa.from_pretrained"
            )
        return self.engine.load_checkpoint(folder, load_module_only=weights_only)[1].get("extra")


class EngineSchedule:
    """In the place of Trainer's scheduler, where the engine steps its own."""

    def __init__(self, zero: Zero) -> None:
        self.zero = zero

    def get_last_lr(self) -> list[float]:
        return [self.zero.rate]

    def step(self) -> None:
        pass

    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


def _filled(
    config: dict[str, Any], trainer: transformers.Trainer, mesh: Mesh, steps: int
) -> dict[str, Any]:
    """With each "auto" as transformers fills it in, if a TP group is one device."""
    args = trainer.args
    with without_zero_init():
        filled = HfTrainerDeepSpeedConfig(_with_arguments(config, args))
    filled.trainer_config_process(_ByReplica(args, mesh.dp_size))
    filled.trainer_config_finalize(args, trainer.model, steps)
    defaults = {
        "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "gradient_clipping": args.max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,
    }
    for precision in ("bf16", "fp16"):
        if getattr(args, precision) and setting(config, f"{precision}.enabled") is None:
            filled.config[precision] = filled.config.get(precision, {}) | {"enabled": True}
    return defaults | filled.config | {"steps_per_print": float("inf")}


def _with_arguments(config: dict[str, Any], args: transformers.TrainingArguments) -> dict[str, Any]:
    """A copy in which no argument that the user has changed goes unheard. transformers refuses those that differ."""
    config = copy.deepcopy(config)
    kind, wanted = setting(config, "scheduler.type"), args.lr_scheduler_type.value
    defaults = {field.name: field.default for field in fields(args)}
    paths = [path for name, path in _ARGUMENTS.items() if getattr(args, name) != defaults[name]]
    if kind in ("WarmupLR", "WarmupDecayLR") and args.learning_rate != defaults["learning_rate"]:
        paths.append("scheduler.params.warmup_max_lr")
    for path in paths:
        if path.partition(".")[0] in config and setting(config, path) is None:
            put(config, path, "auto")
    if (
        kind
        and wanted != defaults["lr_scheduler_type"]
        and SCHEDULES.get(kind) != wanted.removesuffix("_with_warmup")
    ):
        raise ValueError(
            f"lr_scheduler_type is {wanted}, and DeepSpeed's config has the scheduler {kind}; remove one"
        )
    return config


class _ByReplica:
    """TrainingArguments with another `world_size`."""

    def __init__(self, args: transformers.TrainingArguments, world_size: int) -> None:
        self._args, self.world_size = args, world_size

    def __getattr__(self, name: str) -> object:
        return getattr(self._args, name)
