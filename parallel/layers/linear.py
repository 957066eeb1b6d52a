"""Column-, row- and vocabulary-parallel layers.

Their sizes need not divide by the number of ranks, and attributes such as `out_features` keep their
whole values. Each layer is drawn whole and then sharded, so one seed gives the same weights at
every TP size.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..communication.collectives import gather_columns, paired, sum_gradient, sum_partials
from ..communication.mesh import Mesh
from ..sharding.shards import Section, Shard, Sharded
from ..training.guards.entry import check_call
from ..training.guards.inputs import InputWatch, compare_inputs
from .overlap import can_overlap, enter_and_multiply
from .randomness import rank_local, unmarked
from .sequence import Gathered, enter, lean_linear, leave

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # It takes what `F.linear` does.


class ParallelLinear(Sharded, nn.Linear):
    """What the column- and the row-parallel layer have in common.

    Attributes:
        in_block: Whether a `Block` owns the collectives, so that this layer only multiplies.
        matmul: The product for inference. Whoever builds the layer may know a faster one.
        watch: What decides when the layer compares the ranks' inputs. It is None in a layer that
            we have converted inside a model, which has checks of its own.
    """

    in_block: bool = False
    matmul: Matmul = staticmethod(F.linear)
    watch: InputWatch | None = None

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
        super().__init__(in_features, out_features, bias=bias, device=device, dtype=dtype)
        self.sequence_parallel = sequence_parallel
        self.watch = InputWatch()
        if mesh is not None:
            self.shard(mesh)

    def shard(self, mesh: Mesh, slices: tuple[range, ...] | None = None) -> None:
        raise NotImplementedError

    def full_shape(self, name: str) -> tuple[int, ...]:
        if name == "weight":
            return (self.out_features, self.in_features)
        return (self.out_features,)

    def reset_parameters(self) -> None:
        """Draw the whole weights as `nn.Linear` does, and keep this rank's share."""
        if not self.shards:
            super().reset_parameters()
            return
        whole = nn.Linear(
            self.in_features,
            self.out_features,
            bias=self.bias is not None,
            device=self.weight.device,
            dtype=self.weight.dtype,
        )
        self.copy_share(whole)

    def _multiply(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, gathered: Gathered | None = None
    ) -> Tensor:
        if torch.is_grad_enabled():
            return lean_linear(x, weight, bias, gathered)
        return self.matmul(x, weight, bias)

    def _mark_for_users_code(self, part: Tensor) -> Tensor:
        """Make the user's dropout on an output that differs by rank draw by rank too."""
        is_called_by_user = self.watch is not None and not self.in_block
        if is_called_by_user and self.training:
            return rank_local(part, self.mesh.tp)
        return part

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.in_block:
            return
        # A block lays its weights in one buffer, which safetensors would take for tied weights.
        for key in (prefix + "weight", prefix + "bias"):
            if type(destination.get(key)) is Tensor:
                destination[key] = _without_neighbours(destination[key])


def _without_neighbours(x: Tensor) -> Tensor:
    """Return a tensor on the same memory as `x`, whose storage covers no more than `x` does."""
    if x.is_meta or not x.is_contiguous() or x.nbytes >= x.untyped_storage().nbytes():
        return x
    start = x.storage_offset() * x.itemsize
    storage = x.untyped_storage()[start : start + x.nbytes]
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride())


class ColumnParallelLinear(ParallelLinear):
    """A linear layer of which each TP rank holds a share of the output features.

    Args:
        in_features: The number of input features.
        out_features: The number of output features on all ranks together. It need not divide by
            the number of ranks.
        bias: Whether the layer has a bias.
        gather_output: Whether every rank gets all output features.
        mesh: The mesh to shard over at once, in which case every rank must make the layer. Without
            one the layer stays whole until `shard` or `parallelize`.
        sequence_parallel: Whether the input is this rank's part of the tokens, as
            `split_sequence` returns it.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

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
        """Keep this rank's share of the output features, in place. Every rank must call it.

        Args:
            mesh: The mesh over whose TP ranks the layer is sharded.
            slices: Each TP rank's output features. The default is as even a split as there is.
        """
        self.shard_parameters(mesh, {"weight": 0, "bias": 0}, slices)

    def shard_sections(self, mesh: Mesh, sections: tuple[Section, ...]) -> None:
        """Do the same for a fused projection, whose output features come in sections."""
        shards = {
            name: Shard(self.full_shape(name), 0, sections, mesh.tp_rank)
            for name, _ in self.named_parameters()
        }
        self.holders = mesh.holders_of(sections[0])
        self.keep_shares(mesh, shards)

    def forward(
        self, x: Tensor, *, gathered: Gathered | None = None, keep_split: bool = False
    ) -> Tensor:
        """Apply the layer. Every rank must call it.

        Args:
            x: (..., in_features), the same on all TP ranks. Under sequence parallelism it is this
                rank's part of the tokens, (B, part, in_features).
            gathered: For a block's use: the part of the tokens from which `x` was gathered.
            keep_split: Whether to leave the output split in spite of `gather_output`.

        Returns:
            This rank's share of (..., out_features), or all of it with `gather_output`. Under
            sequence parallelism it has the tokens of all ranks.
        """
        # Ranks that share a KV head each see only their own queries' part of its gradient.
        bias = None if self.bias is None else sum_gradient(self.bias, self.holders)
        weight = sum_gradient(self.weight, self.holders)

        if self.in_block:
            y = self._multiply(x, weight, bias, gathered)
        else:
            y = self._enter_and_multiply(unmarked(x), weight, bias)

        if self.gather_output and self.shards and not keep_split:
            return gather_columns(y, self.mesh.tp, self.shards["weight"].slices)
        return self._mark_for_users_code(y)

    def _enter_and_multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply outside a block, where the layer makes the collective on its input itself."""
        group = self.mesh.tp
        # Under sequence parallelism the ranks have different tokens, and agree only on the shape.
        check_call(self, self.watch, group, {"x": x.shape if self.sequence_parallel else x})
        if can_overlap(x, group):
            _, _, (y,) = enter_and_multiply(
                x, group, self.sequence_parallel, length=None, layers=[(weight, bias)]
            )
            return y
        x, gathered = enter(x, group, self.sequence_parallel)
        return self._multiply(x, weight, bias, gathered)


