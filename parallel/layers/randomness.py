"""Random numbers that are the same across a TP group, and those that must not be."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves, tree_map_only

from ..communication.group import Group

# PyTorch's operations that may draw random numbers. Forking the generators for every operation would be slow.
_WORDS = "dropout|^rand|bernoulli|^normal|uniform|exponential|geometric|cauchy|poisson|nomial|rrelu|gumbel|scaled_dot"
_RANDOM = frozenset(
    name for home in (torch, Tensor, nn.functional) for name in dir(home) if re.search(_WORDS, name)
)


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

    The seed comes from that stream, so whatever restores it (recomputation, a resume) repeats these draws too. If the
    body draws nothing, the stream stays as it was.
    """
    if group.size == 1:
        yield
        return
    own = list(generators(like.device).values())
    untouched = torch.get_rng_state()
    seed = int(torch.randint(2**31, (), device="cpu")) + group.rank
    shared = [generator.get_state() for generator in own]
    seeded = [generator.manual_seed(seed).get_state() for generator in own]
    try:
        yield
    finally:
        has_drawn = not all(map(torch.equal, seeded, (generator.get_state() for generator in own)))
        for generator, state in zip(own, shared, strict=True):
            generator.set_state(state)
        if not has_drawn:
            torch.set_rng_state(untouched)


class RankLocal(Tensor):
    """An activation of which each rank has other features or tokens, on its way through the user's own code.

    Whatever is computed from it is one too. Dropout on it, like any other draw in its shape, differs by rank.
    """

    group: Group

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            source = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
            if getattr(function, "__name__", "") in _RANDOM:
                result = _draw_by_rank(source, function, args, kwargs or {})
            else:
                result = function(*args, **kwargs or {})
            if function in get_default_nowrap_functions():  # such as reading `.grad`
                return result
            return tree_map_only(
                Tensor, lambda x: x if isinstance(x, cls) else _mark(x, source.group), result
            )

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return unmarked(self).__reduce_ex__(protocol)


def rank_local(x: Tensor, group: Group) -> Tensor:
    """Mark what a layer hands to the user's code, if it is only this rank's part."""
    return x if group.size == 1 else _mark(x, group)


def unmarked(x: Tensor) -> Tensor:
    """What a layer gets from the user's code, as a plain tensor."""
    if not isinstance(x, RankLocal):
        return x
    with torch._C.DisableTorchFunctionSubclass():
        return x.view_as(x)


def _mark(x: Tensor, group: Group) -> RankLocal:
    marked = x.as_subclass(RankLocal)
    marked.group = group
    return marked


@torch.compiler.disable
def _draw_by_rank(source: RankLocal, function: Callable, args: Sequence, kwargs: Mapping) -> object:
    with torch._C.DisableTorchFunctionSubclass(), rank_rng(source.group, source):
        return function(*args, **kwargs)


def drop_by_rank(dropout: nn.Dropout, group: Group) -> None:
    """For a dropout that sees other tokens or features on each rank, and so must not repeat one mask."""
    dropout.forward = partial(_drop, dropout, group)  # type: ignore[method-assign]


def _drop(dropout: nn.Dropout, group: Group, x: Tensor) -> Tensor:
    if not (dropout.training and dropout.p):
        return x
    with rank_rng(group, x):
        return torch.dropout(x, dropout.p, True)
