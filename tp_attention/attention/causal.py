"""What follows the rotation in any causal layer: cache and attend, on this rank's heads."""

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
from .core.branches import attend_branches
from .core.masks import Mask, for_heads
from .core.parts import ScoreSettings
from .given_mask import expand_causal_mask
from .pooled import attend_pooled


class CausalBlock(Block):
    """An attention layer that a `ShardedCache` and an `Engine` can serve.

    A subclass makes q, k and v for this rank's heads, and passes them to `attend_heads`.
    """

    heads: HeadShare
    head_dim: int
    rope: nn.Module | None
    window: int | None = None
    softcap: float | None = None
    # A layer may attend over an earlier one's K and V. It then has that one's number in a cache.
    reuses_kv: bool = False
    is_kv_reused: bool = False

    def cache_shape(self) -> LayerShape:
        """Describe the K and V that a store must keep for this layer."""
        return LayerShape(self.heads, self.head_dim, self.window)

    def rotated_channels(self) -> int:
        """Return how many channels of q and k this layer leaves the decode kernel to rotate."""
        return 0

    def fingerprint(self) -> list:
        """Return the settings by which a stored file knows its model.

        Users' files hold a digest of the result, so its values and their order must never change.
        """
        raise NotImplementedError

    def why_no_replay(self) -> str | None:
        """Say what in this layer needs Python at every step, and so rules out a CUDA graph."""
        raise NotImplementedError

    def attend_heads(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: Batch,
        cache: Cache | None,
        layer_idx: int,
        scoring: ScoreSettings,
        rotation: Rotation | None = None,
    ) -> Tensor:
        """Add k and v to whichever cache there is, and attend over all tokens so far.

        q and the result are (B, H, Q, D), and k and v are (B, KV, Q, D), for this rank's heads.
        Only a batch that uses the kernels may leave the `rotation` of q and k to this call.
        """
        if isinstance(batch.placement, PoolPlacement):
            return attend_pooled(
                q, k, v, batch, layer_idx, scoring=scoring, window=self.window, rotation=rotation
            )
        if batch.placement is not None:  # this rank may store only some of the tokens
            return attend_cached(q, k, v, batch, layer_idx, scoring=scoring, rotation=rotation)

        k, v, mask = self._keys_and_mask(q, k, v, batch=batch, cache=cache, layer_idx=layer_idx)
        with self.dropout_rng(scoring.dropout, q):
            if batch.context_split is not None:
                return attend_across(q, k, v, mask, scoring, context_split=batch.context_split)
            if batch.forks is not None:
                return attend_branches(q, k, v, batch.forks, window=self.window, scoring=scoring)
            return attend(q, k, v, mask, scoring)

    def _keys_and_mask(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache | None, layer_idx: int
    ) -> tuple[Tensor, Tensor, Mask]:
        """Return K and V with what one of transformers' caches adds, and the mask over them."""
        offset = 0
        window = self.window
        padding = batch.padding
        if cache is not None:
            latent = self.cache_shape().latent
            if self.reuses_kv:
                stored = batch.reused_tokens[layer_idx]
            else:
                stored = update_foreign(cache, k, v, layer_idx, padding=padding, latent=latent)
            if self.is_kv_reused:
                batch.reused_tokens[layer_idx] = stored
            k = stored.k
            v = stored.v
            offset = stored.offset
            window = window or stored.window
            padding = stored.padding

        if batch.mask is None:
            given = None if padding is None else padding[:, None, None]
            return k, v, Mask(offset, window, given, documents=batch.documents)

        heads = self.heads.total
        if batch.context_split is not None:  # there is no cache, and the mask is of the whole row
            length = batch.context_split.length
            given = expand_causal_mask(batch.mask, q, heads=heads, keys=length, queries=length)
            given = use_in_parts(given, batch.context_split.group)
        else:
            tokens_so_far = offset + batch.length
            if batch.mask.shape[-1] == tokens_so_far:  # it may leave out a static cache's empty end
                k = k[:, :, :tokens_so_far]
                v = v[:, :, :tokens_so_far]
            given = expand_causal_mask(batch.mask, q, heads=heads, keys=k.shape[2])
        # The mask may be a learned bias, of whose gradient each rank sees only its own heads' term.
        given = sum_gradient(given, self.mesh.tp)
        return k, v, Mask(given=for_heads(given, self.heads.q))
