"""Norms of the queries or keys whose weights differ by head, and so are sharded with the heads."""

import torch
from torch import Tensor

from ..parallel.communication.collectives import sum_gradient, sum_statistic
from ..parallel.layers.replicas import call_with_summed_gradients
from .blocks import PlannedModule


class PerHeadNorm(PlannedModule):
    """A norm of one head at a time, with a row of weights for each head."""

    def forward(self, x: Tensor) -> Tensor:
        # Ranks that share a KV head each see only their own queries' part of its gradient.
        return call_with_summed_gradients(self.original, self.holders, self.original_forward, x)


class FullWidthNorm(PlannedModule):
    """An RMS norm across all heads, of which this rank has some."""

    weight: Tensor

    def forward(self, x: Tensor, mean_square: Tensor | None = None) -> Tensor:
        """Normalise (B, Q, this rank's features).

        A caller with several norms can save a collective: it adds up their `own_term`s over the
        ranks at once, and passes each sum as `mean_square`.
        """
        if mean_square is None:
            mean_square = sum_statistic(self.own_term(x), self.mesh.tp)
        epsilon = getattr(self.original, "variance_epsilon", None) or self.original.eps
        normed = x * torch.rsqrt(mean_square + epsilon)
        return (sum_gradient(self.weight, self.holders) * normed).to(x.dtype)

    def own_term(self, x: Tensor) -> Tensor:
        """Return this rank's term of the mean square, (B, Q, 1). A shared head counts once."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        (features,) = self.shards["weight"].shape
        return wide.square().sum(-1, keepdim=True) / (self.holders.size * features)
