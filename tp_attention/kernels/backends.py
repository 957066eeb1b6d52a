"""Which of PyTorch's attention kernels takes a call.

The choice is a pure function of the chip, the dtype, the shapes and the mask. The limits are those
of `sdp_utils.cpp` in PyTorch's source. cuDNN's kernel is never chosen: it plans anew for each
length, and has open faults at the shapes that shards have.
"""

from typing import Literal, NamedTuple

import torch

from .chip import Chip

_FLASH_DTYPES = (torch.float16, torch.bfloat16)


class Backend(NamedTuple):
    """One of PyTorch's kernels, and the dtype that it computes in.

    "math" is no kernel: it builds all the scores.
    """

    name: Literal["cpu", "flash", "efficient", "math"]
    dtype: torch.dtype


def choose_backend(
    chip: Chip,
    dtype: torch.dtype,
    head_size: int,
    *,
    masked: bool = False,
    uneven_causal: bool = False,
    dropout: bool = False,
) -> Backend:
    """Choose the backend, for forward and backward alike.

    Args:
        chip: Where the call runs.
        dtype: That of q, k and v, after autocast.
        head_size: That of q and k. On a GPU it is then padded to a multiple of 8, and v to the
            same size.
        masked: Whether the mask is a tensor.
        uneven_causal: Whether the call is causal, with more or fewer queries than keys.
        dropout: Whether weights are dropped.
    """
    if chip.kind == "cpu":
        return Backend("math" if dropout else "cpu", dtype)
    if chip.capability < (5, 0) or dtype == torch.float64:
        return Backend("math", dtype)
    if chip.capability < (8, 0):  # there is no flash kernel, and none at all for bfloat16
        if dtype == torch.bfloat16:
            return Backend("efficient", torch.float32)
        return Backend("efficient", dtype)
    # The flash kernel takes no mask, and aligns causality to the last key where the others take
    # the first.
    if masked or uneven_causal:
        return Backend("efficient", dtype)
    if dtype in _FLASH_DTYPES and _flash_takes_head(chip, head_size, dropout):
        return Backend("flash", dtype)
    return Backend("efficient", dtype)


def _flash_takes_head(chip: Chip, head_size: int, dropout: bool) -> bool:
    has_little_shared_memory = (8, 6) <= chip.capability <= (8, 9) or chip.capability[0] == 12
    if has_little_shared_memory and head_size > 192:  # backward fits only in one case
        return 224 < head_size <= 256 and not dropout
    return head_size <= 256
