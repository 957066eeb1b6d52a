"""Attention over an `Engine`'s pool, in which a common prefix is stored once and read once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache.layer import Layer
from ..cache.reads import PoolPlacement, Read, trim_to_visible
from ..cache.store import Store
from ..kernels.read_tables import ReadTables, query_groups
from ..kernels.transfer import to_device
from ..positions.rotation import Rotation
from .batch import Batch
from .cached import SPAN
from .core.attend import attend
from .core.masks import Mask
from .core.parts import PartialAttention, ScoreSettings, finish, merge
from .core.splitting import join_results
from .spread import across_ranks


class _Tile(NamedTuple):
    """This rank's share of a read, or a span of that share.

    The query heads of a group count as more rows of their KV head. So a token has `group` adjacent
    rows, and a range of tokens is still one slice.
    """

    rows: slice
    slots: slice
    mask: Mask


def attend_pooled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    layer_idx: int,
    scoring: ScoreSettings,
    window: int | None,
    rotation: Rotation | None,
) -> Tensor:
    """Store the new K and V in the pool, and attend over all tokens so far, as `attend_cached`.

    q is (1, H, Q, D) in a prompt's pass, and (sequences, H, 1, D) in a decode step. A layer with a
    `window` stores all tokens too, so that any prefix can serve a later prompt.
    """
    placement = batch.placement
    assert isinstance(placement, PoolPlacement)
    if scoring.dropout:
        raise ValueError("an Engine is for inference and has no dropout; call model.eval()")
    layer = placement.store.layers[layer_idx]
    if placement.tables is not None:
        return _decode_with_kernel(
            q,
            k,
            v,
            rotation=rotation,
            layer=layer,
            positions=batch.positions,
            tables=placement.tables[window],
            scoring=scoring,
        )

    writes = ("writes", layer.stride, layer.turn)  # layers may differ in their KV heads
    own_tokens, slots = batch.once(writes, lambda: _find_writes(placement.places, layer))
    if placement.pieces is None:
        # A decode step's tokens become one row. They are stored first, and so read with the rest.
        layer.scatter(k.transpose(0, 2), v.transpose(0, 2), own_tokens, slots)
        part = _attend_reads(q.transpose(0, 2), layer, batch, scoring=scoring, window=window)
        return finish(part, scoring, q.dtype).transpose(0, 2)

    layer.scatter(k, v, own_tokens, slots)
    documents = [placement.pieces] if len(placement.pieces) > 1 else None
    among_new = Mask(0, window, documents=documents)
    if not placement.reads:
        return attend(q, k, v, among_new, scoring)
    over_new = attend(q, k, v, among_new, scoring, return_lse=True)
    over_stored = _attend_reads(q, layer, batch, scoring=scoring, window=window)
    return finish(merge(over_stored, over_new), scoring, q.dtype)


def make_tables(
    store: Store,
    layer: Layer,
    window: int | None,
    *,
    rows: int,
    reads: int,
    pairs: int,
    is_wide: bool,
) -> ReadTables:
    """Make room for that many reads of layers like `layer`, as the decode kernel takes them."""
    kv_heads = query_groups(layer.query_heads, layer.states)
    return ReadTables(
        rows=rows,
        reads=reads,
        pairs=pairs,
        is_wide=is_wide,
        kv_heads=kv_heads,
        group=layer.query_heads // kv_heads,
        head_bytes=layer.states.shape[4] * store.model_dtype.itemsize,
        window=window,
        device=store.device,
    )


def fill_tables(
    tables: ReadTables, layer: Layer, reads: list[Read], positions: np.ndarray, steps: int
) -> None:
    """Fill in this rank's slots of what the queries at `positions` see in that many `steps`."""
    lines = []
    for queries, places, position in trim_to_visible(reads, positions, tables.window, steps):
        shift = places.start - position  # from a token's position to its place
        for slots, _ in layer.spans(places, len(places)):
            lines.append((queries, range(slots.start, slots.stop), shift))
    tables.fill(lines)


def _decode_with_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    rotation: Rotation | None,
    layer: Layer,
    positions: Tensor,
    tables: ReadTables,
    scoring: ScoreSettings,
) -> Tensor:
    """Run the decode kernel, which finds each sequence's tokens in the `tables`."""
    from ..kernels.jit.decode import append_and_attend

    def over_own_tokens(q: Tensor, _heads: range) -> PartialAttention:
        out, lse = append_and_attend(
            q,
            k,
            v,
            rotation,
            layer.states,
            layer.exponents,
            positions,
            layer.turn,
            layer.stride,
            None,  # a pool has no padding
            scoring.scale,
            scoring.softcap,
            tables,
        )
        return PartialAttention(out, lse)

    return finish(across_ranks(q, layer, over_own_tokens), scoring, q.dtype)


