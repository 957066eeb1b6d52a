"""Shard a model's own attention module by heads."""

from torch import nn

from ..kernels.cpu import linear
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.linear import ColumnParallelLinear
from ..parallel.layers.replicas import sum_gradients
from ..parallel.sharding.heads import HeadShare, plan_heads, widened
from ..parallel.sharding.shards import convert
from .blocks import PlannedBlock
from .norms import FullWidthNorm, PerHeadNorm
from .roles import AttentionParallel
from .sizes import set_head_counts


class PlannedAttention(PlannedBlock):
    """Holds this rank's heads of every part that the role names. A subclass adds `forward`."""

    def __init__(self, original: nn.Module, role: AttentionParallel, mesh: Mesh) -> None:
        super().__init__(original)
        self.num_heads = role.num_heads
        self.num_kv_heads = role.kv_heads
        self.head_dim = getattr(original, role.out).in_features // role.num_heads
        self.plan = plan_heads(self.num_heads, self.num_kv_heads, mesh.tp_size)
        self._kv_parts = {role.k, role.v, *role.per_kv_head}

        for fused in role.fused_projections(original):
            q_width = self.num_heads * self.head_dim
            kv_width = self.num_kv_heads * self.head_dim
            self.unfuse(fused, {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width})
            self._kv_parts.update(["k_proj", "v_proj"])
        self._shard_projections(role, mesh)
        kv_ranks = mesh.holders_of([rank.kv for rank in self.plan])
        self.heads = HeadShare(self.plan, mesh.tp, kv_ranks, mesh.cp)
        self._shard_norms(role, mesh)
        self._shard_own_parameters(mesh)
        set_head_counts(original, role, self.plan[mesh.tp_rank], self.head_dim)

    def _shard_projections(self, role: AttentionParallel, mesh: Mesh) -> None:
        inputs = {}
        inner = {}
        whole = []
        whole_names = getattr(role, "whole", ())  # only a latent's role has these two
        inner_names = getattr(role, "inner", ())
        for name, child in self.named_children():
            if not isinstance(child, nn.Linear) or name == role.out:
                continue
            if name in whole_names:
                whole.append(name)
            elif name in inner_names:
                inner[name] = self._slices_by_head(name, child.out_features)
            else:
                inputs[name] = self._slices_by_head(name, child.out_features)

        output_slices = self._slices_by_head(role.out, getattr(self, role.out).in_features)
        self.take_projections(mesh, inputs, role.out, output_slices)
        self.keep_whole(whole)
        for name, slices in inner.items():
            layer = convert(self._modules[name], ColumnParallelLinear)
            layer.shard(mesh, slices)
            layer.in_block = True
            layer.matmul = linear

    def _shard_norms(self, role: AttentionParallel, mesh: Mesh) -> None:
        for name, child in list(self.named_children()):
            if name in role.shared:
                sum_gradients(child, mesh)
            elif name in (*role.per_head, *role.per_kv_head) and not isinstance(child, nn.Linear):
                setattr(self, name, self._sharded_norm(name, child, mesh))

    def _sharded_norm(self, name: str, norm: nn.Module, mesh: Mesh) -> nn.Module:
        weight = next(norm.parameters())
        has_row_for_each_head = weight.ndim > 1
        sharded = PerHeadNorm(norm) if has_row_for_each_head else FullWidthNorm(norm)
        dims = {parameter_name: 0 for parameter_name, _ in norm.named_parameters()}
        sharded.shard_parameters(mesh, dims, self._slices_by_head(name, len(weight)))
        return sharded

    def _shard_own_parameters(self, mesh: Mesh) -> None:
        """Shard those that stand on the module itself, such as sinks, with the query heads."""
        widths = {}
        for name, parameter in self.named_parameters(recurse=False):
            widths[name] = self._size_of_one_head(name, len(parameter), self.num_heads)
        if widths:
            heads = tuple(rank.q for rank in self.plan)
            self.shard_parameters(mesh, dict.fromkeys(widths, 0), heads, widths=widths)

    def _slices_by_head(self, name: str, size: int) -> tuple[range, ...]:
        """Return every rank's share of a part that has `size` features in all."""
        if name in self._kv_parts:
            heads = [rank.kv for rank in self.plan]
            count = self.num_kv_heads
        else:
            heads = [rank.q for rank in self.plan]
            count = self.num_heads
        return widened(heads, self._size_of_one_head(name, size, count))

    def _size_of_one_head(self, name: str, size: int, heads: int) -> int:
        if size % heads:
            raise ValueError(
                f"{type(self.original).__name__}'s {name}, of size {size}, does not divide among "
                f"{heads} heads"
            )
        return size // heads
