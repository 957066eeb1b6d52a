"""The training loop's backward pass, optimizer step and checkpoints: by torch or by DeepSpeed.

The two engines have the same methods, and every rank must call them.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...parallel.communication.mesh import Mesh
from ...parallel.saving.checkpoint import load_checkpoint, save_checkpoint
from ...parallel.sharding.inventory import unwrap
from ...parallel.training.clipping import clip_grad_norm_
from ...parallel.training.data_parallel import data_parallel
from ...zero.driver import ZeroDriver, log_to_stderr
from .deepspeed_config import deepspeed_config
from .optimizers import decay_groups, make_optimizer
from .settings import Settings

Batch = dict[str, Any]  # the model's inputs, with `labels` and `num_items_in_batch`

IGNORED_LABEL = -100


class TorchEngine:
    """Trains with DDP or FSDP2. In bfloat16 it uses autocast, over float32 weights."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh, settings: Settings) -> None:
        self.mesh = mesh
        self.settings = settings
        self.model: nn.Module = model
        if mesh.dp_cp.size > 1:
            self.model = data_parallel(model, mesh, shard=settings.fsdp)
        self.optimizer = make_optimizer(model, settings)

    def loss(self, batch: Batch) -> Tensor:
        is_bfloat16 = self.settings.precision == "bfloat16"
        # Autocast's cache would keep a copy of every weight that FSDP2 gathers until the pass ends.
        with torch.autocast(
            self.mesh.device.type, torch.bfloat16, enabled=is_bfloat16, cache_enabled=False
        ):
            return _loss(self.model, batch)

    def accumulate(self, batch: Batch, is_last: bool) -> Tensor:
        """Add the gradients of a micro-batch to those of the step, and return its loss."""
        with nullcontext() if is_last else self._without_reducing():
            loss = self.loss(batch)
            _for_averaging(loss, self.mesh).backward()
        return loss.detach()

    def step(self, learning_rate: float) -> tuple[float, float]:
        """Clip and step, and return the gradient norm and the learning rate that was used."""
        norm = float(clip_grad_norm_(self.model, self.settings.max_grad_norm or math.inf))
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm, learning_rate

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        is_adapter = self.settings.lora is not None
        save_checkpoint(folder, self.model, self.optimizer, extra=progress, frozen=not is_adapter)

    def load(self, folder: Path) -> None:
        with _keeping_settings(self.optimizer):
            load_checkpoint(folder, self.model, self.optimizer)

    def _without_reducing(self) -> AbstractContextManager:
        no_sync = getattr(self.model, "no_sync", nullcontext)  # only DDP has it
        return no_sync()


class DeepSpeedEngine:
    """Trains with ZeRO, as the file in `settings.deepspeed` says."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh, settings: Settings) -> None:
        log_to_stderr()  # stdout is for the command's result
        self.mesh = mesh
        self.driver = ZeroDriver(
            model,
            mesh,
            deepspeed_config(settings, mesh.dp_size, model.config.hidden_size),
            source=str(settings.deepspeed),
            parameters=decay_groups(model.parameters()),
            make_optimizer=lambda: make_optimizer(model, settings),
        )
        self.model: nn.Module = self.driver.engine

    def loss(self, batch: Batch) -> Tensor:
        return _loss(self.model, batch)

    def accumulate(self, batch: Batch, is_last: bool) -> Tensor:
        self.driver.start_micro_batch(is_last)
        loss = self.loss(batch)
        self.driver.backward(_for_averaging(loss, self.mesh))
        return loss.detach()

    def step(self, learning_rate: float) -> tuple[float | None, float]:
        """A scheduler in the file overrules `learning_rate`. A skipped step has no norm."""
        if not self.driver.has_scheduler:
            for group in self.driver.param_groups:
                group["lr"] = learning_rate
        norm = self.driver.step()
        return norm, self.driver.last_learning_rate

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        self.driver.save(folder, f"step-{progress['step']}", {"progress": progress})

    def load(self, folder: Path) -> None:
        with _keeping_settings(self.driver):
            self.driver.load(folder)
        self.driver.reapply_schedule()


def _for_averaging(loss: Tensor, mesh: Mesh) -> Tensor:
    """Scale a replica's loss, since their losses add up and their gradients get averaged."""
    return loss * mesh.dp_size


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    """Return this batch's part of the step's loss.

    The experts' balancing loss is a mean, which the model adds in full. Here it counts by this
    batch's share of the step's labels, and not at all in evaluation.
    """
    output = model(**batch, use_cache=False)
    balancing_loss = output.get("aux_loss")
    if not torch.is_tensor(balancing_loss):
        return output.loss
    inner: Any = unwrap(model)  # a DeepSpeed engine does not follow its model into `eval`
    share = 0
    if inner.training:
        share = (batch["labels"] != IGNORED_LABEL).sum() / batch["num_items_in_batch"]
    return output.loss - (1 - share) * inner.config.router_aux_loss_coef * balancing_loss


@contextmanager
def _keeping_settings(optimizer: torch.optim.Optimizer | ZeroDriver) -> Iterator[None]:
    """Keep this run's optimizer settings while a checkpoint, which has the old ones, is loaded."""
    keys = ("betas", "eps", "weight_decay", "momentum")
    kept = [{key: group[key] for key in keys if key in group} for group in optimizer.param_groups]
    yield
    for group, values in zip(optimizer.param_groups, kept, strict=True):
        group.update(values)
