"""How a fast route describes itself to the trial: the kind of call, and cases for it and its plain twin."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

Work = Callable[[], Sequence[Tensor]]


class Case(NamedTuple):
    """The same work done in two ways, which must give the same tensors. Each may be called several times."""

    fast: Work
    twin: Work


class Scratch:
    """Random tensors for a trial, from a generator of its own."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.tokens = 1089 if device.type == "cuda" else 97  # several tiles, and one token more
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self.dtype, device=self.device)

    def heads(self, batch: int, heads: int, tokens: int, size: int) -> Tensor:
        """(batch, heads, tokens, size), laid out as a projection writes it."""
        return self.normal(batch, tokens, heads, size).transpose(1, 2)

    def padding(self, tokens: int) -> Tensor:
        """(2, tokens), False for padding: the first third of one row, and a few scattered tokens of the other."""
        places = torch.arange(tokens, device=self.device)
        return torch.stack([places >= tokens // 3, places % 11 != 5])


def with_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], for_result: Tensor
) -> list[Tensor]:
    """The result, and the gradients of the `inputs` if `for_result` is its own."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, for_result.to(result.dtype))]


@dataclass(frozen=True)
class Route:
    """One kind of call by a fast route. A subclass adds a field for each thing that selects other code."""

    name: ClassVar[str]
    # A GPU's routes are timed on the GPU alone, since the host runs ahead of it. That is unfair to a route whose gain
    # is to spare the host, which sets this.
    spares_the_host: ClassVar[bool] = False

    device: torch.device
    dtype: torch.dtype

    def why_not(self) -> str | None:
        """A limit that is known without a trial."""
        return None

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Work whose lengths cross the route's tiles. The first case is also timed, so it should be a usual one."""
        raise NotImplementedError

    def coarsest_dtype(self) -> torch.dtype:
        """The dtype whose rounding the route and its twin may differ by."""
        return self.dtype

    def describe(self) -> str:
        """The kind of call, such as "bfloat16, head_size=64, group=3, softcap"."""
        words = [str(self.dtype)]
        for field in fields(self)[2:]:
            value = getattr(self, field.name)
            if field.compare and value:
                words.append(field.name if value is True else f"{field.name}={value}")
        return ", ".join(words).replace("torch.", "")
