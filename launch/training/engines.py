"""Backward, the optimizer step and checkpoints for the training loop: by torch or by DeepSpeed."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.communication.mesh import Mesh
from ...parallel.saving.checkpoint import load_checkpoint, save_checkpoint
from ...parallel.sharding.inventory import unwrap
from ...parallel.training.clipping import clip_grad_norm_
from ...parallel.training.data_parallel import data_parallel
from ...zero.engine import initialize_deepspeed
from .deepspeed_config import deepspeed_config
from .optimizers import decay_groups, make_optimizer
from .settings import Settings


class TorchEngine:
    """DDP or FSDP2. bfloat16 is autocast, over float32 weights."""

    def __init__(self, model: nn.Module, mesh: Mesh, settings: Settings) -> None:
        self.mesh, self.settings = mesh, settings
        self.model = (
            data_parallel(model, mesh, shard=settings.fsdp) if mesh.dp_cp.size > 1 else model
        )
        self.optimizer = make_optimizer(model, settings)

    def loss(self, **batch: Tensor | int) -> Tensor:
        # Autocast's cache would keep a copy of every weight that FSDP2 gathers until the pass ends.
        narrow = self.settings.precision == "bfloat16"
        with torch.autocast(
            self.mesh.device.type, torch.bfloat16, enabled=narrow, cache_enabled=False
        ):
            return _loss(self.model, batch)

    def accumulate(self, batch: dict[str, Tensor | int], is_last: bool) -> Tensor:
        with nullcontext() if is_last else getattr(self.model, "no_sync", nullcontext)():
            loss = self.loss(**batch)
            (
                loss * self.mesh.dp_size
            ).backward()  # the replicas' gradients get averaged, and their losses add up
        return loss.detach()

    def step(self, learning_rate: float) -> tuple[float, float]:
        """Returns the gradient norm and the learning rate."""
        norm = float(clip_grad_norm_(self.model, self.settings.max_grad_norm or math.inf))
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm, learning_rate

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        save_checkpoint(
            folder, self.model, self.optimizer, extra=progress, frozen=self.settings.lora is None
        )

    def load(self, folder: Path) -> None:
        with _own_settings(self.optimizer):
            load_checkpoint(folder, self.model, self.optimizer)


class DeepSpeedEngine:
    def __init__(self, model: nn.Module, mesh: Mesh, settings: Settings) -> None:
        self.mesh, config = mesh, deepspeed_config(settings, mesh.dp_size, model.config.hidden_size)  # type: ignore[union-attr,arg-type]
        for handler in logging.getLogger(
            "DeepSpeed"
        ).handlers:  # it keeps the stdout of the time of its import
            if isinstance(handler, logging.StreamHandler) and not isinstance(
                handler, logging.FileHandler
            ):
                handler.setStream(sys.stderr)
        own: dict[str, Any] = {"model_parameters": decay_groups(model.parameters())}
        if "optimizer" not in config:
            own = {"optimizer": make_optimizer(model, settings)}
        try:
            results = initialize_deepspeed(None, model, mesh=mesh, config=config, **own)
        except AssertionError as error:  # its way to check a config
            raise ValueError(f"DeepSpeed refuses {settings.deepspeed}: {error}") from error
        self.model, self.optimizer, _, self.scheduler = results

    def loss(self, **batch: Tensor | int) -> Tensor:
        return _loss(self.model, batch)

    def accumulate(self, batch: dict[str, Tensor | int], is_last: bool) -> Tensor:
        loss = self.loss(**batch)
        self.model.backward(
            loss * self.mesh.dp_size * self.model.gradient_accumulation_steps()
        )  # it averages both
        if not is_last:
            self.model.step()  # only counts the micro-batch
        return loss.detach()

    def step(self, learning_rate: float) -> tuple[float | None, float]:
        for group in self.optimizer.param_groups if self.scheduler is None else ():
            group["lr"] = learning_rate
        learning_rate = self.optimizer.param_groups[0]["lr"]
        self.model.step()
        norm = self.model.get_global_grad_norm()
        if norm is None or 0 <= (norm := float(norm)) < math.inf:
            return norm, learning_rate
        # An overflow is routine in float16, which skips the step and lowers its loss scale.
        return None if self.model.fp16_enabled() else math.nan, learning_rate

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        tag, is_adapter = f"step-{progress['step']}", hasattr(self.model.module, "peft_config")
        self.model.save_checkpoint(
            folder, tag, {"progress": progress}, exclude_frozen_parameters=is_adapter
        )

    def load(self, folder: Path) -> None:
        with _own_settings(self.optimizer):
            self.model.load_checkpoint(folder)
        if hasattr(self.scheduler, "last_batch_iteration"):  # the next rate, by this run's schedule
            self.scheduler.step(self.scheduler.last_batch_iteration)


def _loss(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    """A balancing loss is a mean. It counts by this batch's share of the step's labels, and not in evaluation."""
    out = model(**batch, use_cache=False)
    if not torch.is_tensor(balance := out.get("aux_loss")):
        return out.loss
    inner: Any = unwrap(model)  # a DeepSpeed engine does not follow its model into `eval`
    share = (batch["labels"] != -100).sum() / batch["num_items_in_batch"] if inner.training else 0
    return out.loss - (1 - share) * inner.config.router_aux_loss_coef * balance


@contextmanager
def _own_settings(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """A checkpoint brings back the optimizer's old settings, and those of this run count."""
    keys = ("betas", "eps", "weight_decay", "momentum")
    chosen = [{key: group[key] for key in keys if key in group} for group in optimizer.param_groups]
    yield
    for group, values in zip(optimizer.param_groups, chosen, strict=True):
        group.update(values)
