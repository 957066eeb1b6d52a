"""A user's hook on a block's projection sees, and may change, the tensors that it would on one device.

On its own it would see a share of the features, or one term of a sum. So a hooked projection gets collectives of its
own, and every rank needs the same hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from ..communication.collectives import (
    gather_slices,
    keep_slice,
    share_gradient,
    sum_gradient,
    sum_partials,
)
from ..sharding.shards import Sharded
from .linear import added_once


def call_column(layer: nn.Module, x: Tensor) -> Tensor:
    """This rank's columns of `layer(x)`, inside a block. `layer` may be an adapter around the sharded one."""
    base = _sharded_part(layer)
    group, shard = base.mesh.tp, base.shards["weight"]

    def whole(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        own = share_gradient(forward(sum_gradient(x, group)), base.holders)
        return gather_slices(own, group, -1, shard.slices)

    with _around_forward(layer, whole):
        out = layer(share_gradient(x, group))
    return sum_gradient(out, group)[..., shard.own.start : shard.own.stop].contiguous()


def call_row(layer: nn.Module, x: Tensor) -> Tensor:
    """A term of `layer(x)` that adds up over the ranks, inside a block."""
    base = _sharded_part(layer)
    group, slices = base.mesh.tp, base.shards["weight"].slices

    def whole(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        return sum_partials(forward(keep_slice(x, group, -1, slices)), group)

    with _around_forward(layer, whole):
        out = layer(gather_slices(x, group, -1, slices))
    term = added_once(
        out.clone(), base.mesh
    )  # the hook may keep `out`, and the sum is taken in place
    assert term is not None
    return term


def _sharded_part(layer: nn.Module) -> Sharded:
    return next(part for part in layer.modules() if isinstance(part, Sharded))


@contextmanager
def _around_forward(layer: nn.Module, wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Hooks run outside `forward`, so this is the only place between them and the shards."""
    vars(layer)["forward"] = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        del vars(layer)["forward"]
