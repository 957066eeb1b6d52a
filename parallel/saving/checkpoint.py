"""Checkpoints that load at any layout of the ranks. docs/checkpoints.md describes the format.

A tensor's key is "model/NAME", "optimizer/NAME/KIND" or "random/DP_RANK/DEVICE_TYPE".
"""

import json
import os
import shutil
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..communication.agreement import raise_on_all_ranks, roll_call
from ..communication.group import Group
from ..communication.mesh import Mesh
from ..layers.randomness import generators
from ..sharding.inventory import Entry, entries, local_part
from ..sharding.model_state import access_to, mesh_of, name_in_text_model, state_of
from ..training.guards.weights import note_origins
from .boxes import (
    INDEX,
    StoredTensors,
    TensorBox,
    box_of,
    is_partitioned,
    read_boxes,
    read_index,
    share_shape,
    tensors_in,
    write_boxes,
)
from .checksums import check_files, checksum
from .manifest import MANIFEST, begin, commit, read_manifest
from .optimizer_state import (
    check_saved_optimizer,
    describe_optimizer,
    empty_optimizer_boxes,
    restore_optimizer,
)
from .whole import some


def save_checkpoint(
    folder: str | os.PathLike,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: object = None,
    frozen: bool = True,
) -> None:
    """Save the weights, the optimizer's state and the random state. Every rank must call it.

    Each rank writes its own shards. The checkpoint that `folder` holds stays until the new one is
    complete.

    Args:
        folder: A folder that all ranks see.
        model: The sharded model, which may be wrapped by `data_parallel`.
        optimizer: The model's optimizer.
        extra: Anything that JSON can hold, such as the step. `load_checkpoint` returns it.
        frozen: Whether to save the parameters that do not train. Under LoRA, False keeps the
            checkpoint small.

    Raises:
        OSError: On every rank, if any rank cannot write.
        ValueError: If the optimizer's state could not be loaded at another layout.
        RuntimeError: If a rank does not call it.
    """
    mesh = mesh_of(model)
    folder = Path(folder)
    roll_call(mesh, mesh.world, "save_checkpoint")
    saved_entries = _entries_in_checkpoint(model, frozen)
    boxes = _weight_boxes(model, saved_entries, mesh)
    for device_type, generator in generators(mesh.device).items():
        boxes[_random_key(mesh, device_type)] = TensorBox.all_of(generator.get_state())

    manifest = {"frozen": frozen, "extra": json.loads(json.dumps(extra)), "optimizer": None}
    if optimizer is not None:
        with raise_on_all_ranks(mesh.world):
            description, optimizer_boxes = describe_optimizer(optimizer, saved_entries, mesh)
        # Only one rank has the numbers of a parameter that was dealt out whole.
        for numbers in mesh.world.gather_objects(description["numbers"]):
            description["numbers"] = numbers | description["numbers"]
        manifest["optimizer"] = description
        boxes |= optimizer_boxes

    shards_folder = folder / mesh.world.gather_objects(f"shards-{uuid.uuid4().hex[:8]}")[0]
    try:
        with raise_on_all_ranks(mesh.world):
            if mesh.rank == 0:
                begin(shards_folder)
        write_boxes(boxes, shards_folder, mesh.world)
        manifest |= _describe_files(shards_folder, mesh.world)
    except OSError:
        shutil.rmtree(shards_folder, ignore_errors=True)
        raise
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            commit(shards_folder, manifest)


