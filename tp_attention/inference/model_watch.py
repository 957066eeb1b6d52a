"""Notice what has changed in a model, for the graphs that were recorded from it and the K and V that it has made."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..attention.causal import CausalBlock
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.watchers import (
    has_forward_hook,
    has_global_forward_hook,
    has_users_hook_or_patch,
)
from ..parallel.sharding.inventory import local_part
from ..parallel.sharding.model_state import Access, access_to
from ..parallel.training.guards.snapshot import Snapshot

_PLAIN = (bool, int, float, str, type(None))
_TABLES = {dict, OrderedDict, set}
_ADAPTER_SETTINGS = ("scaling", "merged_adapters", "_disable_adapters", "_active_adapter")


class Stamp:
    """The model that some K and V came from."""

    def __init__(self, model: nn.Module) -> None:
        # FSDP2 and ZeRO-3 swap the parameters in and out, so there the versions say nothing.
        self._has_versions = not isinstance(model, FSDPModule) and type(access_to(model)) is Access
        self._had_hooks = False
        self._look_through(model)
        self._versions = self._current_versions()
        self._sums = _sums(model)

    def has_other_versions(self, model: nn.Module) -> bool:
        """Whether a weight or an adapter has changed, as far as that shows without reading the device."""
        if not self._snapshot.is_current():
            self._look_through(model)
        return self._current_versions() != self._versions

    def has_other_weights(self, model: nn.Module) -> bool:
        """A write through `.data`, as some optimizers make, leaves no trace but the values."""
        return self.has_other_versions(model) or not torch.equal(_sums(model), self._sums)

    def may_be_stale(self, model: nn.Module) -> bool:
        """A hook or a patch can change its effect unseen, so K and V are never known to outlast one."""
        self._look_through(model)
        return self._had_hooks or self.has_other_weights(model)

    def _look_through(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._snapshot = Snapshot(
            values_of=(table for each in modules for table in (each._modules, each._parameters))
        )
        self._adapters = [
            each for each in modules if {"_disable_adapters", "merged_adapters"} & vars(each).keys()
        ]
        parameters = list(model.parameters()) if self._has_versions else []
        self._identities = list(map(id, parameters))
        self._counting = [
            each for each in parameters if not each.is_inference()
        ]  # the others have no version
        self._had_hooks |= has_global_forward_hook() or any(map(has_users_hook_or_patch, modules))

    def _current_versions(self) -> tuple[list[int], list[int], str]:
        adapters = [
            [getattr(each, name, None) for name in _ADAPTER_SETTINGS] for each in self._adapters
        ]
        return self._identities, [each._version for each in self._counting], repr(adapters)


def _sums(model: nn.Module) -> Tensor:
    sums = [local_part(parameter).sum(dtype=torch.float32) for parameter in model.parameters()]
    return (
        torch.zeros(0)
        if sums[0].is_meta
        else torch.stack([each.to(sums[0].device) for each in sums]).cpu()
    )


def why_no_replay(model: nn.Module, mesh: Mesh) -> str | None:
    """A replay runs no Python. This finds what in a model needs some."""
    if mesh.check:
        return "init(check=True) compares the inputs of every step"
    if not mesh.cp_tp.is_local and mesh.device.type == "cuda" and "nccl" not in dist.get_backend():
        return "the ranks do not communicate through NCCL"
    if has_global_forward_hook():
        return "a global forward hook is registered"
    if model.training:
        return "the model is in training mode"
    for name, module in model.named_modules():
        if has_forward_hook(module):  # FSDP2 and ZeRO-3 gather parameters in theirs
            return f"{name or 'the model'} has a forward hook"
        if isinstance(module, CausalBlock) and (reason := module.why_no_replay()):
            return f"{name} {reason}"
    return None


def snapshot(model: nn.Module) -> list[object]:
    """Differs once a module, weight, hook or setting is another, such as an adapter's scale or its being merged."""
    owners = [*model.modules(), *filter(None, [getattr(model, "config", None)])]
    return [(id(owner), type(owner), _describe(vars(owner))) for owner in owners]


def _describe(value: object) -> object:
    if isinstance(
        value, dict
    ):  # most of a module's entries are empty tables of hooks, and every call waits for this
        return {
            key: _describe(item) for key, item in value.items() if type(item) not in _TABLES or item
        }
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, nn.Module):
        return id(value)
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.is_inference() or value._version
    if isinstance(value, (list, tuple, set)):
        return [_describe(item) for item in value]
    return id(value)