def _find_writes(places: np.ndarray, layer: Layer) -> tuple[Tensor | slice, Tensor]:
    """Return which of the new tokens this rank stores, and their slots."""
    device = layer.states.device
    own = np.flatnonzero(places % layer.stride == layer.turn)
    slots = to_device(places[own] // layer.stride, device)
    if layer.stride == 1:
        return slice(None), slots
    return to_device(own, device), slots


def _attend_reads(
    q: Tensor, layer: Layer, batch: Batch, *, scoring: ScoreSettings, window: int | None
) -> PartialAttention:
    """Attend from q (1, H, Q, D) to the stored tokens that the batch reads.

    That takes one call for each read, and one merge for each depth of the tree of prefixes.
    """
    placement = batch.placement
    assert isinstance(placement, PoolPlacement)
    in_spans = layer.states.dtype != q.dtype or bool(scoring.softcap)

    def over_own_tokens(q: Tensor, _heads: range) -> PartialAttention:
        _, heads, length, size = q.shape
        kv_heads = len(layer.heads.kv)
        group = heads // kv_heads
        rows = q.unflatten(1, (kv_heads, group)).transpose(2, 3)  # (1, KV, Q, group, D)
        rows = rows.reshape(1, kv_heads, length * group, size)

        levels = batch.once(
            (window, in_spans, group, layer.stride, layer.turn),
            lambda: _find_levels(placement, layer, window=window, group=group, in_spans=in_spans),
        )
        total = _attend_level(rows, layer, levels[0], scoring)
        for tiles in levels[1:]:
            total = merge(total, _attend_level(rows, layer, tiles, scoring))

        # (1, KV, Q × group, ...) -> (1, H, Q, ...)
        out = total.out.unflatten(2, (length, group)).transpose(2, 3).flatten(1, 2)
        lse = total.lse.unflatten(2, (length, group)).transpose(2, 3).flatten(1, 2)
        return PartialAttention(out, lse)

    return across_ranks(q, layer, over_own_tokens)


def _attend_level(
    rows: Tensor, layer: Layer, tiles: list[_Tile], scoring: ScoreSettings
) -> PartialAttention:
    """Attend from all `rows` (1, KV, Q × group, D), each to the one of the `tiles` that has it."""
    parts = []
    done = 0
    for tile in tiles:
        if tile.rows.start > done:
            parts.append(_attend_nothing(rows, tile.rows.start - done, layer))
        k, v = layer.read(slice(0, 1), tile.slots, rows.dtype)
        parts.append(attend(rows[:, :, tile.rows], k, v, tile.mask, scoring, return_lse=True))
        done = tile.rows.stop
    if done < rows.shape[2]:
        parts.append(_attend_nothing(rows, rows.shape[2] - done, layer))
    return PartialAttention(*join_results(parts, 2))


def _attend_nothing(rows: Tensor, count: int, layer: Layer) -> PartialAttention:
    """Return the result of `count` rows that see no key, which changes nothing in a merge."""
    out = rows.new_zeros(1, rows.shape[1], count, layer.values.shape[3])
    lse_dtype = torch.promote_types(rows.dtype, torch.float32)
    return PartialAttention(out, out.new_full(out.shape[:3], -torch.inf, dtype=lse_dtype))


def _find_levels(
    placement: PoolPlacement, layer: Layer, *, window: int | None, group: int, in_spans: bool
) -> list[list[_Tile]]:
    """Sort this rank's tiles into levels, within each of which no two have a row in common.

    With `in_spans`, no tile has more than `SPAN` tokens. There is always at least one level.
    """
    levels: list[list[_Tile]] = [[]]
    depths = np.zeros(len(placement.positions), int)  # in how many tiles each query is so far
    for queries, places, position in trim_to_visible(placement.reads, placement.positions, window):
        readers = slice(queries.start, queries.stop)
        rows = slice(queries.start * group, queries.stop * group)
        span_size = SPAN if in_spans else len(places)
        for slots, span_places in layer.spans(places, span_size):
            mask = Mask()
            if window:
                first_positions = placement.positions[readers] - window + 1
                first_places = first_positions + (places.start - position)
                mask = _window_mask(first_places, span_places, group, layer.states.device)
            depth = depths[queries.start]
            if depth == len(levels):
                levels.append([])
            levels[depth].append(_Tile(rows, slots, mask))
            depths[readers] += 1
    return levels


def _window_mask(first_places: np.ndarray, places: slice, group: int, device: torch.device) -> Mask:
    """Hide from each query those of the `places` that lie before the first that it sees."""
    if first_places.max() <= places.start:
        return Mask()
    columns = torch.arange(places.start, places.stop, places.step, device=device)
    first_by_row = to_device(first_places.repeat(group), device)
    is_seen = columns >= first_by_row[:, None]
    return Mask(given=is_seen[None, None])
