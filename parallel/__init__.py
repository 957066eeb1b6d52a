"""Tensor-parallel building blocks on plain PyTorch, without transformers or attention maths.

Shapes use these letters, here and in the whole project: B batch, Q new tokens, K keys, E hidden
size, H query heads, KV key/value heads, D head size. Inside a sharded block, H and KV count this
rank's heads.
"""

from .communication.group import CollectiveError
from .communication.mesh import Mesh
from .layers.linear import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from .layers.replicas import sum_gradients
from .layers.sequence import gather_sequence, split_sequence
from .loss.cross_entropy import vocab_parallel_cross_entropy

__all__ = [
    "CollectiveError",
    "ColumnParallelLinear",
    "Mesh",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "gather_sequence",
    "split_sequence",
    "sum_gradients",
    "vocab_parallel_cross_entropy",
]
