"""What all our TRL trainers do to set TRL's own up on a sharded model."""

import copy
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from ..hf.sharding import is_sharded
from ..hf.training.lora import get_peft_model
from ..hf.training.trainer import Trainer
from ..optional import require_names
from ..parallel.saving.checkpoint import load_checkpoint, save_checkpoint

_REFERENCE_FOLDER = "reference"


def replacing(trainer_class: type, **functions: Any) -> AbstractContextManager:
    """Replace functions in the module of one of TRL's trainers, for the length of a block."""
    module = sys.modules[trainer_class.__module__]
    require_names(module, *functions)
    return mock.patch.multiple(module, **functions)


def add_adapter(model: nn.Module, config: Any, **trls_options: object) -> nn.Module:
    """Take the place of PEFT's `get_peft_model`."""
    return get_peft_model(model, config)


def frozen_copy(model: nn.Module) -> Any:
    return copy.deepcopy(model).requires_grad_(False).eval()


def check_language_model(trainer_class: type, model: object) -> None:
    """Refuse all but a sharded decoder with our attention, which alone can score tokens."""
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{trainer_class.__name__} needs a model from tpa.from_pretrained, "
            f"not {type(model).__name__}"
        )
    if not is_sharded(model):
        raise ValueError(
            f"{trainer_class.__name__} needs a model from tpa.from_pretrained that is laid out "
            f"like Llama, not {type(model).__name__}; tpa.Trainer takes the others"
        )


class TrainerWithReference(Trainer):
    """Keeps a frozen reference model in step with the engine, and in the checkpoints."""

    ref_model: Any

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple:
        prepared = super()._prepare_for_training(*args, **kwargs)
        driver = self.accelerator.driver
        if driver is not None and self.ref_model is not None:
            if self.args.sync_ref_model and driver.stage == 3:
                raise ValueError(
                    "sync_ref_model cannot read the weights that ZeRO-3 holds; use stage 2"
                )
            dtype = self.model.get_input_embeddings().weight.dtype  # as the engine has cast it
            self.ref_model.to(dtype)
        return prepared

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.sync_ref_model:  # it has moved, so the first weights no longer give it
            save_checkpoint(Path(output_dir, _REFERENCE_FOLDER), self.ref_model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and self.ref_model is not None:
            folder = Path(checkpoint, _REFERENCE_FOLDER)
            if folder.exists():
                load_checkpoint(folder, self.ref_model)
        super()._load_optimizer_and_scheduler(checkpoint)
