"""Modules that hold the shards of a model's own module, and run that module's code on them.

Ours takes the original's place in the model, and the two share their children and parameters. The
original's `forward` still does the work. We only come between it and its projections:

    block(x) -> the entry collective -> original.forward(x)
                                          self.up_proj(x)    -> this rank's columns
                                          self.down_proj(h)  -> block.join(h), with the all-reduce
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..kernels.cpu import linear
from ..parallel.communication.collectives import share_gradient, sum_gradient
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.block import Block
from ..parallel.layers.linear import ColumnParallelLinear, RowParallelLinear
from ..parallel.layers.replicas import sum_gradients
from ..parallel.layers.watchers import take_hooks
from ..parallel.sharding.shards import Section, Sharded, convert
from .parts import not_plain
from .roles import BlockRole, MLPParallel

_SHARED_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class PlannedModule(Sharded):
    """Stands in the place of `original`, with the same children, parameters and hooks."""

    original: Any

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.training = original.training
        for table in _SHARED_TABLES:
            vars(self)[table] = vars(original)[table]
        vars(self)["original"] = original  # not as a child, or each weight would have two names
        take_hooks(self, original)

    def original_forward(self, *args: object, **kwargs: object) -> Any:
        """Run the original's code. Its hooks are ours now, so they do not run a second time."""
        return type(self.original).forward(self.original, *args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self.original.training = mode
        return super().train(mode)

    def extra_repr(self) -> str:
        return type(self.original).__name__


class PlannedBlock(PlannedModule, Block):
    """Between its entry and its exit, every gradient is this rank's term of the whole."""

    input_names: tuple[str, ...] = ()
    output_name = ""

    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self._projections: list[_InputProjection] = []

    def unfuse(self, fused: str, widths: Mapping[str, int]) -> None:
        """Replace one projection by its parts, which are sharded each by itself.

        Args:
            fused: The projection's name. Checkpoints keep it.
            widths: The name and the width of each part, in their order.
        """
        whole = getattr(self, fused)
        parts = _split_linear(whole, list(widths.values()))
        del self._modules[fused]
        put_children_first(self, dict(zip(widths, parts, strict=True)))
        self.stored_as = dict.fromkeys(widths, fused)

    def take_projections(
        self,
        mesh: Mesh,
        inputs: Mapping[str, tuple[range, ...] | None],
        output: str,
        output_slices: tuple[range, ...] | None,
        sections: Mapping[str, tuple[Section, ...]] = {},
    ) -> None:
        """Shard the projections, and have the original's calls of them come to this block.

        Args:
            mesh: The ranks to shard over.
            inputs: Every rank's features of each input projection, or None for an even split.
            output: The output projection's name.
            output_slices: Every rank's features of that one.
            sections: For some input projections, several sections in place of their features.
        """
        self.input_names = tuple(inputs)
        self.output_name = output
        for name in inputs:
            convert(self._modules[name], ColumnParallelLinear)
        convert(self._modules[output], RowParallelLinear)
        self.shard_projections(mesh, [*inputs.values(), output_slices], linear, sections)

        for name in inputs:
            projection = _InputProjection(self, name)
            self._projections.append(projection)
            self.intercept(name, projection)
        for fused in set(self.stored_as.values()):
            self.intercept(fused, self._project_fused)
        self.intercept(output, self.join)

    def keep_whole(self, names: Sequence[str]) -> None:
        """Have every rank run these children alike. Their hooks and adapters see one device's."""
        self.whole_parts = list(names)
        for name in names:
            self.intercept(name, partial(self._run_whole, name))

    def intercept(self, name: str, function: Callable[..., object]) -> None:
        """Have the original's code find `function` where it looks for its child `name`."""
        vars(self.original)[name] = function

    @contextmanager
    def projected(self, x: Tensor, results: Sequence[Tensor]) -> Iterator[None]:
        """Let the input projections answer with `results` when the original calls them on `x`.

        The block has computed these together, which is faster than one after the other.
        """
        for projection, result in zip(self._projections, results, strict=False):
            projection.ready = (x, result)
        try:
            yield
        finally:
            for projection in self._projections[: len(results)]:
                projection.ready = None

    def names_to_project_early(self) -> tuple[str, ...]:
        """Name the projections to compute at the entry. Under a compiler that gains nothing."""
        if torch.compiler.is_compiling():
            return ()
        return self.input_names

    def _project_fused(self, x: Tensor) -> Tensor:
        parts = [getattr(self.original, name)(x) for name in self.stored_as]
        return torch.cat(parts, -1)

    def _run_whole(self, name: str, /, *args: object, **kwargs: object) -> object:
        # Around this child the gradients are terms, and inside it they must be whole.
        group = self.mesh.tp
        args, kwargs = tree_map_only(Tensor, partial(share_gradient, group=group), (args, kwargs))
        result = getattr(self, name)(*args, **kwargs)
        return tree_map_only(Tensor, partial(sum_gradient, group=group), result)


@dataclass(eq=False)
class _InputProjection:
    """What the original's code calls in place of one of its input projections."""

    block: Block
    name: str
    ready: tuple[Tensor, Tensor] | None = None  # an input, and the result for it

    def __call__(self, x: Tensor) -> Tensor:
        ready = self.ready
        if ready is not None and ready[0] is x:
            self.ready = None  # the caller may change the result in place
            return ready[1]
        (result,) = self.block.multiply(x, None, [self.name])
        return result


class PlannedMLP(PlannedBlock):
    """A model's own MLP, on this rank's hidden features."""

    def __init__(self, original: nn.Module, role: MLPParallel, mesh: Mesh) -> None:
        super().__init__(original)
        inputs = set(role.inputs)
        for fused in role.fused_projections(original):
            width = getattr(original, role.down).in_features
            self.unfuse(fused, {"gate_proj": width, "up_proj": width})
            inputs.update(self.stored_as)
        in_order = [name for name, _ in self.named_children() if name in inputs]
        self.take_projections(mesh, dict.fromkeys(in_order), role.down, None)
        for name, child in self.named_children():
            if name in role.shared:
                sum_gradients(child, mesh)

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        x, results = self.enter(x, self.names_to_project_early())
        with self.projected(x, results):
            return self.original_forward(x, *args, **kwargs)


def check_block(path: str, module: nn.Module, role: BlockRole) -> None:
    """Raise a ValueError unless a block can take over the whole of `module` in that role."""
    for name in role.projections:
        if name not in module._modules:
            raise ValueError(f"{path} has no `{name}`")
    for name, child in module.named_children():
        # A norm has no children, so a part that has some is an adapter around a projection.
        is_linear = isinstance(child, nn.Linear) or (name in role.parts and child._modules)
        must_be_linear = is_linear or name in role.projections
        if must_be_linear and type(child) is not nn.Linear:
            raise not_plain(f"{path}.{name}", child)
    check_all_parts_are_named(path, module, role.parts)


def check_all_parts_are_named(path: str, module: nn.Module, names: Sequence[str]) -> None:
    """Raise a ValueError if the module has other parameters. They would get wrong gradients."""
    for parameter_path, _ in module.named_parameters():
        part = parameter_path.partition(".")[0]
        if part not in names:
            raise ValueError(f"{path} has a `{part}`, which its plan does not name")


def put_children_first(module: nn.Module, children: Mapping[str, nn.Module]) -> None:
    """Add children before the module's others. The table stays the same one, as it is shared."""
    others = dict(module._modules)
    module._modules.clear()
    module._modules.update(children)
    module._modules.update(others)


def _split_linear(whole: nn.Linear, widths: list[int]) -> list[ColumnParallelLinear]:
    has_bias = whole.bias is not None
    layers = [
        ColumnParallelLinear(whole.in_features, width, has_bias, device="meta") for width in widths
    ]
    for kind, parameter in whole.named_parameters():
        for layer, rows in zip(layers, parameter.detach().split(widths), strict=True):
            setattr(layer, kind, nn.Parameter(rows, parameter.requires_grad))
    return layers
