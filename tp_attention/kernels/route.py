"""How a fast route describes itself to the trial: its kind of call, and cases to try it on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

Work = Callable[[], Sequence[Tensor]]

# The usual length in a trial: several tiles, and one token more.
_GPU_TOKENS = 1089
_CPU_TOKENS = 97


class Case(NamedTuple):
    """The same work done in two ways, which must give the same tensors.

    Each may be called several times.
    """

    fast: Work
    twin: Work


class Scratch:
    """Random tensors for a trial. They come from its own generator, so the user's is left alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.tokens = _GPU_TOKENS if device.type == "cuda" else _CPU_TOKENS
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        """Draw a tensor from the standard normal distribution."""
        return torch.randn(shape, generator=self._generator, dtype=self.dtype, device=self.device)

    def heads(self, batch: int, heads: int, tokens: int, size: int) -> Tensor:
        """Draw (batch, heads, tokens, size), laid out as a projection writes it."""
        return self.normal(batch, tokens, heads, size).transpose(1, 2)

    def padding(self, tokens: int) -> Tensor:
        """Make a mask of (2, tokens) that is False for padding.

        The padding is the first third of one row, and a few scattered tokens of the other.
        """
        positions = torch.arange(tokens, device=self.device)
        left_padded = positions >= tokens // 3
        scattered = positions % 11 != 5
        return torch.stack([left_padded, scattered])


def with_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], for_result: Tensor
) -> list[Tensor]:
    """Run `function(*inputs)` forward, and backward from the gradient `for_result`.

    Returns:
        The result, followed by the gradient of each input.
    """
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, for_result.to(result.dtype))
    return [result.detach(), *gradients]


@dataclass(frozen=True)
class Route:
    """One kind of call by a fast route.

    A subclass adds a field for each thing that selects other code. Equal routes share one trial.
    """

    name: ClassVar[str]
    # A GPU's routes are timed on the GPU alone, since the host runs ahead of it. That is unfair to
    # a route whose gain is to spare the host, which sets this.
    spares_the_host: ClassVar[bool] = False

    device: torch.device
    dtype: torch.dtype

    def why_not(self) -> str | None:
        """Name a limit that rules the route out without a trial, if there is one."""
        return None

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Yield work whose lengths cross the route's tiles.

        The first case is also timed, so it should be a usual one.
        """
        raise NotImplementedError

    def coarsest_dtype(self) -> torch.dtype:
        """Return the dtype whose rounding the route and its twin may differ by."""
        return self.dtype

    def describe(self) -> str:
        """Put the kind of call in words, such as "bfloat16, head_size=64, group=3, softcap"."""
        words = [str(self.dtype)]
        for field in fields(self):
            if field.name in ("device", "dtype") or not field.compare:
                continue
            value = getattr(self, field.name)
            if value is True:
                words.append(field.name)
            elif value:
                words.append(f"{field.name}={value}")
        return ", ".join(words).replace("torch.", "")
