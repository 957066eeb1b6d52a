"""The decode kernel's trial: steps on a scratch store, by the kernel and by its plain twin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...attention.batch import Batch
from ...attention.cached import attend_cached
from ...attention.causal import CausalBlock
from ...attention.core.parts import ScoreSettings
from ...attention.pooled import attend_pooled, fill_tables, make_tables
from ...cache.layer import Layer, LayerShape
from ...cache.reads import PoolPlacement, find_reads
from ...cache.store import Placement, Store
from ...kernels import trial
from ...kernels.chip import why_no_triton
from ...kernels.read_tables import NARROW
from ...kernels.route import Case, Route, Scratch
from ...parallel.communication.group import Group
from ...parallel.sharding.heads import HeadShare, RankHeads
from ...positions.rotation import Rotation, scratch_rotation

_CACHE_ROWS = 2
_PADDED_CASE_TOKENS = 129  # on this rank, with the new one
_SOFTCAP = 2.0
_SINK_MEAN = 7  # near the log-sum-exp, so that an error in that shows in the output


@torch.compiler.disable
def why_no_kernels(
    attentions: Sequence[CausalBlock],
    replica: Group,
    pooled: bool,
    store: Store,
    dtype: torch.dtype,
) -> str | None:
    """Return what keeps the steps on `store` from the kernel, in any layer on any rank.

    Every rank must call it. They must agree because the kernel and its twin exchange different
    tensors, and only the kernel can be replayed. `dtype` is autocast's, under which a norm may
    still give queries in the model's dtype, so both are tried.
    """
    routes = []
    for attention, layer in zip(attentions, store.layers, strict=True):
        window = attention.window if pooled else layer.window
        for query_dtype in (dtype, store.model_dtype):
            route = DecodeRoute(
                device=store.device,
                dtype=query_dtype,
                stored=store.dtype,
                head_size=layer.states.shape[4],
                heads=layer.query_heads,
                kv_heads=len(layer.heads.kv),
                spread=layer.stride if layer.stride > 1 else 0,
                rotated=attention.rotated_channels(),
                window=bool(window),
                softcap=bool(attention.softcap),
                latent=attention.cache_shape().latent,
                pooled=pooled,
            )
            routes.append(route)
    return trial.why_dropped(routes, replica.gather_objects)


class _Stores(NamedTuple):
    """Two stores of one layer with the same contents, for the kernel and for its twin."""

    fast: Store
    twin: Store


@dataclass(frozen=True)
class DecodeRoute(Route):
    """One kind of call of the decode kernel."""

    name = "the decode kernel"
    spares_the_host = True  # its twin cannot be replayed from a graph

    stored: torch.dtype  # of K and V
    head_size: int
    heads: int
    kv_heads: int
    spread: int  # over how many ranks the tokens are; 0 if this one has all
    rotated: int  # how many channels RoPE turns
    window: bool
    softcap: bool
    latent: int | None  # how many channels of a key are its value
    pooled: bool

    def why_not(self) -> str | None:
        return why_no_triton(self.device, self.dtype, self.stored)

    def coarsest_dtype(self) -> torch.dtype:
        return max(self.dtype, self.stored, key=lambda dtype: torch.finfo(dtype).eps)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Yield two steps, and then a comparison of the stores that they have written to.

        Each step's new token is this rank's to store, so that a wrong write shows.
        """
        stride = self.spread or 1
        tokens = 2 * scratch.tokens * stride
        window = tokens // 2 + 5 if self.window else None
        if self.pooled:
            stores = self._stores(scratch, tokens, rows=1, window=None)
            yield self._pool_step(scratch, stores, rows=1, window=window)
            # So many rows share their first tokens that the kernel reads those with its wider tile.
            many_rows = NARROW * self.kv_heads // self.heads + 2
            yield self._pool_step(scratch, stores, rows=many_rows, window=window)
        else:
            stores = self._stores(scratch, tokens, rows=_CACHE_ROWS, window=window)
            yield self._cache_step(scratch, stores, past=tokens - 1, padding=None)
            past = _PADDED_CASE_TOKENS * stride - 1
            yield self._cache_step(scratch, stores, past=past, padding=scratch.padding(past + 1))
        yield Case(
            lambda: _contents(stores.fast.layers[0]), lambda: _contents(stores.twin.layers[0])
        )

    def _stores(self, scratch: Scratch, tokens: int, rows: int, window: int | None) -> _Stores:
        """Fill both with random tokens. Their groups have no transport, so they send nothing."""
        stride = self.spread or 1
        heads = HeadShare(
            plan=(RankHeads(range(self.heads), range(self.kv_heads)),),
            tp=Group(),
            kv_ranks=Group(),
            cp=Group(tuple(range(stride)), rank=stride - 1),
        )

        def empty_store() -> Store:
            return Store(
                [LayerShape(heads, self.head_size, window, self.latent)],
                max_tokens=tokens,
                sequences=rows,
                dtype=self.stored,
                device=self.device,
                model_dtype=self.dtype,
            )

        stores = _Stores(fast=empty_store(), twin=empty_store())
        slots = stores.fast.layers[0].slots
        k, v = scratch.normal(2, rows, self.kv_heads, slots, self.head_size)
        for store in stores:
            store.layers[0].scatter(k, v, slice(None), torch.arange(slots, device=self.device))
        return stores

    def _cache_step(
        self, scratch: Scratch, stores: _Stores, past: int, padding: Tensor | None
    ) -> Case:
        """Make a step as a `ShardedCache` takes it, of rows that hold `past` tokens each."""
        new = _NewTokens(self, scratch, _CACHE_ROWS)
        positions = torch.full((_CACHE_ROWS, 1), past, device=self.device)
        runs = [(slice(0, _CACHE_ROWS), past)]
        stores.fast.device_lengths.fill_(past)
        fast_placement = Placement(stores.fast, runs, tentative=0, uses_kernels=True)
        twin_placement = Placement(stores.twin, runs, tentative=0, uses_kernels=False)
        fast_batch = Batch(positions, padding=padding, placement=fast_placement)
        twin_batch = Batch(positions, padding=padding, placement=twin_placement)

        def attend(q: Tensor, k: Tensor, batch: Batch, rotation: Rotation | None) -> Tensor:
            return attend_cached(
                q, k, new.v, batch=batch, layer_idx=0, scoring=new.scoring, rotation=rotation
            )

        return Case(
            fast=lambda: [attend(new.q, new.k, fast_batch, new.rotation)],
            twin=lambda: [attend(*new.rotated(), twin_batch, None)],
        )

    def _pool_step(self, scratch: Scratch, stores: _Stores, rows: int, window: int | None) -> Case:
        """Make a step as an `Engine` takes it. The rows share half the pool, and split the rest."""
        layer = stores.fast.layers[0]
        shared = layer.slots // 2 * layer.stride
        own = layer.slots // 2 // rows * layer.stride
        rooms = [range(shared + row * own, shared + (row + 1) * own) for row in range(rows)]
        reads = find_reads((1, [(range(shared), 0), (room, shared)]) for room in rooms)
        lengths = np.full(rows, shared + own - 1)
        places = np.array([room[-1] for room in rooms])
        tables = make_tables(
            stores.fast,
            layer,
            window,
            rows=rows,
            reads=rows + 1,
            pairs=2 * rows,
            is_wide=rows > 1,
        )
        fill_tables(tables, layer, reads, positions=lengths, steps=1)

        new = _NewTokens(self, scratch, rows)
        positions = torch.as_tensor(lengths, device=self.device)[:, None]
        fast_placement = PoolPlacement(stores.fast, reads, lengths, places, tables={window: tables})
        twin_placement = PoolPlacement(stores.twin, reads, lengths, places)
        fast_batch = Batch(positions, placement=fast_placement)
        twin_batch = Batch(positions, placement=twin_placement)

        def attend(q: Tensor, k: Tensor, batch: Batch, rotation: Rotation | None) -> Tensor:
            return attend_pooled(
                q,
                k,
                new.v,
                batch=batch,
                layer_idx=0,
                scoring=new.scoring,
                window=window,
                rotation=rotation,
            )

        return Case(
            fast=lambda: [attend(new.q, new.k, fast_batch, new.rotation)],
            twin=lambda: [attend(*new.rotated(), twin_batch, None)],
        )


