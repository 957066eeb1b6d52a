"""The decode kernel's trial: steps on a scratch store, by the kernel and by its plain twin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
from ...positions.rotation import scratch_rotation


@torch.compiler.disable
def why_no_kernels(
    attentions: Sequence[CausalBlock],
    replica: Group,
    pooled: bool,
    store: Store,
    dtype: torch.dtype,
) -> str | None:
    """What keeps the steps on `store` from the kernel, in any layer on any rank. Every rank must call it.

    The ranks must agree because the kernel and its twin exchange different tensors, and only the kernel can be
    replayed. `dtype` is autocast's, under which a norm may still give queries in the model's.
    """
    routes = [
        DecodeRoute(
            device=store.device,
            dtype=each,
            stored=store.dtype,
            head_size=layer.states.shape[4],
            heads=layer.query_heads,
            kv_heads=len(layer.heads.kv),
            spread=layer.stride if layer.stride > 1 else 0,
            rotated=attention.rotated_channels(),
            window=bool(attention.window if pooled else layer.window),
            softcap=bool(attention.softcap),
            latent=bool(attention.cache_shape().latent),
            pooled=pooled,
        )
        for attention, layer in zip(attentions, store.layers, strict=True)
        for each in (dtype, store.model_dtype)
    ]
    return trial.why_dropped(routes, replica.gather_objects)


@dataclass(frozen=True)
class DecodeRoute(Route):
    name = "the decode kernel"
    spares_the_host = True  # its twin cannot be replayed from a graph

    stored: torch.dtype
    head_size: int
    heads: int
    kv_heads: int
    spread: int  # over how many ranks the tokens are; 0 if this one has all
    rotated: int  # channels
    window: bool
    softcap: bool
    latent: bool
    pooled: bool

    def why_not(self) -> str | None:
        if self.latent:
            return "the decode kernel does not take latent attention"
        return why_no_triton(self.device, self.dtype, self.stored)

    def coarsest_dtype(self) -> torch.dtype:
        return max(self.dtype, self.stored, key=lambda dtype: torch.finfo(dtype).eps)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Each case's new token is this rank's to store, so that a wrong write shows."""
        stride = self.spread or 1
        tokens = 2 * scratch.tokens * stride
        window = tokens // 2 + 5 if self.window else None
        if self.pooled:
            stores = self._stores(scratch, tokens, rows=1, window=None)
            yield self._pool_step(scratch, stores, rows=1, window=window)
            # So many rows share their first tokens that the kernel reads those with its wider tile.
            yield self._pool_step(
                scratch, stores, rows=NARROW * self.kv_heads // self.heads + 2, window=window
            )
        else:
            stores = self._stores(scratch, tokens, rows=2, window=window)
            yield self._cache_step(scratch, stores, past=tokens - 1, padding=None)
            past = 129 * stride - 1
            yield self._cache_step(scratch, stores, past=past, padding=scratch.padding(past + 1))
        yield Case(lambda: _contents(stores[0].layers[0]), lambda: _contents(stores[1].layers[0]))

    def _stores(self, scratch: Scratch, tokens: int, rows: int, window: int | None) -> list[Store]:
        """Two that are full of the same tokens. Their groups have no transport, so they send nothing."""
        stride = self.spread or 1
        plan = (RankHeads(range(self.heads), range(self.kv_heads)),)
        share = HeadShare(
            plan, tp=Group(), kv_ranks=Group(), cp=Group(tuple(range(stride)), rank=stride - 1)
        )
        shapes = [LayerShape(share, self.head_size, window)]
        stores = [
            Store(shapes, tokens, rows, self.stored, self.device, self.dtype) for _ in range(2)
        ]
        slots = stores[0].layers[0].slots
        k, v = scratch.normal(2, rows, self.kv_heads, slots, self.head_size)
        for store in stores:
            store.layers[0].scatter(k, v, slice(None), torch.arange(slots, device=self.device))
        return stores

    def _cache_step(
        self, scratch: Scratch, stores: list[Store], past: int, padding: Tensor | None
    ) -> Case:
        step = _Step(self, scratch, rows=2)
        positions = torch.full((2, 1), past, device=self.device)
        runs = [(slice(0, 2), past)]
        stores[0].device_lengths.fill_(past)
        fast = Batch(
            positions, padding=padding, placement=Placement(stores[0], runs, 0, uses_kernels=True)
        )
        twin = Batch(
            positions, padding=padding, placement=Placement(stores[1], runs, 0, uses_kernels=False)
        )
        return Case(
            lambda: [attend_cached(step.q, step.k, step.v, fast, 0, step.scoring, step.rotation)],
            lambda: [attend_cached(*step.rotated(), twin, 0, step.scoring)],
        )

    def _pool_step(
        self, scratch: Scratch, stores: list[Store], rows: int, window: int | None
    ) -> Case:
        """The rows have half of the pool in common, and each has a part of the rest."""
        layer = stores[0].layers[0]
        shared = layer.slots // 2 * layer.stride
        own = layer.slots // 2 // rows * layer.stride
        rooms = [range(shared + row * own, shared + (row + 1) * own) for row in range(rows)]
        reads = find_reads((1, [(range(shared), 0), (room, shared)]) for room in rooms)
        lengths = np.full(rows, shared + own - 1)
        places = np.array([room[-1] for room in rooms])
        tables = make_tables(
            stores[0], window, rows=rows, reads=rows + 1, pairs=2 * rows, is_shared=rows > 1
        )
        fill_tables(tables, layer, reads, lengths, steps=1)

        step = _Step(self, scratch, rows)
        positions = torch.as_tensor(lengths, device=self.device)[:, None]
        fast = Batch(
            positions,
            placement=PoolPlacement(stores[0], reads, lengths, places, tables={window: tables}),
        )
        twin = Batch(positions, placement=PoolPlacement(stores[1], reads, lengths, places))
        return Case(
            lambda: [
                attend_pooled(step.q, step.k, step.v, fast, 0, step.scoring, window, step.rotation)
            ],
            lambda: [attend_pooled(*step.rotated(), twin, 0, step.scoring, window, None)],
        )


class _Step:
    """One new token for each row, as a layer hands it over."""

    def __init__(self, route: DecodeRoute, scratch: Scratch, rows: int) -> None:
        self.q = scratch.heads(rows, route.heads, 1, route.head_size)
        self.k = scratch.heads(rows, route.kv_heads, 1, route.head_size)
        self.v = scratch.heads(rows, route.kv_heads, 1, route.head_size)
        self.rotation = scratch_rotation(scratch, rows, 1, route.rotated) if route.rotated else None
        sinks = (
            scratch.normal(route.heads) + 7
        )  # near the log-sum-exp, so that an error in that shows in the output
        self.scoring = ScoreSettings(
            route.head_size**-0.5, 2.0 if route.softcap else None, sinks=sinks
        )

    def rotated(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.rotation is None:
            return self.q, self.k, self.v
        return self.rotation.by_twin(self.q), self.rotation.by_twin(self.k), self.v


def _contents(layer: Layer) -> tuple[Tensor, Tensor]:
    return layer.read(slice(0, len(layer.keys)), slice(0, layer.slots), torch.float32)
