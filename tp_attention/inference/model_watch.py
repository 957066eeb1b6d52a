"""Notice that a model has changed since something was made from it. Two things go stale.

Stored K and V depend on the values of the weights. `WeightsStamp` follows those, and has a check
that is cheap enough for every forward pass.

A CUDA graph holds the addresses of tensors and the outcome of every Python setting.
`graph_fingerprint` describes all of those but reads no values. It visits every attribute of every
module, so it is taken once for each call of `generate`.

This file also holds the private names of torch and PEFT that inference relies on.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..parallel.layers.watchers import has_global_forward_hook, has_users_hook_or_patch
from ..parallel.sharding.inventory import local_part
from ..parallel.sharding.model_state import Access, access_to
from ..parallel.training.guards.snapshot import Snapshot

_ADAPTER_MARKS = {"_disable_adapters", "merged_adapters"}  # a PEFT layer has one of these
_ADAPTER_SETTINGS = ("scaling", "merged_adapters", "_disable_adapters", "_active_adapter")
_PLAIN_TYPES = (bool, int, float, str, type(None))
_TABLE_TYPES = {dict, OrderedDict, set}


class WeightsStamp:
    """Remembers the weights and adapters that some K and V came from.

    Its three checks go from the cheapest to the most thorough, and each includes the one before.
    """

    def __init__(self, model: nn.Module) -> None:
        # FSDP2 and ZeRO-3 swap the parameters in and out, so there the versions say nothing.
        is_swapped = isinstance(model, FSDPModule) or type(access_to(model)) is not Access
        self._has_versions = not is_swapped
        self._had_hooks = False
        self._scan(model)
        self._versions = self._current_versions()
        self._sums = _parameter_sums(model)

    def has_other_versions(self, model: nn.Module) -> bool:
        """Say whether a weight or an adapter has changed, without reading the device."""
        if not self._scanned.is_current():
            self._scan(model)
        return self._current_versions() != self._versions

    def has_other_weights(self, model: nn.Module) -> bool:
        """Also compare values: a write through `.data`, as by some optimizers, shows only there."""
        return self.has_other_versions(model) or not torch.equal(_parameter_sums(model), self._sums)

    def may_be_stale(self, model: nn.Module) -> bool:
        """Also count any hook or patch since the stamp was made: its effect can change unseen."""
        self._scan(model)
        return self._had_hooks or self.has_other_weights(model)

    def _scan(self, model: nn.Module) -> None:
        """List the adapters and parameters to watch. They hold while `_scanned` is current."""
        modules = list(model.modules())
        tables = (table for module in modules for table in (module._modules, module._parameters))
        self._scanned = Snapshot(values_of=tables)
        self._adapters = [module for module in modules if _ADAPTER_MARKS & vars(module).keys()]

        parameters = list(model.parameters()) if self._has_versions else []
        self._parameter_ids = list(map(id, parameters))
        # A tensor that was made in inference mode has no version.
        self._versioned = [parameter for parameter in parameters if not parameter.is_inference()]

        if has_global_forward_hook() or any(map(has_users_hook_or_patch, modules)):
            self._had_hooks = True

    def _current_versions(self) -> tuple[list[int], list[int], str]:
        versions = [parameter._version for parameter in self._versioned]
        settings = [
            [getattr(adapter, name, None) for name in _ADAPTER_SETTINGS]
            for adapter in self._adapters
        ]
        return self._parameter_ids, versions, repr(settings)


def _parameter_sums(model: nn.Module) -> Tensor:
    """Return the sum of this rank's part of each parameter, on the CPU."""
    sums = [local_part(parameter).sum(dtype=torch.float32) for parameter in model.parameters()]
    if sums[0].is_meta:
        return torch.zeros(0)
    device = sums[0].device
    return torch.stack([each.to(device) for each in sums]).cpu()


def graph_fingerprint(model: nn.Module) -> list[object]:
    """Describe all that a graph of `model` takes for granted.

    The result differs once a module, weight, hook or setting is another, such as an adapter's
    scale or its being merged.
    """
    owners: list[object] = list(model.modules())
    config = getattr(model, "config", None)
    if config:
        owners.append(config)
    return [(id(owner), type(owner), _describe(vars(owner))) for owner in owners]


def _describe(value: object) -> object:
    if isinstance(value, dict):
        # Most of a module's entries are empty tables of hooks. Every call waits for this, so they
        # are skipped.
        return {
            key: _describe(item)
            for key, item in value.items()
            if type(item) not in _TABLE_TYPES or item
        }
    if isinstance(value, _PLAIN_TYPES):
        return value
    if isinstance(value, nn.Module):
        return id(value)
    if isinstance(value, Tensor):
        version = None if value.is_inference() else value._version
        return value.data_ptr(), value.dtype, version
    if isinstance(value, (list, tuple, set)):
        return [_describe(item) for item in value]
    return id(value)
