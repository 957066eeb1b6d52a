"""The ways to compute attention, and which of them suit a call: a pure function of the chip, dtype, shapes and mask."""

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


class Call(NamedTuple):
    """All that the choice depends on, besides the chip and the mask."""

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
    """The routes that can take the call, best first. The last needs no trial.

    None of them builds a mask or scores for more than `block` queries at a time.
    """
    is_learned = mask.given is not None and mask.given.requires_grad
    is_large = call.queries > block and (
        call.with_lse or _is_quadratic(chip, call, mask, is_learned)
    )
    routes: list[RouteName] = []
    if (is_large or mask.documents) and _fits_spans(chip, call, mask):
        routes.append("spans")
    if mask.documents:
        return [*routes, "documents"]
    if not (call.with_lse or is_large):
        return ["whole"]
    needs_autograd_or_scores = call.softcap or call.dropout or is_learned or mask.bias is not None
    if (
        not needs_autograd_or_scores
        and choose_backend(chip, call.dtype, call.head_size).name != "math"
    ):
        routes.append("tiles")
    return [*routes, "blocks"]


def _is_quadratic(chip: Chip, call: Call, mask: Mask, is_learned: bool) -> bool:
    """Whether one call of SDPA would need a queries × keys tensor that nobody has made yet."""
    if (
        call.softcap
        or choose_backend(chip, call.dtype, call.head_size, dropout=call.dropout).name == "math"
    ):
        return True
    if chip.kind == "cpu" and is_learned:
        return True
    if (
        chip.kind != "cpu" and call.group > 1 and not mask.is_by_key
    ):  # it is repeated for each head of a group
        return True
    everything = slice(0, call.queries)
    return mask.needs_built_mask(everything, mask.keys(everything, call.keys))


def _fits_spans(chip: Chip, call: Call, mask: Mask) -> bool:
    if not (chip.runs_triton and mask.has_spans) or call.dropout:
        return False
    # Padding the heads would copy K and V, and context parallelism relies on every rank's saving views of them.
    is_aligned = call.head_size % 8 == 0 and call.value_size % 8 == 0
    fits_grid = 0 < call.batch < 2**16 and call.queries > 0 and call.keys > 0
    return call.dtype.itemsize == 2 and call.head_size <= 256 and is_aligned and fits_grid
