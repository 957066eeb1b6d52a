"""A model's own linear layers, on shards and with their collectives."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.communication.collectives import gather_columns, sum_gradient, sum_partials
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.linear import added_once
from ...parallel.layers.randomness import rank_local, unmarked
from ...parallel.layers.replicas import call_with_parameters, call_with_summed_gradients
from ...parallel.sharding.shards import Section, Shard, Sharded
from ...parallel.training.guards.entry import check_call
from ...parallel.training.guards.inputs import InputWatch
from ..parts import is_transposed
from .columns import Columns
from .mixins import mix_in


@dataclass(eq=False)
class Entrance:
    """What a block's input projections share, such as one all-reduce of their input's gradient.

    Attributes:
        last: The latest input, its version, and what the projections read in its place.
        may_drop: Whether a dropout in the block is on, as it can be in an evaluated model too.
    """

    last: tuple[Tensor, int, Tensor] | None = None
    may_drop: bool = False

    def enter(self, x: Tensor, group: Group) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if torch.compiler.is_compiling():
            return sum_gradient(x, group)
        if self.last is None or self.last[0] is not x or self.last[1] != x._version:
            self.last = (x, x._version, sum_gradient(x, group))
        return self.last[2]

    def forget(self) -> None:
        if self.last is not None:
            self.last = None


class Projection(Sharded):
    """What we add to a linear layer. `super().forward` is that layer's own."""

    weight: Tensor
    bias: Tensor | None
    entrance: Entrance


class Column(Projection):
    """Gives this rank's output features."""

    columns: Columns
    watch: InputWatch | None = None

    def forward(self, x: Tensor) -> Tensor:
        group = self.mesh.tp
        x = unmarked(x)
        check_call(self, self.watch, group, {"x": x})
        x = self.entrance.enter(x, group)
        # Ranks that share a KV head each see only their own queries' part of its gradient.
        y = call_with_summed_gradients(self, self.holders, super().forward, x)
        y = self.columns.pool(y, group.rank)
        if self.training or self.entrance.may_drop:
            return rank_local(y, group)  # so that dropout on what is made from it differs by rank
        return y


class Row(Projection):
    """Takes this rank's input features, and gives the sum over the ranks."""

    def forward(self, x: Tensor) -> Tensor:
        self.entrance.forget()
        substitutes: dict[tuple[nn.Module, str], Any] = {}
        if self._parameters.get("bias") is not None and self.mesh.tp_rank > 0:
            substitutes[self, "bias"] = added_once(self.bias, self.mesh)
        term = call_with_parameters(substitutes, super().forward, unmarked(x))
        total = sum_partials(term, self.mesh.tp)
        if self.mesh.tp.is_local:  # which hands `term` back, and the model may add to it in place
            return total.clone()
        return total


class VocabularyHead(Projection):
    """Computes the logits of this rank's tokens, and gives those of all."""

    def forward(self, x: Tensor) -> Tensor:
        group = self.mesh.tp
        logits = super().forward(sum_gradient(x, group))
        return gather_columns(logits, group, self.shards["weight"].slices)


def shard_column(layer: nn.Module, mesh: Mesh, columns: Columns, entrance: Entrance) -> Column:
    """Keep this rank's output features of a linear layer, in place."""
    column = mix_in(layer, Column)
    dim = 1 if is_transposed(layer) else 0
    shards = {"weight": Shard(tuple(column.weight.shape), dim, columns.sections, mesh.tp_rank)}
    if column._parameters.get("bias") is not None:
        assert column.bias is not None
        shards["bias"] = Shard(tuple(column.bias.shape), 0, columns.sections, mesh.tp_rank)
    column.keep_shares(mesh, shards)
    if is_transposed(layer):
        vars(column)["nf"] = column.weight.shape[1]
    column.holders = columns.copies
    column.columns = columns
    column.entrance = entrance
    return column


def shard_row(layer: nn.Module, mesh: Mesh, section: Section, entrance: Entrance) -> Row:
    """Keep this rank's input features of a linear layer, in place."""
    row = mix_in(layer, Row)
    dim = 0 if is_transposed(layer) else 1
    row.keep_shares(mesh, {"weight": Shard(tuple(row.weight.shape), dim, (section,), mesh.tp_rank)})
    row.entrance = entrance
    return row
