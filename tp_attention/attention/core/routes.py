"""The ways to compute attention, and which of them suit a call.

The choice is a pure function of the chip, the dtype, the shapes and the mask.
"""

from typing import Literal, NamedTuple

import torch

from ...kernels.backends import choose_backend
from ...kernels.chip import Chip
from .masks import Mask

RouteName = Literal[
    "spans",  # our Triton kernel, in one call
    "documents",  # each packed document by itself, by whichever route suits it
    "whole",  # one call of SDPA, or of the formula for a softcap
    "tiles",  # PyTorch's private ops on tiles, which are then merged
    "blocks",  # SDPA or the formula on a block of queries at a time
]

# The limits of the Triton kernel.
_MAX_HEAD_SIZE = 256
_HEAD_ALIGNMENT = 8
_MAX_BATCH = 2**16 - 1  # the batch is a dimension of its grid


class Call(NamedTuple):
    """All that the choice of a route depends on, besides the chip and the mask."""

    dtype: torch.dtype  # after autocast
    batch: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    group: int  # query heads for each KV head
    with_lse: bool = False
    softcap: bool = False
    dropout: bool = False


def choose_routes(chip: Chip, call: Call, mask: Mask, block: int) -> list[RouteName]:
    """Return the routes that can take the call, best first. The last needs no trial.

    None of them builds a mask or scores for more than `block` queries at a time.
    """
    is_large = call.queries > block and (call.with_lse or _is_quadratic(chip, call, mask))
    routes: list[RouteName] = []
    if (is_large or mask.documents) and _fits_spans(chip, call, mask):
        routes.append("spans")
    if mask.documents:
        return [*routes, "documents"]
    if not (call.with_lse or is_large):
        return ["whole"]
    needs_autograd_or_scores = (
        call.softcap or call.dropout or mask.is_learned or mask.bias is not None
    )
    if not needs_autograd_or_scores:
        backend = choose_backend(chip, call.dtype, call.head_size)
        if backend.name != "math":
            routes.append("tiles")
    return [*routes, "blocks"]


def _is_quadratic(chip: Chip, call: Call, mask: Mask) -> bool:
    """Whether one call of SDPA would need a queries × keys tensor that nobody has made yet."""
    if call.softcap:
        return True
    if choose_backend(chip, call.dtype, call.head_size, dropout=call.dropout).name == "math":
        return True
    if chip.kind == "cpu" and mask.is_learned:
        return True
    if chip.kind != "cpu" and call.group > 1 and not mask.is_by_key:
        return True  # the mask would be repeated for each head of a group
    all_queries = slice(0, call.queries)
    return mask.needs_built_mask(all_queries, mask.keys(all_queries, call.keys))


def _fits_spans(chip: Chip, call: Call, mask: Mask) -> bool:
    """Whether our Triton kernel can take the call."""
    if not chip.runs_triton or not mask.has_spans or call.dropout:
        return False
    is_16_bit = call.dtype.itemsize == 2
    # Padding the heads would copy K and V, and context parallelism relies on every rank's saving
    # views of them.
    is_aligned = call.head_size % _HEAD_ALIGNMENT == 0 and call.value_size % _HEAD_ALIGNMENT == 0
    fits_grid = 0 < call.batch <= _MAX_BATCH and call.queries > 0 and call.keys > 0
    return is_16_bit and call.head_size <= _MAX_HEAD_SIZE and is_aligned and fits_grid