class _NewTokens:
    """One new token for each row, as a layer hands it over: not yet turned by RoPE."""

    def __init__(self, route: DecodeRoute, scratch: Scratch, rows: int) -> None:
        self.q = scratch.heads(rows, route.heads, 1, route.head_size)
        self.k = scratch.heads(rows, route.kv_heads, 1, route.head_size)
        self.v = scratch.heads(rows, route.kv_heads, 1, route.head_size)
        if route.latent:
            self.v = self.k[..., : route.latent]
        self.rotation: Rotation | None = None
        if route.rotated:
            self.rotation = scratch_rotation(scratch, rows, 1, route.rotated)
        self.scoring = ScoreSettings(
            scale=route.head_size**-0.5,
            softcap=_SOFTCAP if route.softcap else None,
            sinks=scratch.normal(route.heads) + _SINK_MEAN,
        )

    def rotated(self) -> tuple[Tensor, Tensor]:
        """Return q and k for the twin. The kernel turns them itself."""
        if self.rotation is None:
            return self.q, self.k
        return self.rotation.by_twin(self.q), self.rotation.by_twin(self.k)


def _contents(layer: Layer) -> tuple[Tensor, Tensor]:
    return layer.read(slice(0, len(layer.keys)), slice(0, layer.slots), torch.float32)
