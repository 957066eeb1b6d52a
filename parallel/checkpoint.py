"""Checkpoints that load at any layout. docs/checkpoints.md has the format."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .agreement import roll_call, together
from .files import replacing, sync
from .inventory import Entry, access_to, entries, local_part, mesh_of
from .mesh import Mesh
from .pieces import Piece, read_index, read_pieces, write_pieces
from .randomness import generators
from .state import some

FORMAT, VERSION, MANIFEST = "tp-attention checkpoint", 1, "checkpoint.json"


def save_checkpoint(
    folder: str | os.PathLike,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    frozen: bool = True,
) -> None:
    """Save weights, optimizer state and random state. Every rank must call it, on a folder that all of them see.

    The checkpoint that `folder` holds stays until the new one is whole. `extra` is anything that JSON can hold.
    `frozen=False` leaves out the parameters that do not train, as under LoRA.
    """
    folder, mesh, read = Path(folder), mesh_of(model), access_to(model).read
    roll_call(mesh, mesh.world_host, "save_checkpoint")
    found = _chosen(model, frozen)
    pieces = {
        f"model/{entry.name}": _piece(entry, mesh, entry.tensor if _is_cut(entry) else read(entry.tensor).cpu())
        for entry in found
    }
    for kind, generator in generators(mesh.device).items():
        pieces[f"random/{mesh.dp_rank}/{kind}"] = Piece.all_of(generator.get_state())
    manifest = {"format": FORMAT, "version": VERSION, "frozen": frozen, "extra": json.loads(json.dumps(extra))}
    with together(mesh.world_host):
        manifest["optimizer"] = optimizer and _describe_optimizer(optimizer, found, mesh, pieces)

    data = folder / mesh.world_host.gather_objects(f"shards-{uuid.uuid4().hex[:8]}")[0]
    try:
        write_pieces(pieces, data, mesh.world_host)
    except OSError:
        shutil.rmtree(data, ignore_errors=True)
        raise
    with together(mesh.world_host):
        if mesh.rank == 0:
            _commit(folder, data, manifest)


def load_checkpoint(folder: str | os.PathLike, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Restore what `save_checkpoint` saved, at any TP × DP, and return its `extra`. Every rank must call it.

    Nothing changes until every rank has read all of its share.
    """
    folder, mesh = Path(folder), mesh_of(model)
    roll_call(mesh, mesh.world_host, "load_checkpoint")
    with together(mesh.world_host):
        manifest = read_manifest(folder)
        stored: dict[str, Any] = read_index(folder / manifest["shards"]).state_dict_metadata
        found = {entry.name: entry for entry in _chosen(model, manifest["frozen"])}
        _check_weights(folder, found, stored)
        if optimizer is not None:
            _check_optimizer(folder, manifest["optimizer"], optimizer, list(found.values()))
        pieces = {}
        for key, tensor in stored.items():
            kind, name, *_ = key.split("/")
            if kind == "model" or (kind == "optimizer" and optimizer is not None and tensor.size):
                share = torch.empty(_share_shape(found[name]), dtype=tensor.properties.dtype)
                pieces[key] = _piece(found[name], mesh, share)
            elif (kind == "optimizer" and optimizer is not None) or (kind, name) == ("random", str(mesh.dp_rank)):
                pieces[key] = Piece.all_of(torch.empty(tensor.size, dtype=tensor.properties.dtype))
        read_pieces(pieces, folder / manifest["shards"])

    access = access_to(model)
    for name, entry in found.items():
        share = pieces.pop(f"model/{name}").tensor
        local_part(entry.tensor).copy_(share) if _is_cut(entry) else access.write(entry.tensor, share)
    access.finish_writing()
    for kind, generator in generators(mesh.device).items():
        if state := pieces.get(f"random/{mesh.dp_rank}/{kind}"):
            generator.set_state(state.tensor)
    if optimizer is not None:
        _restore_optimizer(optimizer, manifest["optimizer"], found, pieces)
    return manifest["extra"]


def read_manifest(folder: Path) -> dict[str, Any]:
    """The description of a checkpoint whose files are all there."""
    path = folder / MANIFEST
    if not path.exists():
        raise FileNotFoundError(f"{folder} holds no complete checkpoint: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} does not describe a {FORMAT}")
    if manifest["version"] > VERSION:
        raise ValueError(f"{folder} has checkpoint format {manifest['version']}; this release reads up to {VERSION}")
    for name, size in manifest["files"].items():
        file = folder / manifest["shards"] / name
        if not file.exists():
            raise FileNotFoundError(f"the checkpoint is incomplete: {file} is missing")
        if file.stat().st_size != size:
            raise ValueError(f"{file} is truncated or changed: it has {file.stat().st_size} bytes, not {size}")
    return manifest


def _commit(folder: Path, data: Path, manifest: dict[str, Any]) -> None:
    names = {".metadata", *(place.relative_path for place in read_index(data).storage_data.values())}
    files = {name: (data / name).stat().st_size for name in sorted(names)}  # fails if ranks share no file system
    sync(data)
    with replacing(folder / MANIFEST) as draft:
        draft.write_text(json.dumps(manifest | {"shards": data.name, "files": files}, indent=1))
    for stale in folder.glob("shards-" + "[0-9a-f]" * 8):
        if stale != data:
            shutil.rmtree(stale, ignore_errors=True)


