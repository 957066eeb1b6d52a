"""Let `tpa.Trainer` resume in another layout: from the same row, and with agreeing random state."""

import math
import random
from pathlib import Path

import numpy as np
import transformers
from torch.utils.data import DataLoader
from transformers import TrainerState
from transformers.trainer_utils import has_length

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import share_rng
from ...parallel.saving.boxes import read_index, tensors_in
from ...parallel.saving.manifest import MANIFEST, read_manifest
from .trainer_files import is_transformers_checkpoint


def share_random_state(mesh: Mesh) -> None:
    """Give all ranks of a replica the random state of its first one.

    Trainer's files of random state go by rank, and these ranks may have been in different replicas.
    """
    share_rng(mesh.cp_tp, mesh.device)
    own = (random.getstate(), np.random.get_state())
    python_state, numpy_state = mesh.cp_tp.gather_objects(own)[0]
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def check_data_position(
    trainer: transformers.Trainer, loader: DataLoader, folder: Path, mesh: Mesh
) -> None:
    """Refuse to resume from `folder` if the run would skip or repeat rows.

    Trainer works out its position in the data from the step alone. That is right only if a step
    has as many rows as before.
    """
    args = trainer.args
    state_file = folder / "trainer_state.json"
    if args.ignore_data_skip or not state_file.exists():
        return
    saved = TrainerState.load_from_json(str(state_file))
    if saved.epoch is None or not saved.train_batch_size:
        return

    splits_batches = trainer.accelerator.split_batches  # then the replicas share one batch
    replicas = 1 if splits_batches else mesh.dp_size
    rows_at_once = args.train_batch_size * replicas
    if has_length(loader):
        is_same = _reaches_saved_epoch(trainer, loader, saved, rows_at_once)
    else:  # a stream has no epoch to go by
        saved_replicas = 1 if splits_batches else _saved_replicas(folder)
        is_same = saved.train_batch_size * (saved_replicas or replicas) == rows_at_once
    if not is_same:
        raise ValueError(
            f"{folder} was saved with another number of rows in a step or in the data, so this run "
            f"would skip or repeat some. A step now has {args.train_batch_size} × "
            f"{args.gradient_accumulation_steps} × {replicas} (per_device_train_batch_size × "
            "gradient_accumulation_steps × replicas). Choose the first so that it has as many as "
            "before, or set ignore_data_skip=True to give up the place"
        )


def _reaches_saved_epoch(
    trainer: transformers.Trainer, loader: DataLoader, saved: TrainerState, rows_at_once: int
) -> bool:
    """Whether steps of today's size lead to the saved fraction of an epoch.

    Trainer counts that fraction in batches, and does not record how many rows a batch had over all
    replicas. So try each way in which a step could have been divided into batches.
    """
    accumulation_steps = trainer.args.gradient_accumulation_steps
    rows_in_step = rows_at_once * accumulation_steps
    rows_in_epoch = trainer.num_examples(loader)
    steps_in_epoch = math.ceil(len(loader) / accumulation_steps)
    whole_epochs, further_steps = divmod(saved.global_step, steps_in_epoch)
    rounded = math.floor if trainer.args.dataloader_drop_last else math.ceil

    # A loader of the user's may have batches of any size, so first count in today's batches.
    fractions = [further_steps * accumulation_steps / len(loader)]
    for rows_in_batch in range(saved.train_batch_size, rows_in_step + 1, saved.train_batch_size):
        if rows_in_step % rows_in_batch == 0:
            batches_done = further_steps * rows_in_step / rows_in_batch
            batches_in_epoch = max(1, rounded(rows_in_epoch / rows_in_batch))
            fractions.append(batches_done / batches_in_epoch)
    return any(
        math.isclose(saved.epoch, whole_epochs + fraction, rel_tol=1e-12) for fraction in fractions
    )


def _saved_replicas(folder: Path) -> int:
    """Count the replicas of a checkpoint by their random states.

    It is 0 if that does not show, as under DeepSpeed, which resumes at one layout only.
    """
    if is_transformers_checkpoint(folder):
        return len(list(folder.glob("rng_state*.pth")))
    if not (folder / MANIFEST).exists():
        return 0
    shards = folder / read_manifest(folder / MANIFEST)["shards"]
    names = tensors_in(read_index(shards))  # among them, random/DP_RANK/DEVICE_TYPE
    return len({name.split("/")[1] for name in names if name.startswith("random/")})
