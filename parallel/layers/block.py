"""Column-parallel projections, local work and a row-parallel projection, with one collective at each end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from ..communication.mesh import Mesh
from ..sharding.shards import Sharded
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


class Block(Sharded):
    """Owns the collectives around its projections, so that an adapter's term is added before the all-reduce."""

    input_names: tuple[str, ...]
    output_name: str
    whole_parts: Sequence[str] = ()  # children that every rank runs alike
    runs_in_pieces = False  # whether one call of it may call its projections any number of times
    stored_as: Mapping[
        str, str
    ] = {}  # for each projection that checkpoints hold as a part of another, that one's name

    def shard_projections(
        self, mesh: Mesh, slices: Sequence[tuple[range, ...] | None], matmul: Matmul
    ) -> None:
        """Cut the input projections and then the output projection, each into its entry of `slices`."""
        for name, parts in zip((*self.input_names, self.output_name), slices, strict=True):
            layer = getattr(self, name)
            if not isinstance(layer, ParallelLinear):
                raise ValueError(
                    f"{name} is wrapped in {type(layer).__name__}; shard first and add adapters after"
                )
            layer.shard(mesh, parts)
            layer.in_block, layer.matmul = True, matmul
        self.mesh = mesh
        self.pack()

    def splits_sequence(self) -> bool:
        """Whether inputs and outputs are this rank's part of the tokens."""
        return self.sequence_parallel

    def project(
        self, x: Tensor, names: Sequence[str], length: int | None = None
    ) -> Sequence[Tensor]:
        """Apply the named input projections to `x`: in inference, as one GEMM where that changes nothing."""
        return self.enter(x, names, length)[1]

    def enter(
        self, x: Tensor, names: Sequence[str], length: int | None = None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """`x` as the projections read it, for whatever else does; and what `project` returns."""
        x = unmarked(x)
        leading = (
            _bare_operands([getattr(self, name) for name in names])
            if can_overlap(x, self.mesh.tp)
            else []
        )
        x, gathered, first = enter_and_multiply(
            x, self.mesh.tp, self.splits_sequence(), length, leading
        )
        return x, [*first, *self.multiply(x, gathered, names[len(first) :])]

    def multiply(
        self, x: Tensor, gathered: Gathered | None, names: Sequence[str]
    ) -> Sequence[Tensor]:
        """`project`, for an input that has entered."""
        layers = [self._checked(name) for name in names]
        if _is_inference() and (packed := _packed(layers)):
            matmul, weight, bias, widths = packed
            return matmul(x, weight, bias).split_with_sizes(widths, -1)
        return [self._call_column(layer, x, gathered) for layer in layers]

    def _call_column(self, layer: nn.Module, x: Tensor, gathered: Gathered | None) -> Tensor:
        if self.mesh.tp_size > 1 and has_users_hook(layer):
            return call_column(layer, x)
        return layer(x, gathered=gathered) if gathered and _takes_gathered(layer) else layer(x)

    def join(self, x: Tensor) -> Tensor:
        """Apply the output projection and add up the ranks' results."""
        return leave(self.term(x), self.mesh.tp, self.splits_sequence())

    def term(self, x: Tensor) -> Tensor:
        """This rank's term of the output projection."""
        layer = self._checked(self.output_name)
        if (
            _is_inference()
            and is_plain(layer, RowParallelLinear)
            and layer._parameters["bias"] is None
        ):
            return layer.matmul(
                x, layer.weight, None
            )  # a module's call costs as much as a small product
        return call_row(layer, x) if self.mesh.tp_size > 1 and has_users_hook(layer) else layer(x)

    def hooked_projections(self) -> list[str]:
        """Those that get collectives of their own, on which the ranks must therefore agree."""
        return [
            name
            for name in (*self.input_names, self.output_name)
            if has_users_hook(getattr(self, name))
        ]

    def dropout_rng(self, dropout: float, like: Tensor) -> AbstractContextManager:
        """Heads on different ranks must not drop alike."""
        return rank_rng(self.mesh.tp, like) if dropout else nullcontext()

    def bare_weights(
        self,
    ) -> tuple[tuple[Tensor, Tensor | None, list[int]], tuple[Tensor, Tensor | None]] | None:
        """For a kernel that stands in for the projections, if nothing wraps or watches them.

        The inputs' weight and bias as one, with their widths; and the output's, whose bias only one rank adds.
        """
        packed, last = (
            _packed([getattr(self, name) for name in self.input_names]),
            getattr(self, self.output_name),
        )
        if (
            not (_is_inference() and packed and is_plain(last, RowParallelLinear))
            or self.splits_sequence()
        ):
            return None
        return packed[1:], (last.weight, None if self.mesh.tp_rank else last.bias)

    def pack(self) -> None:
        """Lay the input projections' weights end to end in one buffer."""
        for kind in ("weight", "bias") if self.input_names else ():
            parameters = [getattr(getattr(self, name), kind) for name in self.input_names]
            if (
                all(p is not None and not p.is_meta for p in parameters)
                and _adjacent(parameters) is None
            ):
                views = torch.cat([p.data for p in parameters]).split([len(p) for p in parameters])
                for parameter, view in zip(parameters, views, strict=True):
                    parameter.data = view

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A cast or a move gives each weight its own storage. Weights that were not packed are ZeRO's or FSDP2's.
        was_packed = _packed([getattr(self, name) for name in self.input_names]) is not None
        super()._apply(fn, recurse)
        if was_packed:
            self.pack()
        return self

    def _checked(self, projection: str) -> nn.Module:
        layer = self._modules[projection]
        assert layer is not None
        if self.mesh.tp_size > 1 and has_users_patch(layer):
            raise ValueError(
                f"{projection} has a patched `forward`, which would see only this rank's share; use "
                "register_forward_hook or register_forward_pre_hook, which see whole tensors"
            )
        if not isinstance(layer, Sharded) and self.mesh.tp_size > 1:
            for name, part in layer.named_modules():
                if part._parameters and not isinstance(part, Sharded) and not sums_gradients(part):
                    raise ValueError(
                        f"{type(layer).__name__} adds unsharded parameters ({name or 'its own'}) to a sharded "
                        "projection; use tpa.get_peft_model for LoRA"
                    )
        return layer


def _is_inference() -> bool:
    """Whether nothing records or watches the calls of modules."""
    watched = has_global_forward_hook()
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or watched)


