"""Check the masks that users hand to the two modules, and work out which convention they follow."""

import torch
from torch import Tensor

from ..parallel.training.guards.inputs import must_not_wait
from .asserts import refuse_if

_MIXED = (
    "mask has both positive and negative entries, so it is neither 1s and 0s nor additive. For an "
    "additive one, subtract its largest entry, which changes no result"
)
_INVERTED = (
    "mask shows each token only the tokens after it. In torch's nn.MultiheadAttention True hides, "
    "and here it attends: pass ~mask. If you do mean it, pass an additive mask of 0 and -inf"
)


def expand_mask(
    mask: Tensor, q: Tensor, *, name: str, heads: int, keys: int, queries: int | None = None
) -> Tensor:
    """Check the shape of a user's mask, and return it with four dimensions on q's device.

    Args:
        mask: It covers all heads. Three dimensions mean (batch, queries, keys).
        q: (B, this rank's heads, Q, D).
        name: What the user calls the mask.
        heads: The number of query heads on all ranks.
        keys: The number of keys, K.
        queries: The number of queries that the mask covers, if q holds only some of them.

    Returns:
        The mask as (B or 1, heads or 1, queries or 1, K).
    """
    given_shape = tuple(mask.shape)
    full_shape = (q.shape[0], heads, queries or q.shape[2], keys)
    if mask.ndim == 3:
        mask = mask[:, None]
    while mask.ndim < 4:
        mask = mask[None]
    broadcasts = mask.ndim == 4 and all(
        size in (1, full) for size, full in zip(mask.shape, full_shape, strict=True)
    )
    if not broadcasts:
        raise ValueError(
            f"{name} has shape {given_shape}; expected one that broadcasts to "
            f"(batch, heads, q, kv) = {full_shape}"
        )
    return mask.to(q.device).expand(-1, -1, -1, keys)


def expand_causal_mask(
    mask: Tensor, q: Tensor, *, heads: int, keys: int, queries: int | None = None
) -> Tensor:
    """`expand_mask` for a causal layer, where floats are additive and else True or 1 attends."""
    if not mask.is_floating_point():
        mask = mask.bool()
    return expand_mask(mask, q, name="causal_mask", heads=heads, keys=keys, queries=queries)


def read_mask(mask: Tensor, query: Tensor) -> Tensor:
    """Return `MultiHeadAttention`'s mask (B, H, Q, K) as one that is True to attend, or additive.

    A mask of floats is additive if it has no positive entry, and one of integers if it has a
    negative entry. In any other mask, 0 hides.
    """
    may_read = not (mask.is_meta or torch.compiler.is_compiling() or must_not_wait(query))
    if mask.dtype == torch.bool:
        if _may_be_causal(mask):
            refuse_if(_is_inverted_causal(mask), _INVERTED, may_read=may_read)
        return mask

    values = mask.detach()
    has_positive = (values > 0).any()
    has_negative = (values < 0).any()
    refuse_if(has_positive & has_negative, _MIXED, may_read=may_read)
    if mask.is_floating_point():
        is_additive = ~has_positive
    else:
        is_additive = has_negative
        mask = mask.float()
    if _may_be_causal(mask):
        refuse_if(_is_inverted_causal(values != 0) & ~is_additive, _INVERTED, may_read=may_read)

    if may_read:
        return mask if is_additive else values != 0
    # The host cannot choose between the two kinds, so the device makes either one additive.
    zeros_hidden = torch.zeros_like(mask).masked_fill(values == 0, -torch.inf)
    return mask.where(is_additive, zeros_hidden)


def _may_be_causal(mask: Tensor) -> bool:
    """Whether a causal mask of this shape would hide anything, and have a key for each query."""
    queries, keys = mask.shape[2:]
    return 1 < queries <= keys


def _is_inverted_causal(seen: Tensor) -> Tensor:
    """Whether `seen` is one of torch's causal masks, in which True marks what is to be hidden.

    That is the future, and perhaps also padding or the distant past.
    """
    queries, keys = seen.shape[2:]
    past = keys - queries
    future = seen.new_ones(queries, keys).triu(past + 1)
    # These are for each query but the first, which may have no previous token.
    sees_itself = seen.diagonal(past, 2, 3)[..., 1:]
    sees_previous = seen.diagonal(past - 1, 2, 3)[..., 1 - queries :]
    sees_neither = ~(sees_itself | sees_previous)

    padding = seen[:, :, -1:]  # the last query has no future, so its row shows the padding alone
    is_future_and_padding = (seen == (future | padding)).all() & sees_neither.any()
    if past or queries == 2:
        return is_future_and_padding
    is_future_and_distant_past = (seen | ~future).all() & sees_neither.all()
    return is_future_and_padding | is_future_and_distant_past
