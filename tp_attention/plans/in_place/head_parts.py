"""Shard what an attention has beside its projections: norms, tables, biases and masks."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ...parallel.communication.collectives import gather_slices, share_gradient, sum_gradient
from ...parallel.communication.group import Group
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import rank_local, unmarked
from ...parallel.sharding.heads import RankHeads
from ...parallel.sharding.shards import Shard, Sharded
from ..parts import features_out, find, is_projection
from ..roles import AttentionParallel
from .columns import Columns, columns_by_head
from .hosts import Host, as_host, change_argument, sum_parameter
from .mixins import mix_in
from .projections import Entrance, shard_column


@dataclass(frozen=True)
class OwnHeads:
    """Takes this rank's heads of a whole mask or bias."""

    own: range
    total: int
    group: Group

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is (..., heads or rows × heads, Q, K). One that all heads share stays as it is."""
        x = sum_gradient(x, self.group)
        if x.ndim < 3 or x.shape[-3] == 1:
            return x
        by_head = x.unflatten(-3, (-1, self.total))
        return by_head[..., self.own.start : self.own.stop, :, :].flatten(-4, -3)


class AcrossHeads(Sharded):
    """A norm over the features of all heads. It stays whole, and its input is gathered for it."""

    columns: Columns

    def forward(self, x: Tensor) -> Tensor:
        group = self.mesh.tp
        (slices,) = self.columns.sections
        own = slices[group.rank]
        # Each holder of these features gets their whole gradient, and the projection adds those up.
        x = share_gradient(unmarked(x), self.columns.holders)
        whole = super().forward(gather_slices(x, group, -1, slices))
        y = sum_gradient(whole, group)[..., own.start : own.stop].contiguous()
        return rank_local(y, group) if self.training else y


@dataclass
class HeadParts:
    """Shards the parts of one attention that its role has under `per_head` and `per_kv_head`."""

    host: Host
    role: AttentionParallel
    plan: tuple[RankHeads, ...]
    head_dim: int
    entrance: Entrance

    @property
    def mesh(self) -> Mesh:
        return self.host.mesh

    def shard(self) -> None:
        """Every rank must call it."""
        for names in (self.role.per_head, self.role.per_kv_head):
            for name in names:
                dim = names[name] if isinstance(names, Mapping) else None
                self._shard_part(name, dim)

    def _shard_part(self, name: str, dim: int | None) -> None:
        own = self.plan[self.mesh.tp_rank]
        heads = own.kv if name in self.role.per_kv_head else own.q
        count = sum(self.role.heads_in(name))
        change_argument(self.host, name, OwnHeads(heads, count, self.mesh.tp))

        part = find(self.host, name)
        if isinstance(part, Tensor):
            owner_path, _, key = name.rpartition(".")
            self._shard_tensor(find(self.host, owner_path), key, name, dim)
        elif isinstance(part, nn.Linear) and is_projection(part):
            shard_column(part, self.mesh, self._columns(name, features_out(part)), self.entrance)
        elif isinstance(part, nn.Module):
            self._shard_module(part, name, dim, count)

    def _shard_module(self, part: nn.Module, name: str, dim: int | None, count: int) -> None:
        tensors = dict(part.named_parameters()) | dict(part.named_buffers())
        width = count * self.head_dim
        if dim is None and all(tensor.shape == (width,) for tensor in tensors.values()):
            norm = mix_in(part, AcrossHeads)
            norm.mesh = self.mesh
            norm.columns = self._columns(name, width)
            return
        if dim is None and isinstance(part, nn.Embedding):  # whose rows may be as many as the heads
            dim = 1
        for path in tensors:
            owner_path, _, key = path.rpartition(".")
            self._shard_tensor(find(part, owner_path), key, name, dim)

    def _shard_tensor(self, owner: nn.Module, key: str, name: str, dim: int | None) -> None:
        """Shard the owner's tensor `key`, which is the role's part `name` or lies in it."""
        tensor = getattr(owner, key)
        if dim is None:
            dim = self._dimension_of_heads(name, tensor)
        columns = self._columns(name, tensor.shape[dim])
        shard = Shard(tuple(tensor.shape), dim % tensor.ndim, columns.sections, self.mesh.tp_rank)

        is_parameter = key in owner._parameters
        is_saved_buffer = key in owner._buffers and key not in owner._non_persistent_buffers_set
        if is_parameter or is_saved_buffer:
            as_host(owner, self.mesh).keep_shares(self.mesh, {key: shard})
        else:
            setattr(owner, key, shard.take(tensor).clone())
        if is_parameter and columns.holders.size > 1:
            sum_parameter(owner, key, self.mesh, columns.holders)

    def _dimension_of_heads(self, name: str, tensor: Tensor) -> int:
        count = sum(self.role.heads_in(name))
        for size in (count, count * self.head_dim):
            if size in tensor.shape:
                return tensor.shape.index(size)
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, in which nothing counts {count} heads or "
            f"their features. Give its dimension, as in per_head={{{name!r}: 0}}, or put it under "
            "shared= if it serves all heads"
        )

    def _columns(self, name: str, size: int) -> Columns:
        return columns_by_head(self.role, name, size, self.plan, self.mesh)
