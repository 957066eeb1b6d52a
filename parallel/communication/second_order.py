"""Gradients that can be differentiated again, as `create_graph=True` asks.

Our own backward functions save time or memory in ways that autograd cannot follow. When a graph of the backward pass is
wanted, they hand over to a plain formula instead.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def is_recording_backward() -> bool:
    """Inside a backward function, whether the caller has passed `create_graph=True`."""
    return torch.is_grad_enabled()


def gradients_by_formula(
    formula: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of `inputs`, with their graph, given the `gradients` of the results of `formula(*inputs)`."""
    # An input may descend from another, as with tied weights. Its view counts only the direct use.
    views = [None if x is None else x.view_as(x) for x in inputs]
    wanted = [x for x in views if x is not None and x.requires_grad]
    results = [
        result
        for result, gradient in zip(formula(*views), gradients, strict=True)
        if gradient is not None
    ]
    given = [gradient for gradient in gradients if gradient is not None]
    found = iter(torch.autograd.grad(results, wanted, given, create_graph=True, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in views]
