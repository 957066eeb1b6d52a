"""The layers of a decode step on a GPU, in as few kernels as may be.

For one row, the norms, the gate and the residual sums all happen inside the four products. For
more, the products are PyTorch's, and one kernel stands between each two.
"""

import torch.nn.functional as F
from torch import Tensor

from ...attention.batch import Batch
from ...kernels.jit.between import add_and_norm, gate
from ...kernels.jit.chain import add
from ...kernels.jit.matvec import Projection
from ...parallel.communication.group import Group
from ...parallel.layers.block import BareWeights
from .decoder import BareDecoder, Norm


def run_layers(decoder: BareDecoder, x: Tensor, batch: Batch) -> Tensor:
    """Return the normed hidden states after all layers, for embeddings of (rows, 1, E)."""
    kind = _OneRow if len(x) == 1 else _Rows
    stream = kind(x.contiguous(), decoder.group)
    for layer in decoder.layers:
        attention = layer.attention
        qkv = stream.project(layer.attention_norm, layer.attention_weights, gated=False)
        q, k, v = qkv.split_with_sizes(layer.attention_weights.inputs.widths, -1)
        attended = attention.attend(q, k, v, batch, None, layer.index)
        stream.join(attended, layer.attention_weights)
        hidden = stream.project(layer.mlp_norm, layer.mlp_weights, gated=True)
        stream.join(hidden, layer.mlp_weights)
    return stream.normed(decoder.norm)


class _Rows:
    """The residual stream. A block's term is added only by the kernel of the next norm."""

    def __init__(self, x: Tensor, group: Group) -> None:
        self.x = x
        self.group = group
        self._term: Tensor | None = None

    def normed(self, norm: Norm) -> Tensor:
        self.x, normed = add_and_norm(self.x, self._term, norm.weight, norm.epsilon)
        self._term = None
        return normed

    def project(self, norm: Norm, weights: BareWeights, gated: bool) -> Tensor:
        """Apply a block's norm and its input projections, and its gate if it is `gated`."""
        out = F.linear(self.normed(norm), weights.inputs.weight, weights.inputs.bias)
        return gate(out) if gated else out

    def join(self, hidden: Tensor, weights: BareWeights) -> None:
        """Apply a block's output projection, and add all ranks' results to the stream."""
        term = F.linear(hidden, weights.output_weight, weights.output_bias)
        self._term = self.group.all_reduce(term, in_place=True)


class _OneRow(_Rows):
    def project(self, norm: Norm, weights: BareWeights, gated: bool) -> Tensor:
        projection = Projection(
            weights.inputs.weight,
            weights.inputs.bias,
            norm=norm.weight,
            epsilon=norm.epsilon,
            gated=gated,
        )
        return projection(self.x)

    def join(self, hidden: Tensor, weights: BareWeights) -> None:
        projection = Projection(weights.output_weight, weights.output_bias)
        if self.group.size == 1:
            self.x = projection._replace(residual=self.x)(hidden)
        else:  # inside the all-reduce, the large residual would be rounded once for each rank
            self.x = add(self.x, self.group.all_reduce(projection(hidden), in_place=True))
