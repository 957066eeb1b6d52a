"""A block: column-parallel projections, local work, and a row-parallel projection.

The block, and not its layers, owns the collective at each end. So several projections share one,
and an adapter's term is added before the all-reduce.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Self, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from ..communication.mesh import Mesh
from ..sharding.shards import Section, Sharded
from .hooks import call_column, call_row
from .linear import ColumnParallelLinear, Matmul, ParallelLinear, RowParallelLinear
from .overlap import Operands, can_overlap, enter_and_multiply
from .randomness import rank_rng, unmarked
from .replicas import sums_gradients
from .sequence import Gathered, leave
from .watchers import (
    has_backward_hook,
    has_global_forward_hook,
    has_global_hook,
    has_own_forward,
    has_users_hook,
    has_users_patch,
    is_unwatched,
)

Layer = TypeVar("Layer", bound=ParallelLinear)


class PackedLinear(NamedTuple):
    """Several projections as one, which can be because their weights lie end to end."""

    weight: Tensor
    bias: Tensor | None
    widths: list[int]  # of each projection's output


class BareWeights(NamedTuple):
    """What a kernel needs to stand in for a block's projections."""

    inputs: PackedLinear
    output_weight: Tensor
    output_bias: Tensor | None  # only one rank adds it


class Block(Sharded):
    """A module that calls `project` for its inputs, works on its share, and then calls `join`."""

    input_names: tuple[str, ...]  # the column-parallel children that read the block's input
    output_name: str  # the row-parallel child
    whole_parts: Sequence[str] = ()  # the children that every rank runs alike
    runs_in_pieces = False  # whether one call may call the projections any number of times
    # Checkpoints may hold several projections as one. This gives that one's name for each of them.
    stored_as: Mapping[str, str] = {}

    def shard_projections(
        self,
        mesh: Mesh,
        slices: Sequence[Section | None],
        matmul: Matmul,
        sections: Mapping[str, tuple[Section, ...]] = {},
    ) -> None:
        """Shard the input projections and then the output projection.

        Args:
            mesh: The ranks to shard over.
            slices: For each projection, every rank's features, or None for an even split.
            matmul: The product that the projections use in inference.
            sections: For some input projections, several sections in place of their slices.
        """
        names = (*self.input_names, self.output_name)
        for name, features in zip(names, slices, strict=True):
            layer = getattr(self, name)
            if not isinstance(layer, ParallelLinear):
                raise ValueError(
                    f"{name} is wrapped in {type(layer).__name__}; "
                    "shard first and add adapters after"
                )
            if name in sections:
                assert isinstance(layer, ColumnParallelLinear)
                layer.shard_sections(mesh, sections[name])
            else:
                layer.shard(mesh, features)
            layer.in_block = True
            layer.matmul = matmul
        self.mesh = mesh
        self.pack()

    def splits_sequence(self) -> bool:
        """Whether the input and the output are only this rank's part of the tokens."""
        return self.sequence_parallel

    def project(
        self, x: Tensor, names: Sequence[str], length: int | None = None
    ) -> Sequence[Tensor]:
        """Return this rank's features of `x` under each of the named input projections."""
        _, results = self.enter(x, names, length)
        return results

    def enter(
        self, x: Tensor, names: Sequence[str], length: int | None = None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Run the collective at the block's entry, and then the named input projections.

        Args:
            x: The block's input, (B, Q, E).
            names: Input projections.
            length: Under sequence parallelism, the number of tokens on all ranks without padding.

        Returns:
            `x` as the projections have read it, and the result of each projection.
        """
        x = unmarked(x)
        group = self.mesh.tp
        overlapped = []
        if can_overlap(x, group):
            overlapped = _bare_operands(self._children_named(names))
        x, gathered, first_results = enter_and_multiply(
            x, group, self.splits_sequence(), length, overlapped
        )
        other_results = self.multiply(x, gathered, names[len(first_results) :])
        return x, [*first_results, *other_results]

    def multiply(
        self, x: Tensor, gathered: Gathered | None, names: Sequence[str]
    ) -> Sequence[Tensor]:
        """Apply input projections to an `x` that has entered. In inference that is one product."""
        layers = [self._checked_projection(name) for name in names]
        if _is_inference():
            packed = _packed(layers)
            if packed is not None:
                matmul: Matmul = layers[0].matmul  # type: ignore[assignment]
                return matmul(x, packed.weight, packed.bias).split_with_sizes(packed.widths, -1)
        return [self._call_column(layer, x, gathered) for layer in layers]

    def join(self, x: Tensor) -> Tensor:
        """Apply the output projection, and add up the ranks' results."""
        return leave(self.term(x), self.mesh.tp, self.splits_sequence())

    def term(self, x: Tensor) -> Tensor:
        """Return this rank's term of the output projection."""
        layer = self._checked_projection(self.output_name)
        # A module's call costs as much as a small product, so it is skipped where it adds nothing.
        can_skip_call = _is_inference() and is_plain(layer, RowParallelLinear)
        if can_skip_call and layer._parameters["bias"] is None:
            return layer.matmul(x, layer.weight, None)  # type: ignore[operator]
        if self.mesh.tp_size > 1 and has_users_hook(layer):
            return call_row(layer, x)
        return layer(x)

    def hooked_projections(self) -> list[str]:
        """Name the projections with a user's hook. They get collectives, so ranks must agree."""
        names = (*self.input_names, self.output_name)
        return [name for name in names if has_users_hook(getattr(self, name))]

    def dropout_rng(self, dropout: float, like: Tensor) -> AbstractContextManager:
        """Return a context in which the heads on different ranks do not drop alike."""
        if dropout:
            return rank_rng(self.mesh.tp, like)
        return nullcontext()

    def bare_weights(self) -> BareWeights | None:
        """Return the projections' weights, or None if a kernel may not stand in for their calls."""
        if not _is_inference() or self.splits_sequence():
            return None
        inputs = _packed(self._children_named(self.input_names))
        output = getattr(self, self.output_name)
        if inputs is None or not is_plain(output, RowParallelLinear):
            return None
        bias = output.bias if self.mesh.tp_rank == 0 else None
        return BareWeights(inputs, output.weight, bias)

    def pack(self) -> None:
        """Lay the input projections' weights end to end in one buffer, and likewise the biases."""
        if not self.input_names:
            return
        layers = self._children_named(self.input_names)
        for kind in ("weight", "bias"):
            parameters = [getattr(layer, kind) for layer in layers]
            if any(parameter is None or parameter.is_meta for parameter in parameters):
                continue
            if _as_one_tensor(parameters) is not None:
                continue
            buffer = torch.cat([parameter.data for parameter in parameters])
            views = buffer.split([len(parameter) for parameter in parameters])
            for parameter, view in zip(parameters, views, strict=True):
                parameter.data = view

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A cast or a move gives each weight its own storage, so they are packed again.
        # Weights that were not packed before belong to ZeRO or FSDP2, and are left alone.
        was_packed = _packed(self._children_named(self.input_names)) is not None
        super()._apply(fn, recurse)
        if was_packed:
            self.pack()
        return self

    def _children_named(self, names: Sequence[str]) -> list[nn.Module]:
        return [getattr(self, name) for name in names]

    def _call_column(self, layer: nn.Module, x: Tensor, gathered: Gathered | None) -> Tensor:
        if self.mesh.tp_size > 1 and has_users_hook(layer):
            return call_column(layer, x)
        if gathered and type(layer) is ColumnParallelLinear and not has_own_forward(layer):
            return layer(x, gathered=gathered)
        return layer(x)

    def _checked_projection(self, name: str) -> nn.Module:
        """Return that child, unless the user has changed it in a way that is wrong on shards."""
        layer = self._modules[name]
        assert layer is not None
        if self.mesh.tp_size == 1:
            return layer
        if has_users_patch(layer):
            raise ValueError(
                f"{name} has a patched `forward`, which would see only this rank's share; use "
                "register_forward_hook or register_forward_pre_hook, which see whole tensors"
            )
        if not isinstance(layer, Sharded):
            _check_adapter(layer)
        return layer


def is_plain(layer: nn.Module, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether the layer is of that kind, and calling it would do nothing but multiply."""
    return type(layer) is kind and is_unwatched(layer)


def _is_inference() -> bool:
    """Whether nothing records or watches the calls of modules."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return not has_global_forward_hook()


def _check_adapter(adapter: nn.Module) -> None:
    for name, part in adapter.named_modules():
        if part._parameters and not isinstance(part, Sharded) and not sums_gradients(part):
            raise ValueError(
                f"{type(adapter).__name__} adds unsharded parameters ({name or 'its own'}) to a "
                "sharded projection; use tpa.get_peft_model for LoRA"
            )


def _bare_operands(layers: Sequence[nn.Module]) -> list[Operands]:
    """Return the weights of the first layers, up to one that has to be called.

    A layer has to be called for a hook, for an adapter, or to sum its gradient over its holders.
    Going on past it would change the order of backward's collectives on a rank that alone has a
    backward hook.
    """
    operands: list[Operands] = []
    if has_global_hook():
        return operands
    for layer in layers:
        if has_backward_hook(layer) or not is_plain(layer, ColumnParallelLinear):
            break
        if layer.holders.size > 1:
            break
        operands.append((layer.weight, layer.bias))
    return operands


def _packed(layers: Sequence[nn.Module]) -> PackedLinear | None:
    """Return the layers as one, if none is wrapped or hooked and their weights are adjacent."""
    weights = []
    biases = []
    for layer in layers:
        if not is_plain(layer, ColumnParallelLinear):
            return None
        weights.append(layer._parameters["weight"])
        biases.append(layer._parameters["bias"])

    weight = _as_one_tensor(weights)
    if weight is None:
        return None
    bias = _as_one_tensor(biases)
    if bias is None and any([each is not None for each in biases]):
        return None
    widths = [each.shape[0] for each in weights if each is not None]
    return PackedLinear(weight, bias, widths)


def _as_one_tensor(parameters: Sequence[Tensor | None]) -> Tensor | None:
    """Return the tensor of which `parameters` are consecutive rows, if there is one."""
    if not parameters or parameters[0] is None:
        return None
    first = parameters[0]
    nbytes = 0
    rows = 0
    for parameter in parameters:
        if type(parameter) is not nn.Parameter:
            return None
        if parameter.data_ptr() != first.data_ptr() + nbytes:
            return None
        nbytes += parameter.nbytes
        rows += parameter.shape[0]

    end = first.storage_offset() * first.itemsize + nbytes
    if end > first.untyped_storage().nbytes():
        return None  # they are separate allocations, and neighbours by chance
    return first.as_strided((rows, *first.shape[1:]), first.stride())
