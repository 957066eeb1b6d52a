"""Random numbers that are the same across a TP group, and those that must not be."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .group import Group


def generators(device: torch.device) -> dict[str, torch.Generator]:
    """The default generators that work on `device` draws from, by device type."""
    found = {"cpu": torch.default_generator}
    if device.type == "cuda":
        found["cuda"] = torch.cuda.default_generators[device.index or 0]
    return found


def share_rng(group: Group, device: torch.device) -> None:
    """Give every rank the first rank's random state."""
    for generator in generators(device).values():
        generator.set_state(group.all_gather(generator.get_state())[0].clone())


@contextmanager
def rank_rng(group: Group, like: Tensor) -> Iterator[None]:
    """Draw differently on each rank, at the cost of one draw from the shared stream however much each rank uses.

    The seed comes from that stream, so whatever restores it (recomputation, a resume) repeats these draws too.
    """
    if group.size == 1:
        yield
        return
    seed = int(torch.randint(2**31, (), device="cpu")) + group.rank
    states = [(generator, generator.get_state()) for generator in generators(like.device).values()]
    try:
        for generator, _ in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def drop_by_rank(dropout: nn.Dropout, group: Group) -> None:
    """For a dropout that sees other tokens or features on each rank, and so must not repeat one mask."""
    dropout.forward = partial(_drop, dropout, group)  # type: ignore[method-assign]


def _drop(dropout: nn.Dropout, group: Group, x: Tensor) -> Tensor:
    if not (dropout.training and dropout.p):
        return x
    with rank_rng(group, x):
        return torch.dropout(x, dropout.p, True)
