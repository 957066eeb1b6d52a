"""Let a user's hook on a block's projection see, and change, the tensors of one device.

On its own the hook would see a share of the features, or one term of a sum. So a hooked projection
gets collectives of its own, and every rank needs the same hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from ..communication.collectives import (
    gather_slices,
    keep_slice,
    paired,
    share_gradient,
    sum_gradient,
    sum_partials,
)
from ..sharding.shards import Shard, Sharded
from .linear import added_once


def call_column(layer: nn.Module, x: Tensor) -> Tensor:
    """Return this rank's columns of `layer(x)` inside a block, while hooks see all columns.

    `layer` is a column-parallel layer, or an adapter around one.
    """
    base = _sharded_layer(layer)
    group = base.mesh.tp
    weight = base.shards["weight"]

    def by_feature(y: Tensor) -> Shard:
        return replace(weight, shape=(*y.shape[:-1], weight.shape[0]), dim=y.ndim - 1)

    def forward_of_whole(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        columns = forward(sum_gradient(x, group))
        # Each holder of these columns gets their whole gradient, and the layer adds those up.
        columns = share_gradient(columns, base.holders)
        shard = by_feature(columns)
        return paired(columns, group, partial(shard.gather, group=group), shard.take)

    with _around_forward(layer, forward_of_whole):
        # The input's gradient is whole here, and the block adds up the ranks' once more.
        whole = layer(share_gradient(x, group))
    return by_feature(whole).take(sum_gradient(whole, group)).contiguous()


def call_row(layer: nn.Module, x: Tensor) -> Tensor:
    """Return this rank's term of `layer(x)` inside a block, while hooks see whole tensors.

    `layer` is a row-parallel layer, or an adapter around one.
    """
    base = _sharded_layer(layer)
    group = base.mesh.tp
    slices = base.shards["weight"].slices

    def forward_of_whole(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        return sum_partials(forward(keep_slice(x, group, -1, slices)), group)

    with _around_forward(layer, forward_of_whole):
        whole = layer(gather_slices(x, group, -1, slices))
    # It needs a copy, because the hook may keep `whole`, and the block sums in place.
    term = added_once(whole.clone(), base.mesh)
    assert term is not None
    return term


def _sharded_layer(layer: nn.Module) -> Sharded:
    return next(module for module in layer.modules() if isinstance(module, Sharded))


@contextmanager
def _around_forward(layer: nn.Module, wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Wrap the layer's `forward` meanwhile: the only place between its hooks and its shards."""
    vars(layer)["forward"] = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        del vars(layer)["forward"]
