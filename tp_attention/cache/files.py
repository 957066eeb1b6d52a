"""A `ShardedCache` as one safetensors file that does not depend on the layout. docs/checkpoints.md has the format."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..parallel.agreement import roll_call, together
from ..parallel.collectives import pad_to
from ..parallel.files import open_safetensors, replacing, write_safetensors
from ..parallel.inventory import access_to, entries
from .layer import ShardedLayer, decode

FORMAT, VERSION = "tp-attention cache", 1


def read_header(path: str | os.PathLike) -> dict[str, Any]:
    header = json.loads((open_safetensors(path).metadata() or {}).get(FORMAT, "null"))
    if header is None:
        raise ValueError(f"{path} is not a saved ShardedCache")
    if header["version"] > VERSION:
        raise ValueError(f"{path} has cache format {header['version']}; this release reads up to {VERSION}")
    return header


def save(cache: Any, path: str | os.PathLike, notes: dict[str, str]) -> None:
    mesh = cache.mesh
    roll_call(mesh, mesh.tp_host, "ShardedCache.save")
    length = cache.get_seq_length()
    header = {"version": VERSION, "model": _identity(cache), "length": length, "batch_size": cache.rows, "notes": notes}
    tensors = {}
    for index, layer in enumerate(cache.layers):
        for name, store in (("states", layer.states), ("exponents", layer.exponents)):
            if store is not None and (whole := _gather(cache, layer, store)) is not None:
                tensors[f"layers.{index}.{name}"] = whole
    with together(mesh.tp_host):
        if mesh.tp_rank == 0:
            with replacing(Path(path)) as draft:
                write_safetensors(tensors, draft, {FORMAT: json.dumps(header)})


def load(cache: Any, path: str | os.PathLike) -> dict[str, str]:
    roll_call(cache.mesh, cache.mesh.tp_host, "ShardedCache.load")
    identity = _identity(cache)
    with together(cache.mesh.tp_host):
        header, file = read_header(path), open_safetensors(path)
        length = header["length"]
        for aspect, value in identity.items():
            if header["model"][aspect] != value:
                raise ValueError(f"{path} was saved from another model: its {aspect} differ")
        if header["batch_size"] != cache.rows:
            raise ValueError(f"{path} has batch_size={header['batch_size']}, and this cache {cache.rows}")
        if length > cache.max_tokens:
            raise ValueError(f"{path} holds {length} tokens, more than max_tokens={cache.max_tokens}")
    for index, layer in enumerate(cache.layers):
        share = (slice(None), slice(None), slice(layer.kv_heads.start, layer.kv_heads.stop))
        states, exponents = (
            file.get_slice(key)[share].to(layer.states.device) if key in file.keys() else None  # noqa: SIM118
            for key in (f"layers.{index}.states", f"layers.{index}.exponents")
        )
        assert states is not None
        layer.length, layer.oldest = 0, length - states.shape[3]
        layer.write(*decode(states, exponents, states.dtype if exponents is None else torch.float32), layer.oldest)
        layer.advance(length)
    return header["notes"]


def _gather(cache: Any, layer: ShardedLayer, store: Tensor) -> Tensor | None:
    """All heads of the tokens that are held, in order, on the first rank's CPU."""
    host, held = cache.mesh.tp_host, layer.length - layer.oldest
    if layer.window:
        own = store[:, :, :, torch.arange(layer.oldest, layer.length, device=store.device) % layer.window]
    else:
        own = store[:, :, :, : layer.filled(layer.length)]
    places = host.gather_objects((layer.kv_heads, slice(layer.turn, held, layer.stride), own.shape[3]))
    own = own.cpu().view(torch.uint8)  # gloo has no fp8
    own = pad_to(pad_to(own, 2, max(len(place[0]) for place in places)), 3, max(place[2] for place in places))
    parts = host.all_gather(own)
    if host.rank:
        return None
    whole = own.new_empty(*own.shape[:2], places[-1][0].stop, held, *own.shape[4:])
    for part, (heads, tokens, count) in zip(parts, places, strict=True):
        whole[:, :, heads.start : heads.stop, tokens] = part[:, :, : len(heads), :count]
    return whole.view(store.dtype)


def _identity(cache: Any) -> dict[str, int]:
    """Checksums of all that decides K and V, equal at every TP size and for bfloat16 weights held in float32."""
    mesh, read = cache.mesh, access_to(cache.model).read
    sums: dict[str, int] = {}
    for entry in entries(cache.model, buffers=False, ties=False):
        bits = read(entry.tensor).bfloat16().view(torch.int16)
        sums[entry.name] = sum(int(rows.sum()) for rows in bits.flatten().split(1 << 24)) if entry.is_owned(mesh) else 0
    weights = [sum(shares) for shares in zip(*mesh.tp_host.gather_objects(list(sums.values())), strict=True)]
    layers = [
        [m.num_heads, m.num_kv_heads, m.head_dim, m.window, m.softcap, m.scaling, getattr(m.rope, "settings", None)]
        for m in cache.attentions
    ]
    facts = {"attention or RoPE settings": layers, "weights": sorted(weights)}
    return {aspect: zlib.crc32(json.dumps(value, sort_keys=True).encode()) for aspect, value in facts.items()}
