"""How far a sharded model's results are from the whole model's."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...parallel.layers.randomness import generators
from ...parallel.saving.whole import shares_of
from ...parallel.sharding.inventory import by_stored_name, entries

TOLERANCE = 3e-4  # of a tensor's norm, in float32


def relative_error(actual: Tensor | None, expected: Tensor) -> float:
    """Return the norm of the difference, as a share of the expected norm."""
    if actual is None or actual.shape != expected.shape:
        return 1.0
    difference = (actual - expected).detach().norm()
    return float(difference / expected.detach().norm().clamp(min=1e-30))


@dataclass
class _Difference:
    norm: float
    expected_norm: float
    elements: int


class GradientErrors:
    """Compares a sharded model's gradients with whole ones, which need not all exist at once."""

    def __init__(self, sharded: nn.Module) -> None:
        self._parts = by_stored_name(entries(sharded, buffers=False, ties=False))
        self._differences: dict[str, _Difference] = {}
        self._largest_rms = 0.0

    def add(self, name: str, whole_gradient: Tensor) -> None:
        """Take the whole model's gradient of the parameter `name`."""
        whole_gradient = whole_gradient.to_dense().float()
        self._largest_rms = max(self._largest_rms, float(whole_gradient.square().mean().sqrt()))
        for part, expected in shares_of(self._parts[name], whole_gradient):
            actual = part.tensor.grad
            difference = expected if actual is None else actual.to_dense() - expected
            norms = float(difference.norm()), float(expected.norm())
            self._differences[part.name] = _Difference(*norms, expected.numel())

    def by_name(self, least_share: float) -> dict[str, float]:
        """Return this rank's relative errors, in the order in which the gradients were added.

        A gradient that is zero in theory is all rounding. So none is measured against less than
        `least_share` of the largest.
        """
        errors = {}
        for name, difference in self._differences.items():
            least_norm = least_share * self._largest_rms * difference.elements**0.5
            errors[name] = difference.norm / max(difference.expected_norm, least_norm, 1e-30)
        return errors


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Keep a proof on `device` apart from the caller's modes, random numbers and warnings."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(gpus),
        warnings.catch_warnings(action="ignore"),
    ):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    for generator in generators(device).values():
        generator.manual_seed(seed)
