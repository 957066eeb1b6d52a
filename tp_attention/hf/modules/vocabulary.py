"""The embedding and the head of a language model, each sharded by vocabulary."""

import torch
from torch import Tensor, nn

from ...kernels.cpu import linear
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.linear import ColumnParallelLinear, VocabParallelEmbedding
from ...parallel.layers.sequence import Gathered, enter
from ...parallel.loss.scores import ScoringRequest, score
from ...parallel.sharding.shards import convert
from ...plans.roles import VocabParallel
from ..running.call import is_generating, pending_head_call


class ScaledEmbedding(VocabParallelEmbedding):
    """Gemma's embedding, whose factor is rounded to the weights' dtype."""

    scalar_embed_scale: float

    def forward(self, ids: Tensor) -> Tensor:
        embedded = super().forward(ids)
        return embedded * torch.tensor(self.scalar_embed_scale, dtype=embedded.dtype, device="cpu")


class Head(ColumnParallelLinear):
    """A model's `lm_head`. It gives whole logits, unless the pass that is running wants less."""

    def __call__(self, *args: Tensor, **kwargs: object) -> object:
        head_call = pending_head_call()
        if head_call is None:
            return super().__call__(*args, **kwargs)
        # This stands outside the hooks, since those of ZeRO-3 must see what the head returns.
        return head_call(super().__call__, *args)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *,
        gathered: Gathered | None = None,
        keep_split: bool = False,
        scoring: ScoringRequest | None = None,
    ) -> Tensor | tuple[Tensor | None, ...]:
        """Return the logits for (..., E), or with `scoring` the fields of their `Scores`.

        Scoring happens within this one call because ZeRO-3 gathers the weight only around a call.
        """
        if self.mesh.cp_size > 1 and is_generating():
            # TP groups may round differently, and all must pick the same token.
            x = self.mesh.cp.all_gather(x)[0]
        if scoring is None:
            return super().forward(x, gathered=gathered, keep_split=keep_split)
        x, _ = enter(x, self.mesh.tp, sequence_parallel=False)
        return tuple(score(x, self.weight, self.bias, self.shards["weight"], self.mesh.tp, scoring))


def shard_embedding(embedding: nn.Embedding, role: VocabParallel, mesh: Mesh) -> nn.Module:
    """Keep this rank's rows of a token embedding, in place."""
    is_scaled = embedding._buffers.pop("embed_scale", None) is not None
    kind = ScaledEmbedding if is_scaled else VocabParallelEmbedding
    convert(embedding, kind).shard(mesh)
    return embedding


def shard_head(lm_head: nn.Linear, mesh: Mesh) -> None:
    """Keep this rank's rows of a language model's head, in place."""
    head = convert(lm_head, Head)
    head.shard(mesh)
    head.gather_output = True
    head.matmul = linear
