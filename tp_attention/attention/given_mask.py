"""Read the mask that a user hands to `MultiHeadAttention`, for which several conventions are about."""

import torch
from torch import Tensor

from ..parallel.training.guards.inputs import must_not_wait

_MIXED = (
    "mask has both positive and negative entries, so it is neither 1s and 0s nor additive. For an additive one, "
    "subtract its largest entry, which changes no result"
)
_UPSIDE_DOWN = (
    "mask shows each token only the tokens after it. In torch's nn.MultiheadAttention True hides, and here it attends: "
    "pass ~mask. If you do mean it, pass an additive mask of 0 and -inf"
)


def read_mask(mask: Tensor, query: Tensor) -> Tensor:
    """A (B, H, Q, K) mask as one that is True to attend, or additive. A mask with no positive entry is additive."""
    may_read = not (mask.is_meta or torch.compiler.is_compiling() or must_not_wait(query))
    if mask.dtype == torch.bool:
        _refuse_if(_is_upside_down(mask), _UPSIDE_DOWN, may_read)
        return mask

    values = mask.detach()
    has_positive, has_negative = (values > 0).any(), (values < 0).any()
    _refuse_if(has_positive & has_negative, _MIXED, may_read)
    is_additive = ~has_positive if mask.is_floating_point() else has_negative
    if (is_upside_down := _is_upside_down(values != 0)) is not None:
        _refuse_if(is_upside_down & ~is_additive, _UPSIDE_DOWN, may_read)
    terms = mask if mask.is_floating_point() else mask.float()
    if may_read:
        return terms if is_additive else values != 0
    return terms.where(is_additive, torch.zeros_like(terms).masked_fill(values == 0, -torch.inf))


def _is_upside_down(seen: Tensor) -> Tensor | None:
    """Whether it is one of torch's causal masks, where True marks the future, and padding or the distant past."""
    queries, keys = seen.shape[2:]
    if not 1 < queries <= keys:
        return None
    past = keys - queries
    future = seen.new_ones(queries, keys).triu(past + 1)
    sees_itself = seen.diagonal(past, 2, 3)[..., 1:]
    sees_previous = seen.diagonal(past - 1, 2, 3)[..., 1 - queries :]
    sees_neither = ~(sees_itself | sees_previous)
    is_with_padding = (seen == future | seen[:, :, -1:]).all() & sees_neither.any()
    if past or queries == 2:
        return is_with_padding
    return is_with_padding | ((seen | ~future).all() & sees_neither.all())


def _refuse_if(is_wrong: Tensor | None, message: str, may_read: bool) -> None:
    if is_wrong is None:
        return
    if not may_read:
        torch._assert_async(~is_wrong, message)
    elif is_wrong:
        raise ValueError(message)
