"""A replay runs no Python. This finds what in a model needs some, and what a recording has taken for granted."""

from collections import OrderedDict

import torch.distributed as dist
from torch import Tensor, nn

from ..attention.causal import CausalBlock
from ..parallel.mesh import Mesh

_PLAIN = (bool, int, float, str, type(None))
_TABLES = {dict, OrderedDict, set}


def why_no_replay(model: nn.Module, mesh: Mesh) -> str | None:
    if mesh.check:
        return "init(check=True) compares the inputs of every step"
    if not mesh.cp_tp.is_silent and mesh.device.type == "cuda" and "nccl" not in dist.get_backend():
        return "the ranks do not communicate through NCCL"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a global forward hook is registered"
    if model.training:
        return "the model is in training mode"
    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:  # FSDP2 and ZeRO-3 gather parameters in theirs
            return f"{name or 'the model'} has a forward hook"
        if isinstance(module, CausalBlock) and (reason := module.why_no_replay()):
            return f"{name} {reason}"
    return None


def snapshot(model: nn.Module) -> list[object]:
    """Differs once a module, weight, hook or setting is another, such as an adapter's scale or its being merged."""
    owners = [*model.modules(), *filter(None, [getattr(model, "config", None)])]
    return [(id(owner), type(owner), _describe(vars(owner))) for owner in owners]


def _describe(value: object) -> object:
    if isinstance(value, dict):  # most of a module's entries are empty tables of hooks, and every call waits for this
        return {key: _describe(item) for key, item in value.items() if type(item) not in _TABLES or item}
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, nn.Module):
        return id(value)
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.is_inference() or value._version
    if isinstance(value, (list, tuple, set)):
        return [_describe(item) for item in value]
    return id(value)
