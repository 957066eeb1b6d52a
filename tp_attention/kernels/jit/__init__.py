"""The Triton kernels. The files of this folder import Triton, so ask `chip.why_no_triton` before importing one."""

from torch import Tensor


def by_token(like: Tensor, size: int) -> Tensor:
    """An empty (B, H, length, size), laid out as a projection reads and writes it."""
    batch, heads, length, _ = like.shape
    return like.new_empty_strided(
        (batch, heads, length, size), (length * heads * size, size, heads * size, 1)
    )
