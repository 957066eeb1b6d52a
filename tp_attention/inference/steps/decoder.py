"""A language model as the tensors that a decode step needs of it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from ...attention.grouped_query import GroupedQueryAttention
from ...parallel.communication.group import Group
from ...parallel.layers.block import BareWeights
from ...positions.rope import RotaryEmbedding


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class BareLayer:
    """`x += attention(norm(x))`, and then `x += mlp(norm(x))`, where the MLP is gated by SiLU."""

    index: int  # in the store
    attention: GroupedQueryAttention
    rope: RotaryEmbedding
    attention_norm: Norm
    attention_weights: BareWeights
    head_norms: tuple[Norm, Norm] | None  # of each query and each key
    mlp_norm: Norm
    mlp_weights: BareWeights


@dataclass(frozen=True)
class BareDecoder:
    """A model like Llama in which no code of the user's runs. It holds until the model changes."""

    embedding: nn.Module
    layers: list[BareLayer]
    norm: Norm
    head: nn.Module  # which takes `keep_split`
    group: Group  # over which the layers' terms are summed
