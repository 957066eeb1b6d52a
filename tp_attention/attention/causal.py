"""What follows the rotation in any causal attention layer: cache and attend, on this rank's heads."""

from torch import Tensor, nn
from transformers import Cache

from ..cache.foreign import update_foreign
from ..cache.layer import LayerShape
from ..cache.reads import PoolPlacement
from ..parallel.communication.collectives import sum_gradient
from ..parallel.communication.context import use_in_parts
from ..parallel.layers.block import Block
from ..parallel.sharding.heads import HeadShare
from ..positions.rotation import Rotation
from .batch import Batch
from .cached import attend_cached
from .context import attend_across
from .core.attend import attend
from .core.masks import Mask, for_heads, whole_mask
from .core.parts import ScoreSettings
from .pooled import attend_pooled


class CausalBlock(Block):
    """A layer that a `ShardedCache` and an `Engine` can serve."""

    heads: HeadShare
    head_dim: int
    rope: nn.Module | None
    window: int | None = None
    softcap: float | None = None

    def cache_shape(self) -> LayerShape:
        return LayerShape(self.heads, self.head_dim, self.window)

    def rotated_channels(self) -> int:
        """How many channels of q and k it leaves the decode kernel to rotate."""
        return 0

    def fingerprint(self) -> list:
        """Its settings, by which stored files know their model."""
        raise NotImplementedError

    def why_no_replay(self) -> str | None:
        """What in it needs Python at every step."""
        raise NotImplementedError

    def attend_heads(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache | None, layer_idx: int, scoring: ScoreSettings,
        rotation: Rotation | None = None,
    ) -> Tensor:  # fmt: skip
        """(B, heads, Q, D) in and out. Only a batch that uses the kernels may leave the `rotation` to them."""
        if isinstance(batch.placement, PoolPlacement):
            return attend_pooled(q, k, v, batch, layer_idx, scoring, self.window, rotation)
        if batch.placement is not None:  # this rank may store only a part of the tokens
            return attend_cached(q, k, v, batch, layer_idx, scoring, rotation)
        k, v, mask = self._keys_and_mask(q, k, v, batch, cache, layer_idx)
        with self.dropout_rng(scoring.dropout, q):
            return (
                attend_across(q, k, v, mask, scoring, batch.context_split)
                if batch.context_split
                else attend(q, k, v, mask, scoring)
            )

    def _keys_and_mask(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache | None, layer_idx: int
    ) -> tuple[Tensor, Tensor, Mask]:
        """K and V with whatever one of transformers' caches adds to them, and which of them each query sees."""
        offset, window, padding = 0, None, batch.padding
        if cache is not None:
            k, v, offset, window, padding = update_foreign(
                cache, k, v, layer_idx, padding, self.cache_shape().latent
            )
        if batch.mask is None:
            given = None if padding is None else padding[:, None, None]
            return k, v, Mask(offset, self.window or window, given, documents=batch.documents)
        if (
            context_split := batch.context_split
        ):  # there is no cache, and the mask is of the whole row
            given = whole_mask(
                batch.mask,
                "causal_mask",
                q,
                self.heads.total,
                context_split.length,
                context_split.length,
            )
            given = use_in_parts(given, context_split.group)
        else:
            if (
                count := batch.mask.shape[-1]
            ) == offset + batch.length:  # it may leave out a static cache's end
                k, v = k[:, :, :count], v[:, :, :count]
            given = whole_mask(batch.mask, "causal_mask", q, self.heads.total, k.shape[2])
        given = sum_gradient(
            given, self.mesh.tp
        )  # a learned bias: each rank sees its own heads' gradient
        return k, v, Mask(given=for_heads(given, self.heads.q))