class RowParallelLinear(ParallelLinear):
    """A linear layer of which each TP rank holds a share of the input features.

    It takes what a `ColumnParallelLinear` returns, and adds up the ranks' results.

    Args:
        in_features: The number of input features on all ranks together. It need not divide by the
            number of ranks.
        out_features: The number of output features.
        bias: Whether the layer has a bias. Every rank holds all of it.
        mesh: The mesh to shard over at once, in which case every rank must make the layer. Without
            one the layer stays whole until `shard` or `parallelize`.
        sequence_parallel: Whether each rank gets only its part of the output's tokens.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def shard(self, mesh: Mesh, slices: tuple[range, ...] | None = None) -> None:
        """Keep this rank's share of the input features, in place. Every rank must call it.

        Args:
            mesh: The mesh over whose TP ranks the layer is sharded.
            slices: Each TP rank's input features. The default is as even a split as there is.
        """
        self.shard_parameters(mesh, {"weight": 1}, slices)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer. Every rank must call it.

        Args:
            x: This rank's share of (..., in_features).

        Returns:
            (..., out_features), the same on all TP ranks. Under sequence parallelism it is this
            rank's part of the tokens, (B, part, out_features).
        """
        term = self._multiply(unmarked(x), self.weight, added_once(self.bias, self.mesh))
        if self.in_block:
            return term
        y = leave(term, self.mesh.tp, self.sequence_parallel)
        if self.sequence_parallel:
            return self._mark_for_users_code(y)
        return y


def added_once(bias: Tensor | None, mesh: Mesh) -> Tensor | None:
    """Return `bias` on the first TP rank and zeros on the others, for terms that will be summed.

    Every rank's copy still gets the whole gradient.
    """
    if bias is None or mesh.tp_rank == 0:
        return bias
    return paired(bias, mesh.tp, forward=torch.zeros_like, backward=lambda grad: grad)


class VocabParallelEmbedding(Sharded, nn.Embedding):
    """An embedding table of which each TP rank holds a share of the rows.

    Args:
        num_embeddings: The number of rows on all ranks together. It need not divide by the number
            of ranks.
        embedding_dim: The size of an embedding.
        padding_idx: A token whose row gets no gradient, as in `nn.Embedding`.
        mesh: The mesh to shard over at once, in which case every rank must make the layer. Without
            one the layer stays whole until `shard` or `parallelize`.
        device: The device of the table.
        dtype: The dtype of the table.
    """

    # It is False in a layer that we have converted inside a model, which has checks of its own.
    compares_ids: bool = False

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
        """Keep this rank's share of the rows, in place. Every rank must call it.

        Args:
            mesh: The mesh over whose TP ranks the table is sharded.
        """
        self.shard_parameters(mesh, {"weight": 0})

    def full_shape(self, name: str) -> tuple[int, ...]:
        return (self.num_embeddings, self.embedding_dim)

    def reset_parameters(self) -> None:
        """Draw the whole table as `nn.Embedding` does, and keep this rank's share."""
        if not self.shards:
            super().reset_parameters()
            return
        whole = nn.Embedding(
            self.num_embeddings,
            self.embedding_dim,
            padding_idx=self.padding_idx,
            device=self.weight.device,
            dtype=self.weight.dtype,
        )
        self.copy_share(whole)

    def forward(self, ids: Tensor) -> Tensor:
        """Look up the embeddings. Every rank must call it.

        Args:
            ids: Token ids, (...), the same on all TP ranks.

        Returns:
            (..., embedding_dim), the same on all TP ranks.
        """
        if self.mesh.tp_size == 1:
            return super().forward(ids)
        group = self.mesh.tp
        if self.compares_ids:
            # At every call, since the sum would hide a difference from the later layers.
            compare_inputs(self.mesh, group, "the inputs of VocabParallelEmbedding", {"ids": ids})

        rows = self.shards["weight"].own
        local, foreign = local_ids(ids, rows, self.num_embeddings)
        local_padding = None
        if self.padding_idx is not None and self.padding_idx in rows:
            local_padding = self.padding_idx - rows.start
        term = F.embedding(local, self.weight, local_padding).masked_fill(foreign[..., None], 0)
        return sum_partials(term, group)


def local_ids(ids: Tensor, rows: range, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Return token ids as indices into this rank's `rows`, and which ids belong to other ranks.

    Other ranks' ids become 0. An id outside the vocabulary stays out of range, so that a lookup
    fails on every rank instead of giving zeros.
    """
    on_earlier_rank = (ids >= 0) & (ids < rows.start)
    on_later_rank = (ids >= rows.stop) & (ids < vocabulary)
    foreign = on_earlier_rank | on_later_rank
    return (ids - rows.start).masked_fill(foreign, 0), foreign
