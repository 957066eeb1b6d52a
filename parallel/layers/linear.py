"""Column-, row- and vocabulary-parallel layers. Sizes need not divide, and keep their whole values as attributes.

Each is drawn whole and then cut, so one seed gives the same weights at every TP size.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..communication.collectives import gather_columns, paired, sum_gradient, sum_partials
from ..communication.mesh import Mesh
from ..sharding.shards import Sharded
from ..training.guards.entry import check_call
from ..training.guards.inputs import InputWatch, compare_inputs
from .overlap import can_overlap, enter_and_multiply
from .randomness import rank_local, unmarked
from .sequence import Gathered, lean_linear, leave

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # like `F.linear`


class ParallelLinear(Sharded, nn.Linear):
    in_block: bool = (
        False  # then the block owns the collectives, and this layer does local maths only
    )
    matmul: Matmul = staticmethod(
        F.linear
    )  # for inference; whoever builds the layer may know a faster one
    watch: InputWatch | None = (
        None  # None where we have converted a layer of a model, which has its own checks
    )

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        mesh: Mesh | None = None,
        sequence_parallel: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.sequence_parallel = sequence_parallel
        self.watch = InputWatch()
        if mesh is not None:
            self.shard(mesh)

    def shard(self, mesh: Mesh, slices: tuple[range, ...] | None = None) -> None:
        raise NotImplementedError

    def full_shape(self, name: str) -> tuple[int, ...]:
        return (self.out_features, self.in_features) if name == "weight" else (self.out_features,)

    def reset_parameters(self) -> None:
        if not self.shards:
            return super().reset_parameters()
        like = self.weight
        self.copy_share(
            nn.Linear(
                self.in_features, self.out_features, self.bias is not None, like.device, like.dtype
            )
        )

    def _multiply(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, gathered: Gathered | None = None
    ) -> Tensor:
        return (
            lean_linear(x, weight, bias, gathered)
            if torch.is_grad_enabled()
            else self.matmul(x, weight, bias)
        )

    def _for_users_code(self, part: Tensor) -> Tensor:
        is_users = self.watch is not None and not self.in_block
        return rank_local(part, self.mesh.tp) if is_users and self.training else part

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        # A block lays its weights in one buffer, which safetensors would take for tied weights.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + "weight", prefix + "bias") if self.in_block else ():
            x = destination.get(key)
            if (
                type(x) is Tensor
                and not x.is_meta
                and x.is_contiguous()
                and x.nbytes < x.untyped_storage().nbytes()
            ):
                start = x.storage_offset() * x.itemsize
                destination[key] = x.new_empty(0).set_(
                    x.untyped_storage()[start : start + x.nbytes], 0, x.shape, x.stride()
                )


class ColumnParallelLinear(ParallelLinear):
    """(..., in) -> this rank's share of (..., out), or all of it with `gather_output`. Every rank must call it."""

    gather_output: bool = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        mesh: Mesh | None = None,
        sequence_parallel: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            bias,
            mesh=mesh,
            sequence_parallel=sequence_parallel,
            device=device,
            dtype=dtype,
        )
        self.gather_output = gather_output

    def shard(self, mesh: Mesh, slices: tuple[range, ...] | None = None) -> None:
        self.shard_parameters(mesh, {"weight": 0, "bias": 0}, slices)

    def forward(
        self, x: Tensor, *, gathered: Gathered | None = None, keep_split: bool = False
    ) -> Tensor:
        # Ranks that share a KV head each see only their own queries' part of its gradient.
        bias = None if self.bias is None else sum_gradient(self.bias, self.holders)
        weight = sum_gradient(self.weight, self.holders)
        results: list[Tensor] = []
        if not self.in_block:
            x = unmarked(x)
            check_call(
                self, self.watch, self.mesh.tp, {"x": x.shape if self.sequence_parallel else x}
            )
            own = [(weight, bias)] if can_overlap(x, self.mesh.tp) else []
            x, gathered, results = enter_and_multiply(
                x, self.mesh.tp, self.sequence_parallel, None, own
            )
        y = results[0] if results else self._multiply(x, weight, bias, gathered)
        if self.gather_output and self.shards and not keep_split:
            return gather_columns(y, self.mesh.tp, self.shards["weight"].slices)
        return self._for_users_code(y)


class RowParallelLinear(ParallelLinear):
    """This rank's share of (..., in) -> (..., out), summed over ranks. Every rank must call it."""

    def shard(self, mesh: Mesh, slices: tuple[range, ...] | None = None) -> None:
        self.shard_parameters(mesh, {"weight": 1}, slices)

    def forward(self, x: Tensor) -> Tensor:
        y = self._multiply(unmarked(x), self.weight, added_once(self.bias, self.mesh))
        if self.in_block:
            return y
        y = leave(y, self.mesh.tp, self.sequence_parallel)
        return self._for_users_code(y) if self.sequence_parallel else y


def added_once(bias: Tensor | None, mesh: Mesh) -> Tensor | None:
    """For the bias of partial sums: one rank adds it, and every copy gets the whole gradient."""
    if bias is None or mesh.tp_rank == 0:
        return bias
    return paired(bias, mesh.tp, torch.zeros_like, lambda gradient: gradient)


class VocabParallelEmbedding(Sharded, nn.Embedding):
    """Token ids -> whole embeddings, from a table split by rows. Every rank must call it."""

    compares_ids: bool = False  # as for `ParallelLinear.watch`

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        mesh: Mesh | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype)
        self.compares_ids = True
        if mesh is not None:
            self.shard(mesh)

    def shard(self, mesh: Mesh) -> None:
        self.shard_parameters(mesh, {"weight": 0})

    def full_shape(self, name: str) -> tuple[int, ...]:
        return (self.num_embeddings, self.embedding_dim)

    def reset_parameters(self) -> None:
        if not self.shards:
            return super().reset_parameters()
        like = self.weight
        self.copy_share(
            nn.Embedding(
                self.num_embeddings,
                self.embedding_dim,
                self.padding_idx,
                device=like.device,
                dtype=like.dtype,
            )
        )

    def forward(self, ids: Tensor) -> Tensor:
        if self.mesh.tp_size == 1:
            return super().forward(ids)
        if (
            self.compares_ids
        ):  # at every call, since the sum would hide a difference from the later layers
            compare_inputs(
                self.mesh, self.mesh.tp, "the inputs of VocabParallelEmbedding", {"ids": ids}
            )
        rows = self.shards["weight"].own
        local, foreign = local_ids(ids, rows, self.num_embeddings)
        padding = (
            self.padding_idx - rows.start
            if self.padding_idx is not None and self.padding_idx in rows
            else None
        )
        return sum_partials(
            F.embedding(local, self.weight, padding).masked_fill(foreign[..., None], 0),
            self.mesh.tp,
        )


def local_ids(ids: Tensor, rows: range, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Ids as indices into `rows` (0 for other ranks' ids), and which ids are other ranks'.

    An id outside the vocabulary stays out of range, so the lookup fails on every rank instead of giving zeros.
    """
    foreign = ((ids >= 0) & (ids < rows.start)) | ((ids >= rows.stop) & (ids < vocabulary))
    return (ids - rows.start).masked_fill(foreign, 0), foreign
