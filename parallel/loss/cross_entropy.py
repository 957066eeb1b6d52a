"""Cross-entropy over logits that are split by vocabulary."""

import torch
from torch import Tensor

from ..communication.mesh import Mesh
from ..sharding.heads import split_evenly
from ..sharding.shards import Shard
from .scores import score_logits


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    mesh: Mesh,
    *,
    ignore_index: int = -100,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """Compute the mean cross-entropy without gathering the logits. Every rank must call it.

    Args:
        logits: This rank's columns of the logits, (..., columns), as a `ColumnParallelLinear`
            returns them.
        labels: Token ids, (...), the same on all ranks of the TP group.
        vocab_size: The number of columns on all ranks together.
        mesh: The mesh over whose TP ranks the vocabulary is split.
        ignore_index: The label that does not count.
        num_items_in_batch: A divisor in place of the number of labels that count, for accumulating
            gradients over unequal micro-batches.

    Returns:
        The loss as a scalar in at least float32, the same on all ranks of the TP group.

    Raises:
        ValueError: If `logits` does not have the shape of this rank's share.
    """
    slices = split_evenly(vocab_size, mesh.tp_size)
    shard = Shard(shape=(vocab_size,), dim=0, sections=(slices,), rank=mesh.tp_rank)
    labels = labels.to(logits.device)
    counted = labels != ignore_index

    losses = -score_logits(logits, shard, mesh.tp, labels.where(counted, 0)).logprobs
    count = counted.sum() if num_items_in_batch is None else num_items_in_batch
    return losses.where(counted, 0).sum() / torch.as_tensor(count, device=logits.device)
