"""Update a cache that is not ours, and work out where the new tokens stand in what it returns."""

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, StaticLayer


def update_foreign(
    cache: Cache,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    padding: Tensor | None,
    latent: int | None = None,
) -> tuple[Tensor, Tensor, int, int | None, Tensor | None]:
    """K and V to attend over, the index in them of the first new token, the cache's window, and their padding."""
    if latent:  # transformers keeps the latent as keys, and the rotated channels as values
        v, rotated, offset, window, padding = update_foreign(
            cache, v, k[..., latent:], layer_idx, padding
        )
        return torch.cat([v, rotated], 3), v, offset, window, padding
    layers, new = getattr(cache, "layers", ()), k.shape[2]
    layer: CacheLayerMixin = layers[layer_idx] if layer_idx < len(layers) else None
    sliding = getattr(layer, "is_sliding", False)
    if sliding or isinstance(layer, StaticLayer):
        # Ask first: the update changes these, and a static layer's length is a live tensor.
        past, first = int(layer.get_seq_length()), layer.get_mask_sizes(new)[1]
        if not sliding and past + new > layer.max_cache_len:
            raise ValueError(
                f"{past} + {new} tokens exceed the static cache's max_cache_len={layer.max_cache_len}"
            )
        k, v = cache.update(k, v, layer_idx)
        if not isinstance(
            layer, StaticLayer
        ):  # while guesses are open, 5.17 returns more than it announces
            first = past + new - k.shape[2]
        window = layer.get_max_length() if sliding else None
        return k, v, past - first, window, None if padding is None else padding[:, first:]
    k, v = cache.update(k, v, layer_idx)
    if padding is not None and padding.shape[1] != k.shape[2]:
        raise ValueError(
            f"the attention mask covers {padding.shape[1]} tokens and the cache returned {k.shape[2]}, so its padding "
            "cannot be placed; a cache that evicts tokens needs an unpadded batch"
        )
    return k, v, k.shape[2] - new, None, padding
