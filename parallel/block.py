"""Column-parallel projections, local work and a row-parallel projection, with one collective at each end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .layers import ColumnParallelLinear
from .matmul import linear
from .mesh import Mesh
from .replicas import sums_gradients
from .sequence import enter, leave
from .shards import Sharded


class Block(Sharded):
    """Owns the collectives around its projections, so that an adapter's term is added before the all-reduce."""

    input_names: tuple[str, ...]
    output_name: str

    def shard_projections(self, mesh: Mesh, slices: Sequence[tuple[range, ...] | None]) -> None:
        """Cut the input projections and then the output projection, each into its entry of `slices`."""
        for name, parts in zip((*self.input_names, self.output_name), slices, strict=True):
            layer = getattr(self, name)
            if not isinstance(layer, Sharded):
                raise ValueError(f"{name} is wrapped in {type(layer).__name__}; shard first and add adapters after")
            layer.shard(mesh, parts)  # type: ignore[call-arg]
            layer.in_block = True  # type: ignore[assignment]
        self.mesh = mesh
        self.pack()

    def project(self, x: Tensor, names: Sequence[str], length: int | None = None) -> Sequence[Tensor]:
        """Apply the named input projections to `x`: in inference, as one GEMM where that changes nothing."""
        layers: list[Any] = [self._modules[name] for name in names]
        x = enter(x, self.mesh.tp, self.sequence_parallel, length)
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and (packed := _packed(layers)):
            weight, bias, widths = packed
            return linear(x, weight, bias).split_with_sizes(widths, -1)
        return [self._checked(layer)(x) for layer in layers]

    def join(self, x: Tensor) -> Tensor:
        """Apply the output projection and add up the ranks' results."""
        return leave(self._checked(self._modules[self.output_name])(x), self.mesh.tp, self.sequence_parallel)

    def pack(self) -> None:
        """Lay the input projections' weights end to end in one buffer."""
        for kind in ("weight", "bias"):
            parameters = [getattr(getattr(self, name), kind) for name in self.input_names]
            if all(p is not None and not p.is_meta for p in parameters) and _adjacent(parameters) is None:
                views = torch.cat([p.data for p in parameters]).split([len(p) for p in parameters])
                for parameter, view in zip(parameters, views, strict=True):
                    parameter.data = view

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # A cast or a move gives each weight its own storage. Weights that were not packed are ZeRO's or FSDP2's.
        was_packed = _packed([getattr(self, name) for name in self.input_names]) is not None
        super()._apply(fn, recurse)
        if was_packed:
            self.pack()
        return self

    def _checked(self, layer: Any) -> nn.Module:
        if not isinstance(layer, Sharded) and self.mesh.tp_size > 1:
            for name, part in layer.named_modules():
                if part._parameters and not isinstance(part, Sharded) and not sums_gradients(part):
                    raise ValueError(
                        f"{type(layer).__name__} adds unsharded parameters ({name or 'its own'}) to a sharded "
                        "projection; use tpa.get_peft_model for LoRA"
                    )
        return layer


def _packed(layers: Sequence[Any]) -> tuple[Tensor, Tensor | None, list[int]] | None:
    """One weight and bias for all `layers`, and their widths, if none is wrapped or hooked and the views hold."""
    for layer in layers:
        hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__
        if type(layer) is not ColumnParallelLinear or hooked:
            return None
    weights = [layer._parameters["weight"] for layer in layers]
    biases = [layer._parameters["bias"] for layer in layers]
    weight, bias = _adjacent(weights), _adjacent(biases)
    if weight is None or (bias is None and any(each is not None for each in biases)):
        return None
    return weight, bias, [each.shape[0] for each in weights]


def _adjacent(parameters: Sequence[Any]) -> Tensor | None:
    """The tensor of which `parameters` are consecutive rows, if there is one."""
    first, size, rows = parameters[0], 0, 0
    for parameter in parameters:
        if type(parameter) is not nn.Parameter or parameter.data_ptr() != first.data_ptr() + size:
            return None
        size, rows = size + parameter.nbytes, rows + parameter.shape[0]
    if first.storage_offset() * first.itemsize + size > first.untyped_storage().nbytes():
        return None  # neighbours by chance
    return first.as_strided((rows, *first.shape[1:]), first.stride())