def is_plain(layer: nn.Module, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether calling it would do nothing but multiply."""
    return type(layer) is kind and is_unwatched(layer)


def _bare_operands(layers: Sequence[nn.Module]) -> list[Operands]:
    """Those of the first layers, up to one that must be called: for a hook, an adapter or a sum over its holders.

    Skipping that one would change the order of backward's collectives, on a rank that alone has a backward hook.
    """
    operands: list[Operands] = []
    for layer in () if has_global_hook() else layers:
        if (
            has_backward_hook(layer)
            or not is_plain(layer, ColumnParallelLinear)
            or layer.holders.size > 1
        ):
            break
        operands.append((layer.weight, layer.bias))
    return operands


def _takes_gathered(layer: nn.Module) -> bool:
    return type(layer) is ColumnParallelLinear and not has_own_forward(layer)


def _packed(layers: Sequence[nn.Module]) -> tuple[Matmul, Tensor, Tensor | None, list[int]] | None:
    """One product for all `layers`, and their widths, if none is wrapped or hooked and the views hold."""
    weights, biases = [], []
    for layer in layers:
        if not is_plain(layer, ColumnParallelLinear):
            return None
        weights.append(layer._parameters["weight"])
        biases.append(layer._parameters["bias"])
        matmul = layer.matmul
    weight, bias = _adjacent(weights), _adjacent(biases)
    if weight is None or (bias is None and any([each is not None for each in biases])):
        return None
    return matmul, weight, bias, [each.shape[0] for each in weights if each is not None]


def _adjacent(parameters: Sequence[Tensor | None]) -> Tensor | None:
    """The tensor of which `parameters` are consecutive rows, if there is one."""
    first, size, rows = parameters[0] if parameters else None, 0, 0
    if first is None:
        return None
    for parameter in parameters:
        if type(parameter) is not nn.Parameter or parameter.data_ptr() != first.data_ptr() + size:
            return None
        size, rows = size + parameter.nbytes, rows + parameter.shape[0]
    if first.storage_offset() * first.itemsize + size > first.untyped_storage().nbytes():
        return None  # neighbours by chance
    return first.as_strided((rows, *first.shape[1:]), first.stride())
