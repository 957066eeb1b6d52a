"""A module that takes over the parts of one of transformers', and calls that one's `forward` on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ....parallel.communication.collectives import share_gradient, sum_gradient
from ....parallel.communication.group import Group
from ....parallel.layers.linear import ColumnParallelLinear, RowParallelLinear
from ....parallel.layers.watchers import take_hooks
from ....parallel.sharding.shards import Sharded, convert
from ...compat import Method
from ..tuned import DecoderBlock, HFModule, split_fused

_MODULE = frozenset(vars(nn.Module()))


@dataclass
class ConfigOverride:
    """A config with some other values."""

    base: object
    changes: dict[str, object]

    def __getattr__(self, name: str) -> object:
        return self.changes[name] if name in self.changes else getattr(self.base, name)


class Hosted(Sharded):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.kind, self.training = type(original), original.training
        self.attributes = {
            name: value for name, value in vars(original).items() if name not in _MODULE
        }
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            getattr(self, table).update(getattr(original, table))
        take_hooks(self, original)

    def extra_repr(self) -> str:
        return self.kind.__name__

    def own_code(self, **parts: object) -> Method:
        """The original's `forward`, in which `parts` stand for the attributes of those names."""
        stand_in = object.__new__(self.kind)
        tables = {
            "_modules": self._modules,
            "_parameters": self._parameters,
            "_buffers": self._buffers,
        }
        vars(stand_in).update(self.attributes | tables | {"training": self.training} | parts)
        return partial(self.kind.forward, stand_in)


class HostedBlock(Hosted, DecoderBlock):
    """Between its entry and its exit, every gradient is this rank's term of the whole."""

    input_names: tuple[str, ...] = ()

    def take_column(self, name: str) -> ColumnParallelLinear:
        return convert(self._modules[name], ColumnParallelLinear)

    def take_row(self, name: str) -> RowParallelLinear:
        self.output_name = name
        return convert(self._modules[name], RowParallelLinear)

    def unfuse(self, fused: str, widths: dict[str, int]) -> None:
        whole: HFModule = self._modules.pop(fused)
        self._modules = (
            dict(zip(widths, split_fused(whole, list(widths.values())), strict=True))
            | self._modules
        )
        self.stored_as = dict.fromkeys(widths, fused)

    def projections(
        self, x: Tensor, results: Sequence[Tensor]
    ) -> dict[str, Callable[[Tensor], Tensor]]:
        """Stand-ins for the input projections, which already have their `results` for `x`."""
        ready = dict(zip(self.input_names, results, strict=True))

        def project(name: str, given: Tensor) -> Tensor:
            return ready.pop(name) if given is x and name in ready else getattr(self, name)(given)

        def fused(given: Tensor) -> Tensor:
            return torch.cat([project(name, given) for name in self.stored_as], -1)

        return {name: partial(project, name) for name in ready} | dict.fromkeys(
            self.stored_as.values(), fused
        )

    def replicated(self) -> dict[str, Method]:
        """Stand-ins for parts that all ranks run alike, such as a router. Their hooks and adapters see one device's."""
        return {
            name: partial(_run_alike, getattr(self, name), self.mesh.tp)
            for name in self.whole_parts
        }


def _run_alike(module: nn.Module, group: Group, /, *args: object, **kwargs: object) -> Any:
    args, kwargs = tree_map_only(Tensor, partial(share_gradient, group=group), (args, kwargs))
    return tree_map_only(Tensor, partial(sum_gradient, group=group), module(*args, **kwargs))
