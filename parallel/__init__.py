"""Tensor-parallel building blocks on plain PyTorch: no transformers, no attention maths.

Shapes, here and in the whole project: B batch, Q new tokens, K keys, E hidden size, H query heads, KV key/value
heads, D head size. Inside a sharded block, H and KV count this rank's heads.
"""

from .group import CollectiveError
from .layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from .loss import vocab_parallel_cross_entropy
from .mesh import Mesh
from .replicas import sum_gradients
from .sequence import gather_sequence, split_sequence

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
