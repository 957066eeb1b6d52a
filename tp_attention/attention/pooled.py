"""Attention over a pool of sequences, in which a common prefix is stored once and read once for all its queries."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache.layer import Layer
from ..cache.reads import PoolPlacement, Read, visible
from ..cache.store import Store
from ..kernels.read_tables import ReadTables
from ..kernels.transfer import to_device
from ..positions.rotation import Rotation
from .batch import Batch
from .cached import SPAN, across_ranks
from .core.attend import attend
from .core.masks import Mask
from .core.parts import PartialAttention, ScoreSettings, finish, merge


class _Tile(NamedTuple):
    """This rank's part of a read. The queries of a token's group are rows of their KV head, side by side."""

    rows: slice
    slots: slice
    mask: Mask


def attend_pooled(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer_idx: int, scoring: ScoreSettings, window: int | None,
    rotation: Rotation | None,
) -> Tensor:  # fmt: skip
    """`attend_cached` for a pool. A layer with a `window` stores all tokens too, so any prefix serves later prompts."""
    placement = batch.placement
    assert isinstance(placement, PoolPlacement)
    if scoring.dropout:
        raise ValueError("an Engine is for inference and has no dropout; call model.eval()")
    layer = placement.store.layers[layer_idx]
    if placement.tables is not None:
        from ..kernels.jit.decode import append_and_attend

        stored = layer.states, layer.exponents, batch.positions, layer.turn, layer.stride, None
        rest = scoring.scale, scoring.softcap, placement.tables[window]
        part = across_ranks(
            q,
            layer,
            lambda q, _: PartialAttention(*append_and_attend(q, k, v, rotation, *stored, *rest)),
        )
        return finish(part, scoring, q.dtype)

    if placement.pieces is None:
        q, k, v = (x.transpose(0, 2) for x in (q, k, v))
    layer.scatter(k, v, *batch.once("writes", lambda: _writes(placement.places, layer)))
    if placement.pieces is None:
        return finish(_over_reads(q, layer, batch, scoring, window), scoring, q.dtype).transpose(
            0, 2
        )
    among_new = Mask(0, window, documents=[placement.pieces] if len(placement.pieces) > 1 else None)
    if not placement.reads:
        return attend(q, k, v, among_new, scoring)
    new = attend(q, k, v, among_new, scoring, return_lse=True)
    return finish(merge(_over_reads(q, layer, batch, scoring, window), new), scoring, q.dtype)


def make_tables(
    store: Store, window: int | None, *, rows: int, reads: int, pairs: int, is_shared: bool
) -> ReadTables:
    """Room for that many reads, in the form that the decode kernel takes. All layers of a pool have one shape."""
    layer = store.layers[0]
    kv_heads = len(layer.heads.kv)
    return ReadTables(
        rows=rows,
        reads=reads,
        pairs=pairs,
        is_shared=is_shared,
        kv_heads=kv_heads,
        group=layer.query_heads // kv_heads,
        head_bytes=layer.states.shape[4] * store.model_dtype.itemsize,
        window=window,
        device=store.device,
    )


def fill_tables(
    tables: ReadTables, layer: Layer, reads: list[Read], positions: np.ndarray, steps: int
) -> None:
    """With this rank's slots of what the queries at `positions` see in that many `steps`."""
    tables.fill(
        [
            (queries, range(slots.start, slots.stop), places.start - position)
            for queries, places, position in visible(reads, positions, tables.window, steps)
            for slots, _ in layer.spans(places, len(places))
        ]
    )


def _writes(places: np.ndarray, layer: Layer) -> tuple[Tensor | slice, Tensor]:
    """Which of the new tokens are this rank's, and their slots."""
    own, device = np.flatnonzero(places % layer.stride == layer.turn), layer.states.device
    return slice(None) if layer.stride == 1 else to_device(own, device), to_device(
        places[own] // layer.stride, device
    )


def _over_reads(
    q: Tensor, layer: Layer, batch: Batch, scoring: ScoreSettings, window: int | None
) -> PartialAttention:
    """One call for each read, and one merge for each depth of the tree."""
    placement, is_cut = batch.placement, layer.states.dtype != q.dtype or bool(scoring.softcap)
    assert isinstance(placement, PoolPlacement)

    def over_own_tokens(q: Tensor, _: range) -> PartialAttention:
        (heads, length, size), kv_heads = q.shape[1:], len(layer.heads.kv)
        group = heads // kv_heads
        rows = (
            q.unflatten(1, (kv_heads, group))
            .transpose(2, 3)
            .reshape(1, kv_heads, length * group, size)
        )
        levels = batch.once(
            (window, is_cut), lambda: _levels(placement, layer, window, group, is_cut)
        )

        def nothing(count: int) -> PartialAttention:
            out = rows.new_zeros(1, kv_heads, count, layer.values.shape[3])
            return PartialAttention(
                out, out[..., 0].to(torch.promote_types(q.dtype, torch.float32)) - torch.inf
            )

        def side_by_side(tiles: list[_Tile]) -> Iterator[PartialAttention]:
            done = 0
            for tile in tiles:
                if tile.rows.start > done:
                    yield nothing(tile.rows.start - done)
                k, v = layer.read(slice(0, 1), tile.slots, q.dtype)
                yield attend(rows[:, :, tile.rows], k, v, tile.mask, scoring, return_lse=True)
                done = tile.rows.stop
            if done < rows.shape[2]:
                yield nothing(rows.shape[2] - done)

        total = None
        for tiles in levels:
            part = PartialAttention(
                *(
                    torch.cat(x, 2) if x[1:] else x[0]
                    for x in zip(*side_by_side(tiles), strict=True)
                )
            )
            total = part if total is None else merge(total, part)
        assert total is not None
        return PartialAttention(
            *(x.unflatten(2, (length, group)).transpose(2, 3).flatten(1, 2) for x in total)
        )

    return across_ranks(q, layer, over_own_tokens)


def _levels(
    placement: PoolPlacement, layer: Layer, window: int | None, group: int, is_cut: bool
) -> list[list[_Tile]]:
    """The tiles, in lists within which no two have a row in common."""
    levels: list[list[_Tile]] = [[]]
    depths, device = np.zeros(len(placement.positions), int), layer.states.device
    for queries, places, position in visible(placement.reads, placement.positions, window):
        own = slice(queries.start, queries.stop)
        for slots, held in layer.spans(places, SPAN if is_cut else len(places)):
            mask = Mask()
            firsts = (
                placement.positions[own] - (window or 0) + 1 + places.start - position
            )  # that the queries see
            if window and firsts.max() > held.start:
                tokens = torch.arange(held.start, held.stop, held.step, device=device)
                mask = Mask(
                    given=(tokens >= to_device(firsts.repeat(group), device)[:, None])[None, None]
                )
            if depths[own.start] == len(levels):
                levels.append([])
            levels[depths[own.start]].append(
                _Tile(slice(own.start * group, own.stop * group), slots, mask)
            )
            depths[own] += 1
    return levels
