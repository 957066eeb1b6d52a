"""What lies between attention's projections in a prepared step on a CPU."""

import numpy as np
import torch

from ...attention.batch import Batch
from ...cache.reads import PoolPlacement, trim_to_visible
from ...cache.store import Placement, Store
from ...kernels.arrays import Call, empty
from ...kernels.arrays.attention import Run, TableAttention
from ...kernels.arrays.rowwise import prepare_norm, prepare_rotation
from .decoder import BareDecoder, BareLayer

_MAX_SCORES = 1 << 21  # in the table of one step


class CpuAttention:
    """Normalizes, rotates, stores and attends, in any of the decoder's layers.

    numpy takes the usual step. The layer's own `attend` takes any other: where a window hides
    tokens, they are spread over ranks or stored in another dtype, or the table would be large.

    Attributes:
        qkv: (rows, (H + 2 × KV) × D). The projections' results.
        out: (rows, H × D).
    """

    def __init__(self, decoder: BareDecoder, store: Store, rows: int) -> None:
        first = decoder.layers[0].attention
        heads = len(first.heads.q)
        kv_heads = len(first.heads.kv)
        size = first.head_dim
        self._rope = decoder.layers[0].rope
        self._scale = np.array(first.scaling * self._rope.attention_scaling, np.float32)
        windows = [layer.attention.window or store.max_tokens for layer in decoder.layers]
        self._most_tokens = min(*windows, _MAX_SCORES // (rows * heads))

        self.qkv = empty(rows, (heads + 2 * kv_heads) * size)
        self.out = empty(rows, heads * size)
        by_head = self.qkv.reshape(rows, -1, size)
        self._q = by_head[:, :heads]
        self._k = by_head[:, heads : heads + kv_heads]
        self._q_and_k = by_head[:, : heads + kv_heads]
        self._k_and_v = by_head[:, heads:].reshape(rows, 2, kv_heads, size)
        self._grouped_q = self._q.reshape(rows, kv_heads, -1, size)
        self._grouped_out = self.out.reshape(self._grouped_q.shape)
        self._cos, self._sin, self._scratch = empty(3, rows, heads + kv_heads, self._rope.width)

        self._states = []
        if all(layer.stride == 1 for layer in store.layers) and store.dtype == torch.float32:
            self._states = [layer.states.numpy() for layer in store.layers]
        self._table: TableAttention | None = None

    def prepare_rotation(self, layer: BareLayer) -> list[Call]:
        """Return the calls that normalize and rotate a layer's q and k."""
        calls = []
        for x, norm in zip((self._q, self._k), layer.head_norms or (), strict=False):
            calls.append(prepare_norm(x, norm.weight.numpy(), norm.epsilon, x))
        return [*calls, prepare_rotation(self._q_and_k, self._cos, self._sin, self._scratch)]

    def begin(self, batch: Batch) -> None:
        """Prepare what all layers of this step have in common."""
        self._batch = batch
        self._table = None
        if not self._states or batch.mask is not None:
            return
        if isinstance(batch.placement, PoolPlacement):
            self._begin_in_pool(batch.placement)
        else:
            self._begin_in_rows(batch)
        if self._table is None:  # the layers rotate for themselves
            return
        rotation = batch.rotation(self._rope, torch.float32)
        assert rotation is not None
        self._cos[...] = rotation.cos[:, 0].numpy()
        self._sin[...] = rotation.sin[:, 0].numpy()

    def attend(self, layer: BareLayer, rotation: list[Call]) -> None:
        if self._table is None:
            qkv = torch.from_numpy(self.qkv[:, None])
            q, k, v = qkv.split_with_sizes(layer.attention_weights.inputs.widths, -1)
            out = layer.attention.attend(q, k, v, self._batch, None, layer.index)
            self.out[:, None] = out.numpy()
            return
        for call in rotation:
            call()
        states = self._states[layer.index]
        states[self._new_places] = self._new_states
        np.multiply(self._grouped_q, self._scale, self._table_q)
        self._table(states[0, : self._store_rows], states[1, : self._store_rows])
        self._grouped_out[...] = self._table_out

    def _begin_in_rows(self, batch: Batch) -> None:
        """Each row of the step has its own row of a `ShardedCache`."""
        assert isinstance(batch.placement, Placement)
        (_, past), *other_lengths = batch.placement.runs
        if other_lengths or past >= self._most_tokens:
            return
        self._store_rows = len(self.qkv)
        self._new_places: tuple = np.s_[:, : self._store_rows, :, past]
        self._new_states = self._k_and_v.swapaxes(0, 1)
        run = Run(range(self._grouped_q.shape[2]), range(past + 1), 0)
        padding = None if batch.padding is None else ~batch.padding.numpy()
        self._table_q = empty(*self._grouped_q.shape)
        self._table_out = empty(*self._grouped_q.shape)
        self._table = TableAttention(self._table_q, [run], self._table_out, padding)

    def _begin_in_pool(self, placement: PoolPlacement) -> None:
        """A pool has one row, so all the step's queries stand in that, by KV head."""
        if placement.positions.max() >= self._most_tokens:
            return
        self._store_rows = 1
        self._new_places = np.s_[:, 0, :, placement.places]
        self._new_states = self._k_and_v
        rows, kv_heads, group, size = self._grouped_q.shape
        runs = [
            Run(range(queries.start * group, queries.stop * group), places, position)
            for queries, places, position in trim_to_visible(
                placement.reads, placement.positions, window=None
            )
        ]
        q, out = empty(2, 1, kv_heads, rows * group, size)
        self._table_q = q.reshape(kv_heads, rows, group, size).swapaxes(0, 1)
        self._table_out = out.reshape(kv_heads, rows, group, size).swapaxes(0, 1)
        self._table = TableAttention(q, runs, out)
