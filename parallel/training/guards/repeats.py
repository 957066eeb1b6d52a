"""Find shards that repeat each other, as when each rank has drawn its own from the same seed.

Shards are compared by their *openings*, which are their first few values. Uneven shards that were
drawn from the same random numbers have only their start in common.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_OPENING_LENGTH = 32
_MIN_SIMILARITY = 0.9999


@dataclass
class Origin:
    """What a layer knows of where its shards came from.

    Whole weights may repeat themselves, and that is no fault. So repeats count only in a shard that
    has changed since it was taken from a whole.

    Attributes:
        openings: Each shard's opening when it was last taken from a whole, by parameter name.
        may_repeat: The parameters whose whole was found to repeat itself.
    """

    openings: dict[str, Tensor] = field(default_factory=dict)
    may_repeat: set[str] = field(default_factory=set)

    def note(self, name: str, shard: Tensor) -> None:
        """Record that `shard` was just taken from a whole."""
        self.openings[name] = opening_of(shard)

    def has_changed(self, name: str, opening: Tensor) -> bool:
        """Return whether a repeat in the shard with this `opening` would be new."""
        if name in self.may_repeat:
            return False
        return name not in self.openings or not are_alike(opening, self.openings[name])


def opening_of(shard: Tensor) -> Tensor:
    """Return the first values of a matrix, on the CPU.

    The result is empty for anything but a matrix, and where this process has no values.
    """
    shard = shard.detach()
    if isinstance(shard, DTensor):
        shard = shard.to_local()
    if shard.is_meta or shard.ndim < 2:
        return torch.empty(0, device="cpu")
    first_values = shard[:_OPENING_LENGTH].flatten()[:_OPENING_LENGTH]
    return first_values.to("cpu", torch.float32, copy=True)


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Return whether two openings look random, and are equal up to a factor.

    The factor may differ because an initialiser takes it from the shard's shape.
    """
    if len(first) != _OPENING_LENGTH or len(second) != _OPENING_LENGTH:
        return False
    if not _looks_random(first):
        return False
    return bool(torch.cosine_similarity(first, second, dim=0, eps=1e-30) > _MIN_SIMILARITY)


def _looks_random(opening: Tensor) -> bool:
    """Return whether the values often change direction, and most of them are distinct."""
    steps = opening.diff()
    turns = int((steps[1:] * steps[:-1] < 0).sum())
    return turns > _OPENING_LENGTH // 4 and len(opening.unique()) > _OPENING_LENGTH // 2
