"""The accelerator inside `tpa.Trainer`."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

from ...zero.driver import ZeroDriver
from .accelerator import Accelerator


class TrainerAccelerator(Accelerator):
    """Under `deepspeed=` it also stands in front of the engine, of which Accelerate is not told."""

    driver: ZeroDriver | None = None

    @property
    def optimizer_step_was_skipped(self) -> bool:
        if self.driver is not None:
            return self.driver.step_was_skipped
        return super().optimizer_step_was_skipped

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.driver is not None:
            self.driver.backward(loss)
        else:
            super().backward(loss, **kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager:
        if self.driver is not None:  # the engine decides when to reduce gradients
            return nullcontext()
        return super().no_sync(model)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        if self.driver is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        # Trainer calls this once in each step, and an engine knows the norm only after stepping.
        norm = self.driver.step()
        return torch.tensor(math.nan if norm is None else norm)

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        init_worker = data_loader.worker_init_fn
        if isinstance(init_worker, partial) and init_worker.func is seed_worker:
            # This one is for training. Seed by replica, whose ranks' random collators must agree.
            data_loader.worker_init_fn = partial(init_worker, rank=self.mesh.dp_rank)
        elif isinstance(data_loader.dataset, IterableDataset):
            # Evaluation must count the stream's rows, which takes a single reader.
            data_loader.num_workers = min(data_loader.num_workers, 1)
        return super().prepare_data_loader(data_loader, *args, **kwargs)
