"""Find shards that repeat each other, as when every rank has drawn its own from the same random numbers."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_VALUES = 32  # of each shard. They are its first, since uneven shards that are drawn alike share only their start


@dataclass
class Origin:
    """What a layer knows of where its shards came from. Whole weights may repeat themselves, and that is no fault."""

    openings: dict[str, Tensor] = field(
        default_factory=dict
    )  # as of the last time that they were cut from a whole
    may_repeat: set[str] = field(default_factory=set)

    def note(self, name: str, shard: Tensor) -> None:
        self.openings[name] = opening_of(shard)

    def has_changed(self, name: str, opening: Tensor) -> bool:
        return name not in self.may_repeat and not are_alike(
            opening, self.openings.get(name, opening[:0])
        )


def opening_of(shard: Tensor) -> Tensor:
    """The first values of a matrix, on the CPU. It is empty for anything else, and where this process has none."""
    shard = shard.detach()
    shard = shard.to_local() if isinstance(shard, DTensor) else shard
    if shard.is_meta or shard.ndim < 2:
        return torch.empty(0, device="cpu")
    return shard[:_VALUES].flatten()[:_VALUES].to("cpu", torch.float32, copy=True)


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two openings look random and are equal up to a factor, which an initialiser takes from the shape."""
    if not len(first) == len(second) == _VALUES:
        return False
    turns = (first.diff()[1:] * first.diff()[:-1] < 0).sum()
    looks_random = turns > _VALUES // 4 and len(first.unique()) > _VALUES // 2
    return bool(looks_random and torch.cosine_similarity(first, second, 0, eps=1e-30) > 0.9999)
