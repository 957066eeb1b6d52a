"""A `ShardedCache` as one safetensors file that does not depend on the layout. docs/checkpoints.md has the format."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.grouped_query import GroupedQueryAttention
from ..cache.layer import Layer, from_stored
from ..cache.store import Store
from ..parallel.agreement import roll_call, together
from ..parallel.collectives import pad_to
from ..parallel.group import Group
from ..parallel.inventory import entries
from ..parallel.model_state import access_to, mesh_of
from ..parallel.saving.files import open_safetensors, replacing, write_safetensors

FORMAT, VERSION = "tp-attention cache", 1


def read_header(path: str | os.PathLike) -> dict[str, Any]:
    header = json.loads((open_safetensors(path).metadata() or {}).get(FORMAT, "null"))
    if header is None:
        raise ValueError(f"{path} is not a saved ShardedCache")
    if header["version"] > VERSION:
        raise ValueError(f"{path} has cache format {header['version']}; this release reads up to {VERSION}")
    return header


def save(store: Store, model: nn.Module, path: str | os.PathLike, notes: dict[str, str]) -> None:
    mesh = mesh_of(model)
    roll_call(mesh, mesh.tp, "ShardedCache.save")
    store.settle()
    rows, length = store.rows or store.sequences, int(store.lengths[0, 0])
    store.check_room(rows, 0)
    header = {"version": VERSION, "model": _identity(model), "length": length, "batch_size": rows, "notes": notes}
    tensors = {"token_ids": store.ids[:rows, :length].cpu()}
    for index, layer in enumerate(store.layers):
        tokens = range(int(store.oldest[index].max()), length)
        for name, tensor in zip(("states", "exponents"), layer.tensors, strict=False):
            if (whole := _gather(mesh.tp, layer, tensor[:, :rows], tokens)) is not None:
                tensors[f"layers.{index}.{name}"] = whole
    with together(mesh.tp):
        if mesh.tp_rank == 0:
            with replacing(Path(path)) as draft:
                write_safetensors(tensors, draft, {FORMAT: json.dumps(header)})


def load(store: Store, model: nn.Module, path: str | os.PathLike) -> dict[str, str]:
    mesh = mesh_of(model)
    roll_call(mesh, mesh.tp, "ShardedCache.load")
    identity = _identity(model)
    with together(mesh.tp):
        header, file = read_header(path), open_safetensors(path)
        rows, length = header["batch_size"], header["length"]
        for aspect, value in identity.items():
            if header["model"][aspect] != value:
                raise ValueError(f"{path} was saved from another model: its {aspect} differ")
        if rows > store.sequences:
            raise ValueError(f"{path} has batch_size={rows}, and this cache {store.sequences}")
        if length > store.max_tokens:
            raise ValueError(f"{path} holds {length} tokens, more than max_tokens={store.max_tokens}")
    store.crop(0)
    names, oldest = set(file.keys()), []
    for index, layer in enumerate(store.layers):
        share = (slice(None), slice(None), slice(layer.heads.kv.start, layer.heads.kv.stop))
        states, exponents = (
            file.get_slice(key)[share].to(store.device) if key in names else None
            for key in (f"layers.{index}.states", f"layers.{index}.exponents")
        )
        assert states is not None
        k, v = from_stored(states, exponents, states.dtype if exponents is None else torch.float32)
        oldest.append(length - states.shape[3])
        layer.write(k, v, slice(0, rows), oldest[-1])
    store.adopt(rows, length, oldest, file.get_tensor("token_ids") if "token_ids" in names else None)
    return header["notes"]


def _gather(group: Group, layer: Layer, tensor: Tensor, tokens: range) -> Tensor | None:
    """All heads of `tokens`, in order, on the first rank's CPU."""
    runs = [slots for slots, _ in layer.spans(tokens, len(tokens))] or [slice(0, 0)]
    pieces = [tensor[:, :, :, slots].cpu().view(torch.uint8) for slots in runs]
    own, held = torch.cat(pieces, 3), len(tokens)  # as bytes, since gloo has no fp8
    places = group.gather_objects((layer.heads.kv, slice(layer.turn, held, layer.stride), own.shape[3]))
    own = pad_to(pad_to(own, 2, max(len(place[0]) for place in places)), 3, max(place[2] for place in places))
    parts = group.all_gather(own)
    if group.rank:
        return None
    whole = own.new_empty(*own.shape[:2], places[-1][0].stop, held, *own.shape[4:])
    for part, (heads, columns, count) in zip(parts, places, strict=True):
        whole[:, :, heads.start : heads.stop, columns] = part[:, :, : len(heads), :count]
    return whole.view(tensor.dtype)


def _identity(model: nn.Module) -> dict[str, int]:
    """Checksums of all that decides K and V, equal at every TP size and for bfloat16 weights held in float32."""
    mesh, read = mesh_of(model), access_to(model).read
    sums: dict[str, int] = {}
    for entry in entries(model, buffers=False, ties=False):
        bits = read(entry.tensor).bfloat16().view(torch.int16)
        sums[entry.name] = sum(int(rows.sum()) for rows in bits.flatten().split(1 << 24)) if entry.is_owned(mesh) else 0
    weights = [sum(shares) for shares in zip(*mesh.tp.gather_objects(list(sums.values())), strict=True)]
    layers = [
        [m.num_heads, m.num_kv_heads, m.head_dim, m.window, m.softcap, m.scaling, getattr(m.rope, "settings", None)]
        for m in model.modules()
        if isinstance(m, GroupedQueryAttention)
    ]
    facts = {"attention or RoPE settings": layers, "weights": sorted(weights)}
    return {aspect: zlib.crc32(json.dumps(value, sort_keys=True).encode()) for aspect, value in facts.items()}
