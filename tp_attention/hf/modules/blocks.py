"""What every block in a decoder layer has, whether it runs the model's own code or ours."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...attention.batch import Batch
from ...parallel.layers.block import Block
from ...parallel.layers.recompute import count_pieces, in_pieces
from ..compat import Arguments
from ..running.call import is_generating


@dataclass(eq=False)
class Piecewise:
    """Runs a function that treats each token by itself on pieces of a long row, to save memory.

    It does so only where that costs no computation: without gradients, or where `layer` is
    computed again in backward anyway. Without a `layer` it never does.
    """

    layer: nn.Module | None = None

    def __call__(
        self, function: Callable[..., Tensor], *tensors: Tensor, dim: int = 1, ranks: int = 1
    ) -> Tensor:
        """Return `function(*tensors)`.

        Args:
            function: What to run.
            tensors: Its arguments, which have the same tokens.
            dim: Their dimension that counts the tokens.
            ranks: How many ranks' tokens `function` gathers.
        """
        if self.layer is None or torch.compiler.is_compiling():
            return function(*tensors)
        first = tensors[0]
        count = count_pieces(first.shape[dim] * ranks, first.device.type)
        if count == 1:
            return function(*tensors)
        is_recomputed = self.layer.training and getattr(self.layer, "gradient_checkpointing", False)
        if torch.is_grad_enabled() and not is_recomputed:
            return function(*tensors)
        return in_pieces(function, tensors, dim, count)


class DecoderBlock(Block):
    """The attention, the MLP or the experts of a decoder layer."""

    def splits_sequence(self) -> bool:
        return self.sequence_parallel and not is_generating()  # one token cannot be split

    def place_in(self, layer: nn.Module, sequence_parallel: bool) -> None:
        """Tell the block which layer it belongs to, and whether that has only some tokens."""
        self.sequence_parallel = sequence_parallel


class TokenBlock(DecoderBlock):
    """A block that treats each token by itself."""

    runs_in_pieces = True
    piecewise = Piecewise()

    def place_in(self, layer: nn.Module, sequence_parallel: bool) -> None:
        super().place_in(layer, sequence_parallel)
        self.piecewise = Piecewise(layer)

    def run_piecewise(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        ranks = self.mesh.tp_size if self.splits_sequence() else 1
        return self.piecewise(function, x, ranks=ranks)


def refuse_other_mask(batch: Batch, kwargs: Arguments) -> None:
    """Attention reads its mask from `batch`, so it would miss what a hook did to its argument."""
    if batch.unread_mask is None:
        return
    if kwargs.get("attention_mask", batch.unread_mask) is not batch.unread_mask:
        raise ValueError(
            "a hook or a patch has changed a layer's attention_mask; pass a 4-D mask to the model"
        )
