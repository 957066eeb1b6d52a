"""Checkpoints that load at any layout. docs/checkpoints.md has the format."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from ..communication.agreement import raise_on_all_ranks, roll_call
from ..communication.group import Group
from ..layers.randomness import generators
from ..sharding.inventory import Entry, entries, local_part
from ..sharding.model_state import access_to, mesh_of
from ..training.guards.weights import note_origins
from .checksums import check_files, checksum
from .manifest import MANIFEST, begin, commit, read_manifest
from .optimizer_state import check_optimizer, describe_optimizer, pieces_to_read, restore_optimizer
from .pieces import (
    TensorBox,
    is_partitioned,
    piece_of,
    read_index,
    read_pieces,
    share_shape,
    tensors_in,
    write_pieces,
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
    """Save weights, optimizer state and random state. Every rank must call it, on a folder that all of them see.

    The checkpoint that `folder` holds stays until the new one is whole. `extra` is anything that JSON can hold.
    `frozen=False` leaves out the parameters that do not train, as under LoRA.
    """
    folder, mesh, read = Path(folder), mesh_of(model), access_to(model).read
    roll_call(mesh, mesh.world, "save_checkpoint")
    found = _chosen(model, frozen)
    pieces = {
        f"model/{entry.name}": piece_of(
            entry, mesh, entry.tensor if is_partitioned(entry) else read(entry.tensor).cpu()
        )
        for entry in found
    }
    for kind, generator in generators(mesh.device).items():
        pieces[f"random/{mesh.dp_rank}/{kind}"] = TensorBox.all_of(generator.get_state())
    manifest = {"frozen": frozen, "extra": json.loads(json.dumps(extra))}
    with raise_on_all_ranks(mesh.world):
        manifest["optimizer"] = optimizer and describe_optimizer(optimizer, found, mesh, pieces)
    if optimizer is not None:
        for numbers in mesh.world.gather_objects(manifest["optimizer"]["numbers"]):
            manifest["optimizer"]["numbers"] = numbers | manifest["optimizer"]["numbers"]

    data = folder / mesh.world.gather_objects(f"shards-{uuid.uuid4().hex[:8]}")[0]
    try:
        with raise_on_all_ranks(mesh.world):
            if mesh.rank == 0:
                begin(data)
        write_pieces(pieces, data, mesh.world)
        manifest |= _describe_files(data, mesh.world)
    except OSError:
        shutil.rmtree(data, ignore_errors=True)
        raise
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            commit(data, manifest)


def load_checkpoint(
    folder: str | os.PathLike, model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Restore what `save_checkpoint` saved, in any layout, and return its `extra`. Every rank must call it.

    Nothing changes until every rank has read all of its share.
    """
    folder, mesh = Path(folder), mesh_of(model)
    roll_call(mesh, mesh.world, "load_checkpoint")
    manifest = checked_manifest(folder, mesh.world)
    with raise_on_all_ranks(mesh.world):
        stored = tensors_in(read_index(folder / manifest["shards"]))
        found = {entry.name: entry for entry in _chosen(model, manifest["frozen"])}
        _check_weights(folder, found, stored)
        pieces = {}
        if optimizer is not None:
            check_optimizer(folder, manifest["optimizer"], optimizer, list(found.values()))
            pieces = pieces_to_read(optimizer, stored, found, mesh)
        for key, tensor in stored.items():
            kind, name, *_ = key.split("/")
            if kind == "model":
                share = torch.empty(share_shape(found[name]), dtype=tensor.properties.dtype)
                pieces[key] = piece_of(found[name], mesh, share)
            elif (kind, name) == ("random", str(mesh.dp_rank)):
                pieces[key] = TensorBox.all_of(
                    torch.empty(tensor.size, dtype=tensor.properties.dtype)
                )
        read_pieces(pieces, folder / manifest["shards"])

    access = access_to(model)
    for name, entry in found.items():
        piece = pieces.pop(f"model/{name}", None)
        share = torch.zeros(share_shape(entry)) if piece is None else piece.tensor
        local_part(entry.tensor).copy_(share) if is_partitioned(entry) else access.write(
            entry.tensor, share
        )
    access.finish_writing()
    note_origins(model)
    for kind, generator in generators(mesh.device).items():
        if state := pieces.get(f"random/{mesh.dp_rank}/{kind}"):
            generator.set_state(state.tensor)
    if optimizer is not None:
        restore_optimizer(optimizer, manifest["optimizer"], found, pieces)
    return manifest["extra"]


def checked_manifest(folder: Path, group: Group) -> dict[str, Any]:
    """The description of a checkpoint whose files are as they were written. Each rank reads some of them."""
    with raise_on_all_ranks(group):
        manifest = read_manifest(folder / MANIFEST)
        data = folder / manifest["shards"]
        for name, size in manifest["files"].items():
            if not (file := data / name).exists():
                raise FileNotFoundError(f"the checkpoint is incomplete: {file} is missing")
            if file.stat().st_size != size:
                raise ValueError(
                    f"{file} is truncated or changed: it has {file.stat().st_size} bytes, not {size}"
                )
        check_files(
            data, dict(list(manifest.get("checksums", {}).items())[group.rank :: group.size])
        )
    return manifest


def _describe_files(data: Path, group: Group) -> dict[str, dict]:
    with raise_on_all_ranks(group):
        for name in (
            ()
            if group.rank
            else {place.relative_path for place in read_index(data).storage_data.values()}
        ):
            (data / name).stat()  # fails if the ranks share no file system
        own = [
            *data.glob(f"__{group.rank}_*.distcp"),
            *([] if group.rank else [data / ".metadata"]),
        ]
        found = {path.name: (path.stat().st_size, checksum(path)) for path in own}
    found = {name: facts for each in group.gather_objects(found) for name, facts in each.items()}
    return {
        "files": {name: size for name, (size, _) in found.items()},
        "checksums": {name: value for name, (_, value) in found.items()},
    }


def _chosen(model: nn.Module, frozen: bool) -> list[Entry]:
    found = entries(model, ties=False)
    return [
        e
        for e in found
        if frozen or e.tensor.requires_grad or not isinstance(e.tensor, nn.Parameter)
    ]


def _check_weights(
    folder: Path, found: dict[str, Entry], stored: dict[str, TensorStorageMetadata]
) -> None:
    shapes = {
        key.removeprefix("model/"): tuple(t.size)
        for key, t in stored.items()
        if key.startswith("model/")
    }
    if missing := [
        name for name, entry in found.items() if name not in shapes and not entry.zero_if_missing
    ]:
        raise ValueError(f"{folder} is another model's checkpoint: it lacks {some(missing)}")
    if unexpected := [name for name in shapes if name not in found]:
        raise ValueError(
            f"{folder} is another model's checkpoint: this one has no {some(unexpected)}"
        )
    for name, entry in found.items():
        if shapes.get(name, entry.shape) != entry.shape:
            raise ValueError(
                f"{name} has shape {shapes[name]} in {folder}, and {entry.shape} in this model"
            )
