"""Write and read the files of a `tpa.Trainer` folder that are in transformers' own formats."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.optim import Optimizer

from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.saving.checksums import checksum
from ...parallel.saving.files import (
    drafting,
    open_safetensors,
    replacing,
    write_pickle,
    write_safetensors,
)
from ...parallel.saving.manifest import MANIFEST
from ...parallel.saving.unsharded import load_unsharded_state
from ...parallel.saving.whole import full_state_dict, load_full_state_dict
from ...parallel.sharding.model_state import mesh_of
from ..weights.loading import load_weights
from ..weights.published import stored_tensors

SCHEDULER_FILE = "scheduler.pt"


def save_whole_model(folder: Path, model: Any, processor: Any, mesh: Mesh) -> None:
    """Write whole weights, and the tokenizer or processor if any. Every rank must call it."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        state = full_state_dict(model, rank0_only=True)
        with raise_on_all_ranks(mesh.world):
            if mesh.rank == 0:
                with replacing(folder / "model.safetensors") as draft:
                    write_safetensors(state, draft, {"format": "pt"})
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0 and processor is not None:
            with drafting(folder) as draft:
                processor.save_pretrained(draft)


def save_scheduler(folder: Path, scheduler: Any, mesh: Mesh) -> dict[str, str]:
    """Write the scheduler's state. Every rank must call it.

    Returns:
        The file's checksum by its name on rank 0, whose `extra` a checkpoint keeps.
    """
    checksums = {}
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            write_pickle(scheduler.state_dict(), folder / SCHEDULER_FILE)
            checksums[SCHEDULER_FILE] = checksum(folder / SCHEDULER_FILE)
    return checksums


def is_transformers_checkpoint(folder: Path) -> bool:
    """Whether transformers' own Trainer wrote `folder`. Ours writes no training_args.bin."""
    return (folder / "training_args.bin").exists() and not (folder / MANIFEST).exists()


def load_transformers_weights(folder: Path, model: nn.Module) -> None:
    """Load the weights that transformers' own Trainer saved. Every rank must call it."""
    with raise_on_all_ranks(mesh_of(model).world):
        if hasattr(model, "peft_config"):
            from .adapter_files import ADAPTER_FILES, fill_adapter

            _, weights_file = ADAPTER_FILES
            fill_adapter(model, open_safetensors(folder / weights_file), folder)
        elif isinstance(model, transformers.PreTrainedModel):
            load_weights(model, folder)
        else:
            state = {name: tensor[...] for name, tensor in stored_tensors(folder).items()}
            load_full_state_dict(model, state)


def load_transformers_optimizer(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    """Load the optimizer's state that transformers' own Trainer saved. Every rank must call it."""
    path = folder / "optimizer.pt"
    with raise_on_all_ranks(mesh_of(model).world):
        if not path.exists():
            raise ValueError(
                f"{folder} has no optimizer.pt, as after FSDP; "
                "load its weights with tpa.from_pretrained"
            )
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=True)
            load_unsharded_state(model, optimizer, state)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"cannot go on from {path}: {error}") from None
