"""Update a cache that is not ours, and work out where the new tokens stand in what it returns."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, StaticLayer


@dataclass
class CachedTokens:
    """The tokens to attend over, old and new, as a cache has returned them."""

    k: Tensor  # (B, KV, K, D)
    v: Tensor
    offset: int  # the index in k and v of the first new token
    window: int | None  # the cache's own sliding window
    padding: Tensor | None  # (B, K), False for padding


def update_foreign(
    cache: Cache,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    padding: Tensor | None,
    latent: int | None = None,
) -> CachedTokens:
    """Add the new k and v to a layer of `cache`. `padding` is that of all tokens so far.

    With `latent`, v is that many first channels of k.
    """
    if latent:
        # transformers keeps the latent as keys, and the rotated channels as values.
        stored = update_foreign(cache, v, k[..., latent:], layer_idx, padding=padding)
        latents = stored.k
        stored.k = torch.cat([latents, stored.v], 3)
        stored.v = latents
        return stored

    layers = getattr(cache, "layers", ())
    layer = layers[layer_idx] if layer_idx < len(layers) else None
    if getattr(layer, "is_sliding", False) or isinstance(layer, StaticLayer):
        return _update_bounded(cache, k, v, layer_idx, padding=padding)

    new = k.shape[2]
    k, v = cache.update(k, v, layer_idx)
    if padding is not None and padding.shape[1] != k.shape[2]:
        raise ValueError(
            f"the attention mask covers {padding.shape[1]} tokens and the cache returned "
            f"{k.shape[2]}, so its padding cannot be placed; a cache that evicts tokens needs an "
            "unpadded batch"
        )
    return CachedTokens(k, v, offset=k.shape[2] - new, window=None, padding=padding)


def _update_bounded(
    cache: Cache, k: Tensor, v: Tensor, layer_idx: int, padding: Tensor | None
) -> CachedTokens:
    """Update a sliding layer, which drops old tokens, or a static one, which returns spare room."""
    layer: CacheLayerMixin = cache.layers[layer_idx]
    is_sliding = getattr(layer, "is_sliding", False)
    new = k.shape[2]
    # These are asked first: the update changes them, and a static layer's length is a live tensor.
    past = int(layer.get_seq_length())
    _, first_returned = layer.get_mask_sizes(new)
    if not is_sliding and past + new > layer.max_cache_len:
        raise ValueError(
            f"{past} + {new} tokens exceed the static cache's max_cache_len={layer.max_cache_len}"
        )

    k, v = cache.update(k, v, layer_idx)
    if not isinstance(layer, StaticLayer):
        # While assisted decoding's guesses are open, transformers 5.17 returns more tokens than it
        # announces.
        first_returned = past + new - k.shape[2]
    window = layer.get_max_length() if is_sliding else None
    if padding is not None:
        padding = padding[:, first_returned:]
    return CachedTokens(k, v, offset=past - first_returned, window=window, padding=padding)
