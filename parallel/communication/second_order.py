"""Gradients that can be differentiated again, as `create_graph=True` asks.

Our own backward functions save time or memory in ways that autograd cannot follow. When a graph of
the backward pass is wanted, they hand over to a plain formula instead.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def is_recording_backward() -> bool:
    """Inside a backward function, return whether the caller has passed `create_graph=True`."""
    return torch.is_grad_enabled()


def gradients_by_formula(
    formula: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Differentiate `formula(*inputs)` with autograd, and keep the graph of doing so.

    Args:
        formula: A function from the inputs to a sequence of results.
        inputs: Its arguments.
        gradients: The gradient of each result, or None where there is none.

    Returns:
        The gradient of each input, or None where it needs none.
    """
    # An input may descend from another, as with tied weights. Its view counts only the direct use.
    views = [None if x is None else x.view_as(x) for x in inputs]
    wanted = {index: x for index, x in enumerate(views) if x is not None and x.requires_grad}

    results = []
    result_gradients = []
    for result, gradient in zip(formula(*views), gradients, strict=True):
        if gradient is not None:
            results.append(result)
            result_gradients.append(gradient)

    found = torch.autograd.grad(
        results, list(wanted.values()), result_gradients, create_graph=True, allow_unused=True
    )
    by_index = dict(zip(wanted, found, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]
