"""A projection by each token's own experts, which reads their weights where they lie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import trial
from .chip import chip_of, why_no_triton
from .cpu import linear
from .route import Case, Route, Scratch

FEW_PAIRS = 16  # for each expert: up to so many, the time is that of reading the weights
_MOST_TOKENS_FOR_TWIN = 1


class RoutedLinear(NamedTuple):
    """One linear layer for each expert, for inference.

    A *pair* is a token and one of the experts that it has chosen.
    """

    weight: Tensor  # (experts, out, in), with any strides
    bias: Tensor | None  # (experts, out)

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Return (pairs, out) for `chosen` (tokens, k). x has a row for each token or pair."""
        if chip_of(x.device).runs_triton and trial.passes(self.route()):
            return self.by_kernel(x, chosen)
        return self.by_twin(x, chosen)

    def route(self) -> "RoutedRoute":
        return RoutedRoute(
            device=self.weight.device,
            dtype=self.weight.dtype,
            width=self.weight.shape[2],
            transposed=self.weight.stride(2) != 1,
            bias=self.bias is not None,
        )

    def by_kernel(self, x: Tensor, chosen: Tensor) -> Tensor:
        from .jit.routed import multiply_routed

        is_crowded = chosen.numel() > FEW_PAIRS * len(self.weight)
        return multiply_routed(x, self.weight, self.bias, chosen, is_crowded)

    def by_twin(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Multiply pair by pair. This reads `chosen` on the host."""
        pairs_in_row = chosen.numel() // len(x)
        rows = x.unbind()
        outs = []
        for pair, expert in enumerate(chosen.flatten().tolist()):
            bias = None if self.bias is None else self.bias[expert]
            outs.append(linear(rows[pair // pairs_in_row], self.weight[expert], bias))
        return torch.stack(outs)


def suits_routed_layers(
    x: Tensor, chosen: Tensor, layers: Sequence[RoutedLinear], can_group: bool
) -> bool:
    """Whether `layers` serve this batch better than PyTorch's grouped product or a loop."""
    if torch.is_grad_enabled() or trial.is_traced() or not chosen.numel():
        return False
    chip = chip_of(x.device)
    if not chip.runs_triton or not all(trial.passes(layer.route()) for layer in layers):
        return x.is_cpu and len(x) <= _MOST_TOKENS_FOR_TWIN
    groups_on_device = can_group and x.dtype == torch.bfloat16 and chip.groups_products
    return not groups_on_device or chosen.numel() <= FEW_PAIRS * len(layers[0].weight)


@dataclass(frozen=True)
class RoutedRoute(Route):
    """A `RoutedLinear` from `width` features."""

    name = "the experts' kernel"
    spares_the_host = True  # its twin cannot be replayed from a graph

    width: int
    transposed: bool
    bias: bool

    def why_not(self) -> str | None:
        return why_no_triton(self.device, self.dtype)

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        yield self._case(scratch, tokens=4, out_features=256)
        yield self._case(scratch, tokens=scratch.tokens // 2, out_features=67)

    def _case(self, scratch: Scratch, tokens: int, out_features: int) -> Case:
        experts = 5
        weight = scratch.normal(experts, out_features, self.width).mul_(self.width**-0.5)
        if self.transposed:
            weight = weight.mT.contiguous().mT
        layer = RoutedLinear(weight, scratch.normal(experts, out_features) if self.bias else None)
        chosen = scratch.normal(tokens, experts).topk(2).indices
        x = scratch.normal(tokens, self.width)
        return Case(lambda: [layer.by_kernel(x, chosen)], lambda: [layer.by_twin(x, chosen)])
