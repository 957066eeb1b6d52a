"""Save and load a `ShardedCache` as one safetensors file that does not depend on the layout.

docs/checkpoints.md describes the format.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..cache.layer import Layer, from_stored
from ..cache.states import State
from ..cache.store import UNKNOWN, UNRECORDED, Store
from ..parallel.communication.agreement import raise_on_all_ranks, roll_call
from ..parallel.communication.collectives import pad_to
from ..parallel.communication.group import Group
from ..parallel.saving.checksums import BLANK, SEAL, check_version, seal
from ..parallel.saving.files import open_safetensors, replacing, write_safetensors
from ..parallel.sharding.model_state import mesh_of
from ..parallel.sharding.shards import Shard
from .identity import difference, format_1_identity, settings_of, weights_of

FORMAT = "tp-attention cache"
VERSION = 2

_HEADER_TYPES = {"length": int, "batch_size": int, "notes": dict, "model": dict}
_MAX_SAFETENSORS_HEADER_BYTES = 10**8

# A layer's states are (K and V, rows, KV heads, tokens, head_dim). Exponents lack the last.
_HEADS_DIM = 2
_TOKENS_DIM = 3


class _Share(NamedTuple):
    """Which part of a layer's whole tensor one rank holds."""

    heads: range
    tokens: slice
    num_tokens: int


def read_header(path: str | os.PathLike) -> dict[str, Any]:
    """Return the header of a saved cache. Refuse a file that is not as it was written."""
    metadata = open_safetensors(path).metadata() or {}
    if FORMAT not in metadata:
        raise ValueError(f"{path} is not a saved ShardedCache")
    try:
        header = dict(json.loads(metadata[FORMAT]))
    except (ValueError, TypeError, RecursionError):
        header = {}
    check_version(path, "cache", header.get("version"), VERSION, SEAL in metadata)
    for key, expected_type in _HEADER_TYPES.items():
        if type(header.get(key)) is not expected_type or (expected_type is int and header[key] < 0):
            raise ValueError(f"{path} is damaged: its header has no valid {key}")
    return header


def check_target(path: str | os.PathLike) -> None:
    """Refuse to save over anything but an earlier cache, which may be a damaged one."""
    if not os.path.exists(path) or not os.path.getsize(path):
        return
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > _MAX_SAFETENSORS_HEADER_BYTES or f'"{FORMAT}"'.encode() not in file.read(size):
            raise FileExistsError(
                f"{path} exists and is no saved cache, so it is not replaced; use another name"
            )


def save(store: Store, model: nn.Module, path: str | os.PathLike, notes: dict[str, str]) -> None:
    """Gather the store on the replica's first rank, which writes it. Every rank must call it."""
    mesh = mesh_of(model)
    replica = mesh.cp_tp
    roll_call(mesh, replica, "ShardedCache.save")
    store.settle()
    rows = store.rows or store.sequences
    length = int(store.lengths[0, 0])
    store.check_room(rows, 0)  # this refuses layers of different lengths

    header = {
        "version": VERSION,
        "model": settings_of(model) | weights_of(model),
        "length": length,
        "batch_size": rows,
        "notes": notes,
    }
    tensors = _gather_store(replica, store, rows, length)
    for name, shard, tensor in _state_tensors(store, rows):
        tensors[name] = shard.gather(tensor, mesh.tp).cpu()
    with raise_on_all_ranks(replica):
        if replica.rank == 0:
            check_target(path)
            with replacing(Path(path)) as draft:
                write_safetensors(tensors, draft, {FORMAT: json.dumps(header), SEAL: BLANK})
                seal(draft)


def load(store: Store, model: nn.Module, path: str | os.PathLike) -> dict[str, str]:
    """Fill the store with this rank's share of a file, and return the file's notes.

    Every rank must call it. The store is not touched until the file has passed all checks.
    """
    mesh = mesh_of(model)
    replica = mesh.cp_tp
    roll_call(mesh, replica, "ShardedCache.load")
    with raise_on_all_ranks(replica):
        header = read_header(path)
        file = open_safetensors(path)
    rows = header["batch_size"]
    length = header["length"]
    if header["version"] == 1:
        identity = format_1_identity(model)
    else:
        identity = settings_of(model) | weights_of(model)

    with raise_on_all_ranks(replica):
        _check_header(path, header, identity, store)
        if not _has_expected_tensors(file, store, rows, length):
            raise ValueError(
                f"{path} is damaged: its tensors are not those of {rows} rows of {length} tokens"
            )

    store.crop(0)
    oldest = []
    for index, layer in enumerate(store.layers):
        states = _read_states(file, index, layer.heads.kv, store.device)
        first_token = length - states.shape[_TOKENS_DIM]  # a sliding layer has only its last ones
        layer.write(states[0], states[-1], slice(0, rows), first_token)
        oldest.append(first_token)
    for name, shard, tensor in _state_tensors(store, rows):
        tensor.copy_(shard.take(file.get_slice(name)))
    ids = file.get_tensor("token_ids") if _has(file, "token_ids") else None
    store.adopt(rows, length, oldest, ids)
    return header["notes"]


