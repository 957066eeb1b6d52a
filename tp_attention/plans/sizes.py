"""Tell a module's own code how many heads or features it has on this rank."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..parallel.sharding.heads import RankHeads
from .roles import AttentionParallel


class ConfigOverride:
    """Reads as the config `base`, but for the given settings.

    The model's config itself cannot be changed: it is saved, and other modules share it.
    """

    def __init__(self, base: object, **settings: object) -> None:
        self._base = base
        vars(self).update(settings)

    def __getattr__(self, name: str) -> object:
        if name == "_base" or name.startswith("__"):  # a copy is asked before it is filled
            raise AttributeError(name)
        return getattr(self._base, name)


def set_head_counts(
    module: nn.Module, role: AttentionParallel, own: RankHeads, head_dim: int
) -> None:
    """Give the attributes that the role names their values for the heads in `own`."""
    heads = role.num_heads
    kv_heads = role.kv_heads
    q_sizes = {heads: len(own.q), heads * head_dim: len(own.q) * head_dim}
    kv_sizes = {kv_heads: len(own.kv), kv_heads * head_dim: len(own.kv) * head_dim}
    group_sizes = {heads // kv_heads: len(own.q) // len(own.kv)}
    # A name may stand in two lists, so all values are read before any is changed.
    changes = {
        **local_values(module, role.group_attributes, group_sizes),
        **local_values(module, role.kv_head_attributes, kv_sizes),
        **local_values(module, role.head_attributes, q_sizes),
    }
    set_values(module, changes)


def local_values(
    module: nn.Module, names: Sequence[str], local_of: Mapping[int, int]
) -> dict[str, int]:
    """Return the new value of each named attribute whose present one is a key of `local_of`."""
    changes = {}
    for name in names:
        config_name, _, key = name.rpartition(".")
        owner = getattr(module, config_name, None) if config_name else module
        value = getattr(owner, key, None)
        if type(value) is int and value in local_of:
            changes[name] = local_of[value]
    return changes


def set_values(module: nn.Module, changes: Mapping[str, int]) -> None:
    for name, value in changes.items():
        config_name, _, key = name.rpartition(".")
        if not config_name:
            vars(module)[key] = value
        elif isinstance(getattr(module, config_name), nn.Module):
            vars(getattr(module, config_name))[key] = value
        else:
            vars(module)[config_name] = ConfigOverride(getattr(module, config_name), **{key: value})
