"""A `ShardedCache` as one safetensors file that does not depend on the layout. docs/checkpoints.md has the format."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..cache.layer import Layer, from_stored
from ..cache.store import UNKNOWN, UNRECORDED, Store
from ..parallel.communication.agreement import raise_on_all_ranks, roll_call
from ..parallel.communication.collectives import pad_to
from ..parallel.communication.group import Group
from ..parallel.saving.checksums import BLANK, SEAL, check_version, seal
from ..parallel.saving.files import open_safetensors, replacing, write_safetensors
from ..parallel.sharding.model_state import mesh_of
from .identity import difference, first_identity, settings_of, weights_of

FORMAT, VERSION = "tp-attention cache", 2


def read_header(path: str | os.PathLike) -> dict[str, Any]:
    """Of a file that is as it was written."""
    metadata = open_safetensors(path).metadata() or {}
    if FORMAT not in metadata:
        raise ValueError(f"{path} is not a saved ShardedCache")
    try:
        header = dict(json.loads(metadata[FORMAT]))
    except (ValueError, TypeError, RecursionError):
        header = {}
    check_version(path, "cache", header.get("version"), VERSION, SEAL in metadata)
    for key, kind in {"length": int, "batch_size": int, "notes": dict, "model": dict}.items():
        if type(header.get(key)) is not kind or (kind is int and header[key] < 0):
            raise ValueError(f"{path} is damaged: its header has no valid {key}")
    return header


def check_target(path: str | os.PathLike) -> None:
    """A save replaces an earlier cache, even a damaged one, and nothing else."""
    if os.path.exists(path) and os.path.getsize(path):
        with open(path, "rb") as file:
            size = int.from_bytes(file.read(8), "little")
            if size > 10**8 or f'"{FORMAT}"'.encode() not in file.read(size):
                raise FileExistsError(
                    f"{path} exists and is no saved cache, so it is not replaced; use another name"
                )


def save(store: Store, model: nn.Module, path: str | os.PathLike, notes: dict[str, str]) -> None:
    mesh = mesh_of(model)
    roll_call(mesh, mesh.cp_tp, "ShardedCache.save")
    store.settle()
    rows, length = store.rows or store.sequences, int(store.lengths[0, 0])
    store.check_room(rows, 0)
    identity = settings_of(model) | weights_of(model)
    header = {
        "version": VERSION,
        "model": identity,
        "length": length,
        "batch_size": rows,
        "notes": notes,
    }
    ids = store.ids[:rows, :length].cpu()
    tensors = {"token_ids": ids.masked_fill(ids == UNRECORDED, UNKNOWN)}
    for index, layer in enumerate(store.layers):
        tokens = range(int(store.oldest[index].max()), length)
        for name, tensor in zip(("states", "exponents"), layer.tensors, strict=False):
            if (whole := _gather(mesh.cp_tp, layer, tensor[:, :rows], tokens)) is not None:
                tensors[f"layers.{index}.{name}"] = whole
    with raise_on_all_ranks(mesh.cp_tp):
        if mesh.cp_tp.rank == 0:
            check_target(path)
            with replacing(Path(path)) as draft:
                write_safetensors(tensors, draft, {FORMAT: json.dumps(header), SEAL: BLANK})
                seal(draft)


def load(store: Store, model: nn.Module, path: str | os.PathLike) -> dict[str, str]:
    mesh = mesh_of(model)
    roll_call(mesh, mesh.cp_tp, "ShardedCache.load")
    with raise_on_all_ranks(mesh.cp_tp):
        header, file = read_header(path), open_safetensors(path)
    rows, length = header["batch_size"], header["length"]
    identity = (
        first_identity(model) if header["version"] == 1 else settings_of(model) | weights_of(model)
    )
    with raise_on_all_ranks(mesh.cp_tp):
        if reason := difference({"weights": None} | header["model"], identity):
            raise ValueError(f"{path} was saved from another model: {reason}")
        if rows > store.sequences:
            raise ValueError(f"{path} has batch_size={rows}, and this cache {store.sequences}")
        if length > store.max_tokens:
            raise ValueError(
                f"{path} holds {length} tokens, more than max_tokens={store.max_tokens}"
            )
        _check_tensors(path, file, store, rows, length)
    store.crop(0)
    names, oldest = set(file.keys()), []
    for index, layer in enumerate(store.layers):
        share = (slice(None), slice(None), slice(layer.heads.kv.start, layer.heads.kv.stop))
        states, exponents = (
            file.get_slice(key)[share].to(store.device) if key in names else None
            for key in (f"layers.{index}.states", f"layers.{index}.exponents")
        )
        assert states is not None
        states = from_stored(
            states, exponents, states.dtype if exponents is None else torch.float32
        )
        oldest.append(length - states.shape[3])
        layer.write(states[0], states[-1], slice(0, rows), oldest[-1])
    store.adopt(
        rows, length, oldest, file.get_tensor("token_ids") if "token_ids" in names else None
    )
    return header["notes"]


def _gather(group: Group, layer: Layer, tensor: Tensor, tokens: range) -> Tensor | None:
    """All heads of `tokens`, in order, on the first rank's CPU."""
    runs = [slots for slots, _ in layer.spans(tokens, len(tokens))] or [slice(0, 0)]
    pieces = [tensor[:, :, :, slots].cpu().view(torch.uint8) for slots in runs]
    own, held = torch.cat(pieces, 3), len(tokens)  # as bytes, since gloo has no fp8
    places = group.gather_objects(
        (layer.heads.kv, slice(layer.turn, held, layer.stride), own.shape[3])
    )
    own = pad_to(
        pad_to(own, 2, max(len(place[0]) for place in places)), 3, max(place[2] for place in places)
    )
    parts = group.all_gather(own)
    if group.rank:
        return None
    whole = own.new_empty(*own.shape[:2], places[-1][0].stop, held, *own.shape[4:])
    for part, (heads, columns, count) in zip(parts, places, strict=True):
        whole[:, :, heads.start : heads.stop, columns] = part[:, :, : len(heads), :count]
    return whole.view(tensor.dtype)


def _check_tensors(
    path: str | os.PathLike, file: safe_open, store: Store, rows: int, length: int
) -> None:
    """Format 1 has no checksum, so its header may not describe its tensors."""
    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    fits = shapes.get("token_ids", [rows, length]) == [rows, length]
    for index, layer in enumerate(store.layers):
        name = f"layers.{index}.states"
        shape = shapes.get(name, [])
        expected = [
            len(layer.states),
            rows,
            layer.heads.plan[-1].kv.stop,
            *shape[3:4],
            layer.states.shape[-1],
        ]
        fits = fits and shape == expected and len(shape) == 5
        fits = fits and length - layer.first_needed(length) <= shape[3] <= length
        is_fp8 = fits and file.get_slice(name).get_dtype() == "F8_E4M3"
        fits = fits and shapes.get(f"layers.{index}.exponents") == (shape[:4] if is_fp8 else None)
    if not fits:
        raise ValueError(
            f"{path} is damaged: its tensors are not those of {rows} rows of {length} tokens"
        )
