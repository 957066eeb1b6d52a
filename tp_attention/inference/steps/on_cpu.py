"""The layers of a decode step on a CPU, as one list of calls: what a CUDA graph is to a GPU."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...attention.batch import Batch
from ...cache.store import Store
from ...kernels import trial
from ...kernels.arrays import Call, empty, has_one_thread
from ...kernels.arrays.route import ArraysRoute
from ...kernels.arrays.rowwise import prepare_gate, prepare_norm, prepare_product
from ...parallel.layers.block import BareWeights
from .cpu_attention import CpuAttention
from .decoder import BareDecoder, BareLayer, Norm


def suits_cpu_layers(decoder: BareDecoder) -> bool:
    """Whether numpy may take the step."""
    weight = decoder.norm.weight
    is_serial = has_one_thread() and torch.get_num_threads() == 1
    are_alike = len({_shape_of(layer) for layer in decoder.layers}) == 1
    fits = weight.is_cpu and weight.dtype == torch.float32 and is_serial and are_alike
    return fits and trial.passes(ArraysRoute(weight.device, weight.dtype))


def _shape_of(layer: BareLayer) -> tuple:
    widths = (*layer.attention_weights.inputs.widths, *layer.mlp_weights.inputs.widths)
    return str(layer.rope.settings), layer.attention.scaling, widths


class CpuLayers:
    """All layers and the last norm, for a fixed number of rows. The layers share the buffers."""

    def __init__(self, decoder: BareDecoder, store: Store, rows: int) -> None:
        first = decoder.layers[0]
        self.rows = rows
        self._stream = empty(rows, len(decoder.norm.weight))
        self._normed = empty(*self._stream.shape)
        self._term = empty(*self._stream.shape)
        self._gate_and_up = empty(rows, len(first.mlp_weights.inputs.weight))
        self._hidden = empty(rows, first.mlp_weights.output_weight.shape[1])
        self._attention = CpuAttention(decoder, store, rows)
        # The modules send (rows, 1, E), and another rank may be running them.
        self._sum_terms = decoder.group.prepare_all_reduce(torch.from_numpy(self._term)[:, None])

        self._calls = [call for layer in decoder.layers for call in self._layer(layer)]
        self._calls.append(self._norm(decoder.norm))

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Return the normed hidden states, (rows, 1, E). They hold until the next call."""
        self._stream[:, None] = embeddings.numpy()
        self._attention.begin(batch)
        with np.errstate(all="ignore"):  # the gate's `exp` overflows, to the right result
            for call in self._calls:
                call()
        return torch.from_numpy(self._normed[:, None])

    def _layer(self, layer: BareLayer) -> Iterator[Call]:
        attention = self._attention
        yield from self._project(layer.attention_norm, layer.attention_weights, attention.qkv)
        yield partial(attention.attend, layer, attention.prepare_rotation(layer))
        yield from self._join(attention.out, layer.attention_weights)
        yield from self._project(layer.mlp_norm, layer.mlp_weights, self._gate_and_up)
        yield prepare_gate(self._gate_and_up, self._hidden)
        yield from self._join(self._hidden, layer.mlp_weights)

    def _project(self, norm: Norm, weights: BareWeights, out: ndarray) -> Iterator[Call]:
        yield self._norm(norm)
        yield from _linear(self._normed, weights.inputs.weight, weights.inputs.bias, out)

    def _join(self, x: ndarray, weights: BareWeights) -> Iterator[Call]:
        yield from _linear(x, weights.output_weight, weights.output_bias, self._term)
        yield self._sum_terms
        yield partial(np.add, self._stream, self._term, self._stream)

    def _norm(self, norm: Norm) -> Call:
        return prepare_norm(self._stream, norm.weight.numpy(), norm.epsilon, self._normed)


def _linear(x: ndarray, weight: Tensor, bias: Tensor | None, out: ndarray) -> Iterator[Call]:
    yield prepare_product(x, weight.detach().numpy(), out)
    if bias is not None:
        yield partial(np.add, out, bias.detach().numpy(), out)
