"""The ways in which tensors travel between ranks."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

Gather = Callable[[Any], list[Any]]  # A collective from this rank's object to every rank's.


class Transport(Protocol):
    """Fills `out` from the ranks' contiguous tensors. A peer's failure is a `RuntimeError`."""

    def all_reduce(self, out: Tensor) -> None:
        """Replace `out` by its sum over the ranks, bit-equal on all of them."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Set `out[r]` to rank r's `x`."""

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        """Set `out` to the sum of `x[this rank]` over the ranks."""

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        """Set `out[r]` to rank r's `x[this rank]`."""