def _chosen(model: nn.Module, frozen: bool) -> list[Entry]:
    found = entries(model, ties=False)
    return [e for e in found if frozen or e.tensor.requires_grad or not isinstance(e.tensor, nn.Parameter)]


def _is_cut(entry: Entry) -> bool:
    """Whether FSDP2 has cut the TP rank's share again, into equal runs of rows."""
    return isinstance(entry.tensor, DTensor)


def _share_shape(entry: Entry) -> tuple[int, ...]:
    return tuple(getattr(entry.tensor, "ds_shape", None) or local_part(entry.tensor).shape)


def _piece(entry: Entry, mesh: Mesh, tensor: Tensor) -> Piece:
    """Where `tensor`, which is cut like `entry`, lies in the whole."""
    offsets = [0] * len(entry.shape)
    if entry.shard:
        offsets[entry.shard.dim] = entry.shard.own.start
    if _is_cut(entry):
        offsets[0] += mesh.dp_rank * -(-entry.tensor.shape[0] // mesh.dp_size)
    return Piece(local_part(tensor), tuple(offsets), entry.shape)


def _check_weights(folder: Path, found: dict[str, Entry], stored: dict[str, Any]) -> None:
    shapes = {key.removeprefix("model/"): tuple(t.size) for key, t in stored.items() if key.startswith("model/")}
    if missing := [name for name in found if name not in shapes]:
        raise ValueError(f"{folder} is another model's checkpoint: it lacks {some(missing)}")
    if unexpected := [name for name in shapes if name not in found]:
        raise ValueError(f"{folder} is another model's checkpoint: this one has no {some(unexpected)}")
    for name, entry in found.items():
        if shapes[name] != entry.shape:
            raise ValueError(f"{name} has shape {shapes[name]} in {folder}, and {entry.shape} in this model")


def _group_names(optimizer: Any, found: list[Entry]) -> list[list[str | None]]:
    """The parameters of each group by name; None for a frozen one that the checkpoint leaves out."""
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise ValueError("DeepSpeed holds the optimizer's state; use engine.save_checkpoint and load_checkpoint")
    names = {id(entry.tensor): entry.name for entry in found}
    if any(p.requires_grad and id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimizer has parameters that the model lacks; build it after sharding and wrapping")
    return [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def _describe_optimizer(optimizer: Any, found: list[Entry], mesh: Mesh, pieces: dict[str, Piece]) -> dict[str, Any]:
    """Add its tensors to `pieces`, and return the rest."""
    groups = [
        {key: value.item() if isinstance(value, Tensor) else value for key, value in group.items()} | {"params": names}
        for group, names in zip(optimizer.param_groups, _group_names(optimizer, found), strict=True)
    ]
    numbers = {}
    for entry in found:
        for name, value in optimizer.state.get(entry.tensor, {}).items():
            key = f"optimizer/{entry.name}/{name}"
            if value is None or isinstance(value, int | float):
                numbers[key] = value
            elif isinstance(value, Tensor) and value.ndim == 0:
                pieces[key] = Piece.all_of(local_part(value))
            elif isinstance(value, Tensor) and value.shape == entry.tensor.shape:
                pieces[key] = _piece(entry, mesh, value)
            else:
                raise ValueError(f"the optimizer's {name!r} is not element-wise, so it cannot move between layouts")
    return {"class": _class_name(optimizer), "groups": groups, "numbers": numbers}


def _class_name(optimizer: Any) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__  # accelerate wraps it


def _check_optimizer(folder: Path, saved: dict[str, Any] | None, optimizer: Any, found: list[Entry]) -> None:
    names = _group_names(optimizer, found)
    if saved is None:
        raise ValueError(f"{folder} was saved without an optimizer")
    if saved["class"] != _class_name(optimizer):
        raise ValueError(f"{folder} holds the state of {saved['class']}, not of {_class_name(optimizer)}")
    if [group["params"] for group in saved["groups"]] != names:
        raise ValueError(f"the optimizer in {folder} has other parameters, or groups them differently")


def _restore_optimizer(
    optimizer: Any, saved: dict[str, Any], found: dict[str, Entry], pieces: dict[str, Piece]
) -> None:
    by_name: dict[str | None, dict[str, Any]] = {}
    for key, value in (saved["numbers"] | {key: piece.tensor for key, piece in pieces.items()}).items():
        if key.startswith("optimizer/"):
            _, name, kind = key.split("/")
            if isinstance(value, Tensor) and value.ndim and _is_cut(found[name]):
                share, value = value, torch.empty_like(found[name].tensor, dtype=value.dtype)
                local_part(value).copy_(share)
            by_name.setdefault(name, {})[kind] = value
    state, groups = {}, optimizer.state_dict()["param_groups"]
    for group, stored in zip(groups, saved["groups"], strict=True):
        state |= {
            i: by_name[name] for i, name in zip(group["params"], stored["params"], strict=True) if name in by_name
        }
        # How the step is computed belongs to this run's device, not to the saved one's.
        kept = stored.keys() - {"params", "param_names", "fused", "foreach", "capturable"}
        group.update({key: tuple(stored[key]) if isinstance(stored[key], list) else stored[key] for key in kept})
    optimizer.load_state_dict({"state": state, "param_groups": groups})
