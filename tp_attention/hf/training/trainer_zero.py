"""Adapt `TrainingArguments(deepspeed=...)` to our driver of DeepSpeed.

Accelerate would start DeepSpeed without our groups, so it is not told of it. Trainer's loop then
runs as on one device, and the engine stands behind its backward, clipping and optimizer.
"""

import os
from dataclasses import fields
from typing import Any

import torch
import transformers
from accelerate import DistributedType, PartialState
from torch import nn
from transformers import TrainingArguments

from ...optional import require_names
from ...parallel.communication.mesh import Mesh
from ...zero.config import Config, read_config, setting
from ...zero.driver import ZeroDriver
from ...zero.filling import Run, fill_config

_SOURCE = "the DeepSpeed config"

# Trainer's arguments that the config's optimizer or scheduler may repeat, by their names in `Run`.
_ARGUMENTS = {
    "optimizer": "optim",
    "learning_rate": "learning_rate",
    "weight_decay": "weight_decay",
    "adam_beta1": "adam_beta1",
    "adam_beta2": "adam_beta2",
    "adam_epsilon": "adam_epsilon",
    "schedule": "lr_scheduler_type",
    "warmup_steps": "warmup_steps",
}


def take_config(args: TrainingArguments) -> Config | None:
    """Return the DeepSpeed config of `args`, if any, and hide it from Accelerate."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise ValueError(
            "tpa.Trainer takes DeepSpeed's config from TrainingArguments(deepspeed=...); "
            "start it with torchrun"
        )
    if not args.deepspeed:
        return None
    require_names(args, "deepspeed_plugin", "hf_deepspeed_config")
    args.deepspeed_plugin = None
    args.hf_deepspeed_config = None
    state = PartialState()
    if state.distributed_type == DistributedType.DEEPSPEED:
        is_cpu = state.device.type == "cpu"
        state.distributed_type = DistributedType.MULTI_CPU if is_cpu else DistributedType.MULTI_GPU
    return read_config(args.deepspeed)


def start_driver(
    trainer: transformers.Trainer, config: Config, mesh: Mesh, steps: int
) -> ZeroDriver:
    """Start DeepSpeed on the trainer's model, for a run of `steps`. Every rank must call it."""
    model = trainer.model
    config = filled_config(config, trainer.args, model, replicas=mesh.dp_size, steps=steps)
    if "optimizer" in config and trainer.optimizer is not None:
        raise ValueError("both the DeepSpeed config and optimizers= give an optimizer; keep one")
    if "scheduler" in config and trainer.lr_scheduler is not None:
        raise ValueError("both the DeepSpeed config and optimizers= give a scheduler; keep one")
    return ZeroDriver(
        model,
        mesh,
        config,
        source=_SOURCE,
        parameters=[parameter for parameter in model.parameters() if parameter.requires_grad],
        make_optimizer=trainer.create_optimizer,
    )


def filled_config(
    config: Config, args: TrainingArguments, model: nn.Module, *, replicas: int, steps: int
) -> Config:
    """Return a copy of `config` that is filled in from Trainer's arguments."""
    defaults = {each.name: each.default for each in fields(args)}
    given = {"steps": f"the number of steps is {steps}"}
    # An argument that the user has set to its default looks like one that was left out.
    maybe_given: dict[str, str] = {}
    for name, argument in _ARGUMENTS.items():
        value = getattr(args, argument)
        quote = f"{argument} is {_plain(value)}"
        if value == defaults[argument]:
            maybe_given[name] = quote
        else:
            given[name] = quote

    run = Run(
        micro_batch_size=args.per_device_train_batch_size,
        accumulation_steps=args.gradient_accumulation_steps,
        replicas=replicas,
        max_grad_norm=args.max_grad_norm,
        precision=_precision(args, config),
        optimizer=_plain(args.optim),
        learning_rate=args.learning_rate,
        weight_decay=args.weight_decay,
        adam_beta1=args.adam_beta1,
        adam_beta2=args.adam_beta2,
        adam_epsilon=args.adam_epsilon,
        schedule=_plain(args.lr_scheduler_type).removesuffix("_with_warmup"),
        steps=steps,
        warmup_steps=args.get_warmup_steps(steps),
        min_learning_rate=0.0,
        hidden_size=_hidden_size(model),
        given=given,
        maybe_given=maybe_given,
    )
    return fill_config(config, run, _SOURCE)


class EngineOptimizer(torch.optim.Optimizer):
    """Takes the place of Trainer's optimizer. The engine has stepped before `step` is called."""

    def __init__(self, driver: ZeroDriver) -> None:
        self.driver = driver
        self.defaults = {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.driver.param_groups

    def step(self, closure: object = None) -> None:  # type: ignore[override]
        pass


class EngineScheduler:
    """Takes the place of Trainer's scheduler, when the engine steps and saves one of its own."""

    def __init__(self, driver: ZeroDriver) -> None:
        self.driver = driver

    def get_last_lr(self) -> list[float]:
        return [self.driver.last_learning_rate]

    def step(self) -> None:
        pass

    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


def _plain(argument: Any) -> Any:
    """Return the text of an argument that TrainingArguments has turned into an enum."""
    return getattr(argument, "value", argument)


def _precision(args: TrainingArguments, config: Config) -> str:
    # As in transformers, `bf16_full_eval` counts too, but only if the config asks.
    if args.bf16 or (args.bf16_full_eval and setting(config, "bf16.enabled")):
        return "bfloat16"
    if args.fp16 or (args.fp16_full_eval and setting(config, "fp16.enabled")):
        return "float16"
    return "float32"


def _hidden_size(model: nn.Module) -> int | None:
    """Return the model's width, or the largest of several, or None if it has no such config."""
    config = getattr(model, "config", None)
    sections: list[Any] = [config, getattr(config, "text_config", None)]
    for section in sections:
        if hasattr(section, "hidden_size"):
            return section.hidden_size
        if hasattr(section, "hidden_sizes"):
            return max(section.hidden_sizes)
    return None
