"""What `tpa.Trainer` needs to go on from a checkpoint: one of transformers' own, or one from another layout."""

import math
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.trainer_utils import has_length

from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import share_rng
from ...parallel.saving.files import open_safetensors
from ...parallel.saving.manifest import MANIFEST, read_manifest
from ...parallel.saving.pieces import read_index, tensors_in
from ...parallel.saving.unsharded import load_unsharded_state
from ...parallel.saving.whole import load_full_state_dict
from ...parallel.sharding.model_state import mesh_of
from ..weights.loading import load_weights
from ..weights.published import stored_tensors


def is_transformers_own(folder: Path) -> bool:
    """Ours has no training_args.bin."""
    return (folder / "training_args.bin").exists() and not (folder / MANIFEST).exists()


def load_own_weights(folder: Path, model: Any) -> None:
    """From a checkpoint of transformers' own Trainer. Every rank must call it."""
    with raise_on_all_ranks(mesh_of(model).world):
        if hasattr(model, "peft_config"):
            from .lora import ADAPTER_FILES, fill_adapter

            fill_adapter(model, open_safetensors(folder / ADAPTER_FILES[1]), folder)
        elif isinstance(model, transformers.PreTrainedModel):
            load_weights(model, folder)
        else:
            load_full_state_dict(
                model, {name: tensor[...] for name, tensor in stored_tensors(folder).items()}
            )


def load_own_optimizer(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Likewise."""
    with raise_on_all_ranks(mesh_of(model).world):
        if not (path := folder / "optimizer.pt").exists():
            raise ValueError(
                f"{folder} has no optimizer.pt, as after FSDP; load its weights with tpa.from_pretrained"
            )
        try:
            load_unsharded_state(
                model, optimizer, torch.load(path, "cpu", weights_only=True, mmap=True)
            )
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"cannot go on from {path}: {error}") from None


def share_random_state(mesh: Mesh) -> None:
    """Trainer's files of random state go by rank, and the ranks of this replica may have been in different ones."""
    share_rng(mesh.cp_tp, mesh.device)
    python, numpy = mesh.cp_tp.gather_objects((random.getstate(), np.random.get_state()))[0]
    random.setstate(python)
    np.random.set_state(numpy)


def check_place(trainer: transformers.Trainer, loader: Any, folder: Path, mesh: Mesh) -> None:
    """Trainer works out its place in the data from the step alone, which holds only if a step has as many rows."""
    args = trainer.args
    if args.ignore_data_skip or not (folder / "trainer_state.json").exists():
        return
    saved = transformers.TrainerState.load_from_json(str(folder / "trainer_state.json"))
    if saved.epoch is None or not saved.train_batch_size:
        return
    replicas = 1 if trainer.accelerator.split_batches else mesh.dp_size
    rows_at_once = args.train_batch_size * replicas
    if has_length(loader):
        is_same = _has_same_epoch(trainer, loader, saved, rows_at_once)
    else:  # a stream has no epoch to go by
        saved_replicas = (
            1 if trainer.accelerator.split_batches else _saved_replicas(folder) or mesh.dp_size
        )
        is_same = saved.train_batch_size * saved_replicas == rows_at_once
    if not is_same:
        raise ValueError(
            f"{folder} was saved with another number of rows in a step or in the data, so this run would skip or "
            f"repeat some. A step now has {args.train_batch_size} × {args.gradient_accumulation_steps} × {replicas} "
            "(per_device_train_batch_size × gradient_accumulation_steps × replicas). Choose the first so that it has "
            "as many as before, or set ignore_data_skip=True to give up the place"
        )


def _has_same_epoch(
    trainer: transformers.Trainer, loader: Any, saved: Any, rows_at_once: int
) -> bool:
    """Whether steps of today's size lead to the saved fraction of an epoch, however they were cut into batches."""
    accumulated, rows = trainer.args.gradient_accumulation_steps, trainer.num_examples(loader)
    step_size = rows_at_once * accumulated
    epochs, steps = divmod(saved.global_step, math.ceil(len(loader) / accumulated))
    rounded = math.floor if trainer.args.dataloader_drop_last else math.ceil
    sizes = [
        size
        for size in range(saved.train_batch_size, step_size + 1, saved.train_batch_size)
        if step_size % size == 0
    ]
    fractions = [steps * step_size / size / max(1, rounded(rows / size)) for size in sizes]
    fractions.append(
        steps * accumulated / len(loader)
    )  # a loader of the user's may have batches of any size
    return any(
        math.isclose(saved.epoch, epochs + fraction, rel_tol=1e-12) for fraction in fractions
    )


def _saved_replicas(folder: Path) -> int:
    """By their random states. 0 if that does not show, as under DeepSpeed, which resumes at one layout only."""
    if is_transformers_own(folder):
        return len(list(folder.glob("rng_state*.pth")))
    if not (folder / MANIFEST).exists():
        return 0
    keys = tensors_in(read_index(folder / read_manifest(folder / MANIFEST)["shards"]))
    return len({key.split("/")[1] for key in keys if key.startswith("random/")})
