"""Random numbers that are the same across a TP group, and those that must not be."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.overrides import get_default_nowrap_functions

from ..communication.group import Group
from ..torch_private import ignoring_subclasses, tree_leaves, tree_map_only

# The names of PyTorch's operations that may draw random numbers. Forking the generators for every
# operation would be slow.
_RANDOM_NAME = re.compile(
    "dropout|^rand|bernoulli|^normal|uniform|exponential|geometric|cauchy|poisson|nomial|rrelu"
    "|gumbel|scaled_dot"
)
_RANDOM_OPERATIONS = frozenset(
    name for name in (*dir(torch), *dir(Tensor), *dir(nn.functional)) if _RANDOM_NAME.search(name)
)


def generators(device: torch.device) -> dict[str, torch.Generator]:
    """Return the default generators that work on `device` draws from, by device type."""
    by_type = {"cpu": torch.default_generator}
    if device.type == "cuda":
        by_type["cuda"] = torch.cuda.default_generators[device.index or 0]
    return by_type


def share_rng(group: Group, device: torch.device) -> None:
    """Give every rank the first rank's random state. Every rank must call it."""
    for generator in generators(device).values():
        states = group.all_gather(generator.get_state())
        generator.set_state(states[0].clone())


@contextmanager
def rank_rng(group: Group, like: Tensor) -> Iterator[None]:
    """Draw differently on each rank meanwhile, on the CPU and on the device of `like`.

    It costs one draw from the shared stream, however much each rank uses. That draw is the seed, so
    whatever restores the stream (recomputation, a resumed run) repeats the ranks' draws too. If the
    body draws nothing, the stream stays as it was.
    """
    if group.size == 1:
        yield
        return
    forked = list(generators(like.device).values())
    state_before_seed = torch.get_rng_state()
    seed = int(torch.randint(2**31, (), device="cpu")) + group.rank
    shared_states = [generator.get_state() for generator in forked]
    seeded_states = [generator.manual_seed(seed).get_state() for generator in forked]
    try:
        yield
    finally:
        has_drawn = False
        for generator, seeded, shared in zip(forked, seeded_states, shared_states, strict=True):
            has_drawn = has_drawn or not torch.equal(generator.get_state(), seeded)
            generator.set_state(shared)
        if not has_drawn:
            torch.set_rng_state(state_before_seed)


class RankLocal(Tensor):
    """An activation of which each rank has other features or tokens, in the user's own code.

    Whatever is computed from it is one too. Dropout on it differs by rank, and so does any other
    draw in its shape.
    """

    group: Group

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> object:
        kwargs = kwargs or {}
        with ignoring_subclasses():
            source = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
            if getattr(function, "__name__", "") in _RANDOM_OPERATIONS:
                result = _draw_by_rank(source, function, args, kwargs)
            else:
                result = function(*args, **kwargs)
            if function in get_default_nowrap_functions():  # Such as reading `.grad`.
                return result

            def mark(x: Tensor) -> Tensor:
                return x if isinstance(x, cls) else _mark(x, source.group)

            return tree_map_only(Tensor, mark, result)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return unmarked(self).__reduce_ex__(protocol)


def rank_local(x: Tensor, group: Group) -> Tensor:
    """Mark what a layer hands to the user's code as being only this rank's part."""
    return x if group.size == 1 else _mark(x, group)


def unmarked(x: Tensor) -> Tensor:
    """Return what a layer gets from the user's code as a plain tensor."""
    if not isinstance(x, RankLocal):
        return x
    with ignoring_subclasses():
        return x.view_as(x)


def _mark(x: Tensor, group: Group) -> RankLocal:
    marked = x.as_subclass(RankLocal)
    marked.group = group
    return marked


@torch.compiler.disable
def _draw_by_rank(source: RankLocal, function: Callable, args: Sequence, kwargs: Mapping) -> object:
    with ignoring_subclasses(), rank_rng(source.group, source):
        return function(*args, **kwargs)


def drop_by_rank(dropout: nn.Dropout, group: Group) -> None:
    """Give a dropout another mask on each rank, because it sees other tokens or features there."""
    dropout.forward = partial(_drop, dropout, group)  # type: ignore[method-assign]


def _drop(dropout: nn.Dropout, group: Group, x: Tensor) -> Tensor:
    if not dropout.training or dropout.p == 0:
        return x
    with rank_rng(group, x):
        return torch.dropout(x, dropout.p, train=True)