def load_checkpoint(
    folder: str | os.PathLike, model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Restore what `save_checkpoint` saved, at any layout of the ranks. Every rank must call it.

    Nothing changes until every rank has read all of its share.

    Args:
        folder: The checkpoint's folder.
        model: The sharded model, which may be wrapped by `data_parallel`.
        optimizer: An optimizer of the saved one's class, with the same groups of parameters. It
            gets the saved state and settings.

    Returns:
        The `extra` that was saved.

    Raises:
        OSError: On every rank, if the checkpoint is missing, incomplete or unreadable.
        ValueError: On every rank, if it is damaged, or belongs to another model or optimizer.
        RuntimeError: If a rank does not call it.
    """
    mesh = mesh_of(model)
    folder = Path(folder)
    roll_call(mesh, mesh.world, "load_checkpoint")
    manifest = checked_manifest(folder, mesh.world)
    shards_folder = folder / manifest["shards"]

    with raise_on_all_ranks(mesh.world):
        stored = tensors_in(read_index(shards_folder))
        found = _entries_in_checkpoint(model, manifest["frozen"])
        by_name, left_out = _by_name_in_checkpoint(model, found, stored)
        _check_weights_fit(folder, by_name, stored)
        in_optimizer = [*by_name.values(), *left_out]
        boxes = {}
        if optimizer is not None:
            check_saved_optimizer(folder, manifest["optimizer"], optimizer, in_optimizer)
            boxes = empty_optimizer_boxes(optimizer, stored, by_name, mesh)
        boxes |= _empty_boxes(stored, by_name, mesh)
        read_boxes(boxes, shards_folder)

    _restore_weights(model, by_name, boxes)
    for device_type, generator in generators(mesh.device).items():
        key = _random_key(mesh, device_type)
        if key in boxes:
            generator.set_state(boxes[key].tensor)
    if optimizer is not None:
        restore_optimizer(optimizer, manifest["optimizer"], in_optimizer, boxes)
    return manifest["extra"]


def checked_manifest(folder: Path, group: Group) -> dict[str, Any]:
    """Return a checkpoint's manifest, after checking that its files are as they were written.

    Every rank must call it, since each checks some of the files.
    """
    with raise_on_all_ranks(group):
        manifest = read_manifest(folder / MANIFEST)
        shards_folder = folder / manifest["shards"]
        for name, size in manifest["files"].items():
            file = shards_folder / name
            if not file.exists():
                raise FileNotFoundError(f"the checkpoint is incomplete: {file} is missing")
            actual = file.stat().st_size
            if actual != size:
                raise ValueError(
                    f"{file} is truncated or changed: it has {actual} bytes, not {size}"
                )
        checksums = list(manifest.get("checksums", {}).items())  # Format 1 has none.
        check_files(shards_folder, dict(checksums[group.rank :: group.size]))
    return manifest


def _entries_in_checkpoint(model: nn.Module, frozen: bool) -> list[Entry]:
    def is_frozen(entry: Entry) -> bool:
        return isinstance(entry.tensor, nn.Parameter) and not entry.tensor.requires_grad

    return [entry for entry in entries(model, ties=False) if frozen or not is_frozen(entry)]


def _by_name_in_checkpoint(
    model: nn.Module, found: list[Entry], stored: StoredTensors
) -> tuple[dict[str, Entry], list[Entry]]:
    """Return the entries that the checkpoint must hold by their names there, and the others.

    A multimodal model also takes a checkpoint of its text model alone. Its towers then stay as they
    are, and have no state in the optimizer.
    """
    state = state_of(model)
    is_of_text_model = state.text_model and not any(
        f".{state.text_model}." in key for key in stored
    )
    if not is_of_text_model:
        return {entry.name: entry for entry in found}, []
    by_name = {}
    left_out = []
    for entry in found:
        name = name_in_text_model(state, entry.name)
        if name is None:
            left_out.append(replace(entry, zero_if_missing=True))  # so its state may be missing
        else:
            by_name[name] = replace(entry, name=name)
    return by_name, left_out


def _random_key(mesh: Mesh, device_type: str) -> str:
    return f"random/{mesh.dp_rank}/{device_type}"


def _weight_boxes(model: nn.Module, saved_entries: list[Entry], mesh: Mesh) -> dict[str, TensorBox]:
    access = access_to(model)
    boxes = {}
    for entry in saved_entries:
        tensor = entry.tensor
        if not is_partitioned(entry):  # FSDP2's partitions are saved as they are.
            tensor = access.read(tensor).cpu()
        boxes[f"model/{entry.name}"] = box_of(entry, mesh, tensor)
    return boxes


def _describe_files(shards_folder: Path, group: Group) -> dict[str, dict]:
    """Return the sizes and checksums of all files. Each rank reads those that it has written."""
    with raise_on_all_ranks(group):
        own_files = list(shards_folder.glob(f"__{group.rank}_*.distcp"))
        if group.rank == 0:
            own_files.append(shards_folder / INDEX)
            locations = read_index(shards_folder).storage_data.values()
            for name in {location.relative_path for location in locations}:
                (shards_folder / name).stat()  # This fails if the ranks share no file system.
        own = [(file.name, file.stat().st_size, checksum(file)) for file in own_files]

    sizes = {}
    checksums = {}
    for files in group.gather_objects(own):
        for name, size, file_checksum in files:
            sizes[name] = size
            checksums[name] = file_checksum
    return {"files": sizes, "checksums": checksums}


def _check_weights_fit(folder: Path, by_name: dict[str, Entry], stored: StoredTensors) -> None:
    shapes = {
        key.removeprefix("model/"): tuple(tensor.size)
        for key, tensor in stored.items()
        if key.startswith("model/")
    }
    required = [name for name, entry in by_name.items() if not entry.zero_if_missing]
    missing = [name for name in required if name not in shapes]
    if missing:
        raise ValueError(f"{folder} is another model's checkpoint: it lacks {some(missing)}")
    unexpected = [name for name in shapes if name not in by_name]
    if unexpected:
        raise ValueError(
            f"{folder} is another model's checkpoint: this one has no {some(unexpected)}"
        )
    for name, entry in by_name.items():
        if name in shapes and shapes[name] != entry.shape:
            raise ValueError(
                f"{name} has shape {shapes[name]} in {folder}, and {entry.shape} in this model"
            )


def _empty_boxes(
    stored: StoredTensors, by_name: dict[str, Entry], mesh: Mesh
) -> dict[str, TensorBox]:
    """Make room for this rank's share of the weights, and for its replica's random state."""
    boxes = {}
    for key, tensor in stored.items():
        section, name, *_ = key.split("/")
        dtype = tensor.properties.dtype
        if section == "model":
            entry = by_name[name]
            boxes[key] = box_of(entry, mesh, torch.empty(share_shape(entry), dtype=dtype))
        elif section == "random" and name == str(mesh.dp_rank):
            boxes[key] = TensorBox.all_of(torch.empty(tensor.size, dtype=dtype))
    return boxes


def _restore_weights(
    model: nn.Module, by_name: dict[str, Entry], boxes: dict[str, TensorBox]
) -> None:
    """Copy the weights into the model. It takes them out of `boxes`, to free each at once."""
    access = access_to(model)
    for name, entry in by_name.items():
        box = boxes.pop(f"model/{name}", None)
        share = torch.zeros(share_shape(entry)) if box is None else box.tensor
        if is_partitioned(entry):
            local_part(entry.tensor).copy_(share)
        else:
            access.write(entry.tensor, share)
    access.finish_writing()
    note_origins(model)
