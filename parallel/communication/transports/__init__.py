"""The ways in which tensors travel between ranks."""

from typing import Protocol

from torch import Tensor


class Transport(Protocol):
    """Fills `out` from the ranks' contiguous tensors. A failure of another rank is a `RuntimeError`."""

    def all_reduce(self, out: Tensor) -> None:
        """Replace `out` by its sum over the ranks, bit-equal on all of them."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """`out[r]` is rank r's `x`."""

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        """`out` is the sum over the ranks of `x[this rank]`."""

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        """`out[r]` is rank r's `x[this rank]`."""
