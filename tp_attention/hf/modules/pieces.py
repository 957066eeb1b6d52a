"""When the parts of a layer that treat each token by itself run in pieces of the sequence."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...parallel.layers.recompute import count_pieces, in_pieces


@dataclass(eq=False)
class Pieces:
    """On a long row, if that costs no computation: without gradients, or where `layer` is computed again anyway."""

    layer: nn.Module | None = None

    def __call__(
        self, function: Callable[..., Tensor], *tensors: Tensor, dim: int = 1, ranks: int = 1
    ) -> Tensor:
        """`ranks` ranks have as many tokens each, which `function` gathers."""
        layer, x = self.layer, tensors[0]
        if (
            layer is None
            or torch.compiler.is_compiling()
            or (count := count_pieces(x.shape[dim] * ranks, x.device.type)) == 1
        ):
            return function(*tensors)
        if torch.is_grad_enabled() and not (
            layer.training and getattr(layer, "gradient_checkpointing", False)
        ):
            return function(*tensors)
        return in_pieces(function, tensors, dim, count)