def _state_tensors(store: Store, rows: int) -> Iterator[tuple[str, Shard, Tensor]]:
    """Yield the parts of the recurrent states: the name in a file, the split, and this rank's."""
    for index, layer in enumerate(store.states):
        for part, shard, tensor in zip(State._fields, layer.shape, layer.read(rows), strict=True):
            yield (
                f"recurrent.{index}.{part}",
                replace(shard, shape=(rows, *shard.shape[1:])),
                tensor,
            )


def _gather_store(replica: Group, store: Store, rows: int, length: int) -> dict[str, Tensor]:
    """Return the file's tensors. Only the first rank gets those of the layers."""
    ids = store.ids[:rows, :length].cpu()
    tensors = {"token_ids": ids.masked_fill(ids == UNRECORDED, UNKNOWN)}
    for index, layer in enumerate(store.layers):
        tokens = range(int(store.oldest[index].max()), length)
        # Only an fp8 layer has exponents.
        for name, tensor in zip(("states", "exponents"), layer.tensors, strict=False):
            whole = _gather_tensor(replica, layer, tensor[:, :rows], tokens)
            if whole is not None:
                tensors[f"layers.{index}.{name}"] = whole
    return tensors


def _gather_tensor(replica: Group, layer: Layer, tensor: Tensor, tokens: range) -> Tensor | None:
    """Return all heads of `tokens`, in order, on the first rank's CPU, and None on the others."""
    runs = [slots for slots, _ in layer.spans(tokens, len(tokens))] or [slice(0, 0)]
    # They travel as bytes, since gloo has no fp8.
    pieces = [tensor[:, :, :, slots].cpu().view(torch.uint8) for slots in runs]
    own = torch.cat(pieces, _TOKENS_DIM)
    own_tokens = slice(layer.turn, len(tokens), layer.stride)
    shares = replica.gather_objects(_Share(layer.heads.kv, own_tokens, own.shape[_TOKENS_DIM]))

    own = pad_to(own, _HEADS_DIM, max(len(share.heads) for share in shares))
    own = pad_to(own, _TOKENS_DIM, max(share.num_tokens for share in shares))
    padded_parts = replica.all_gather(own)
    if replica.rank != 0:
        return None

    shape = list(own.shape)
    shape[_HEADS_DIM] = shares[-1].heads.stop
    shape[_TOKENS_DIM] = len(tokens)
    whole = own.new_empty(shape)
    for padded, share in zip(padded_parts, shares, strict=True):
        part = padded[:, :, : len(share.heads), : share.num_tokens]
        whole[:, :, share.heads.start : share.heads.stop, share.tokens] = part
    return whole.view(tensor.dtype)


def _read_states(file: safe_open, index: int, heads: range, device: torch.device) -> Tensor:
    """Read those heads of one layer. States in fp8 are scaled back, to float32."""

    def read(name: str) -> Tensor:
        return file.get_slice(name)[:, :, heads.start : heads.stop].to(device)

    states = read(f"layers.{index}.states")
    if not _has(file, f"layers.{index}.exponents"):
        return states
    return from_stored(states, read(f"layers.{index}.exponents"), torch.float32)


def _check_header(
    path: str | os.PathLike, header: dict[str, Any], identity: dict[str, Any], store: Store
) -> None:
    """Refuse a file of another model, or one that is too large for the store."""
    saved = {"weights": None} | header["model"]  # a header without weights matches no model
    if reason := difference(saved, identity):
        raise ValueError(f"{path} was saved from another model: {reason}")
    if header["batch_size"] > store.sequences:
        raise ValueError(
            f"{path} has batch_size={header['batch_size']}, and this cache {store.sequences}"
        )
    if header["length"] > store.max_tokens:
        raise ValueError(
            f"{path} holds {header['length']} tokens, more than max_tokens={store.max_tokens}"
        )


def _has_expected_tensors(file: safe_open, store: Store, rows: int, length: int) -> bool:
    """Say whether the tensors are what the header says. Format 1 has no checksum to ensure it."""
    if _shape_in(file, "token_ids") not in (None, [rows, length]):
        return False
    for name, shard, _ in _state_tensors(store, rows):
        if _shape_in(file, name) != list(shard.shape):
            return False
    for index, layer in enumerate(store.layers):
        shape = _shape_in(file, f"layers.{index}.states")
        if shape is None or len(shape) != 5:
            return False
        tokens = shape[_TOKENS_DIM]
        all_heads = layer.heads.plan[-1].kv.stop
        if shape != [len(layer.states), rows, all_heads, tokens, layer.states.shape[-1]]:
            return False
        if not length - layer.first_needed(length) <= tokens <= length:
            return False
        is_fp8 = file.get_slice(f"layers.{index}.states").get_dtype() == "F8_E4M3"
        exponents_shape = shape[:-1] if is_fp8 else None
        if _shape_in(file, f"layers.{index}.exponents") != exponents_shape:
            return False
    return True


def _shape_in(file: safe_open, name: str) -> list[int] | None:
    if not _has(file, name):
        return None
    return file.get_slice(name).get_shape()


def _has(file: safe_open, name: str) -> bool:
    return name in file.keys()  # noqa: SIM118 (it is no dict)
