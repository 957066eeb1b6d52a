"""Which of PyTorch's attention kernels takes a call: a pure function of the chip, the dtype, the shapes and the mask.

The limits are those of `sdp_utils.cpp` in PyTorch's source. cuDNN's kernel is never chosen: it plans anew for each
length, and has open faults at the shapes that shards have.
"""

from typing import Literal, NamedTuple

import torch

from .chip import Chip

_HALVES = (torch.float16, torch.bfloat16)


class Backend(NamedTuple):
    name: Literal[
        "cpu", "flash", "efficient", "math"
    ]  # "math" is no kernel: it builds all the scores
    dtype: torch.dtype  # that it computes in


def choose_backend(
    chip: Chip,
    dtype: torch.dtype,
    head_size: int,
    *,
    masked: bool = False,
    uneven_causal: bool = False,
    dropout: bool = False,
) -> Backend:
    """The backend for forward and backward alike.

    Args:
        chip: Where the call runs.
        dtype: That of q, k and v, after autocast.
        head_size: That of q and k. On a GPU it is then padded to a multiple of 8, and v to the same.
        masked: Whether the mask is a tensor.
        uneven_causal: Whether the call is causal, with more or fewer queries than keys.
        dropout: Whether weights are dropped.
    """
    if chip.kind == "cpu":
        return Backend("math" if dropout else "cpu", dtype)
    if chip.capability < (5, 0) or dtype == torch.float64:
        return Backend("math", dtype)
    if chip.capability < (8, 0):  # there is no flash kernel, and none at all for bfloat16
        return Backend("efficient", torch.float32 if dtype == torch.bfloat16 else dtype)
    # The flash kernel takes no mask, and aligns causality to the last key where the others take the first.
    if (
        masked
        or uneven_causal
        or dtype not in _HALVES
        or not _flash_takes(chip, head_size, dropout)
    ):
        return Backend("efficient", dtype)
    return Backend("flash", dtype)


def _flash_takes(chip: Chip, head_size: int, dropout: bool) -> bool:
    has_little_shared_memory = (8, 6) <= chip.capability <= (8, 9) or chip.capability[0] == 12
    if has_little_shared_memory and head_size > 192:  # backward does not fit
        return 224 < head_size <= 256 and not dropout
    return head_size <= 256
