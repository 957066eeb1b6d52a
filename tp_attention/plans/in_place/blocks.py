"""Shard an attention by heads, and an MLP by hidden features."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from ...parallel.communication.collectives import sum_gradient
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.heads import plan_heads, split_evenly
from ...parallel.sharding.shards import repeated
from ...parallel.training.guards.inputs import InputWatch
from ..parts import features_in, features_out, find, has_parameters, joined
from ..roles import AttentionParallel, BlockRole, MLPParallel
from ..sizes import local_values, set_head_counts, set_values
from .columns import Columns, columns_by_head
from .head_parts import HeadParts
from .hosts import Host, as_host, change_argument, sum_parameter
from .projections import Entrance, shard_column, shard_row


def shard_attention(module: nn.Module, role: AttentionParallel, mesh: Mesh) -> nn.Module:
    """Keep this rank's heads, in place. Every rank must call it."""
    plan = plan_heads(role.num_heads, role.kv_heads, mesh.tp_size)
    first = role.inputs[0]
    head_dim = features_out(find(module, first)) // sum(role.heads_in(first))
    host, entrance = _open_block(module, role, mesh)

    for name in role.inputs:
        layer = find(module, name)
        columns = columns_by_head(role, name, features_out(layer), plan, mesh)
        shard_column(layer, mesh, columns, entrance).watch = InputWatch()
    out = find(module, role.out)
    (section,) = columns_by_head(role, role.out, features_in(out), plan, mesh).sections
    shard_row(out, mesh, section, entrance)

    HeadParts(host, role, plan, head_dim, entrance).shard()
    _sum_shared_parts(host, role.shared)
    for path in ("", *_ancestors(first)):  # the code that splits the heads may stand in a child
        set_head_counts(find(module, path), role, plan[mesh.tp_rank], head_dim)
    return module


def shard_mlp(module: nn.Module, role: MLPParallel, mesh: Mesh) -> nn.Module:
    """Keep this rank's hidden features, in place."""
    width = features_in(find(module, role.down))
    if width < mesh.tp_size:
        raise ValueError(f"{role.down} has {width} features, fewer than the {mesh.tp_size} ranks")
    section = split_evenly(width, mesh.tp_size)
    host, entrance = _open_block(module, role, mesh)

    for name in role.inputs:
        layer = find(module, name)
        columns = Columns(repeated(section, features_out(layer) // width))
        shard_column(layer, mesh, columns, entrance).watch = InputWatch()
    shard_row(find(module, role.down), mesh, section, entrance)

    _sum_shared_parts(host, role.shared)
    own_width = {width: len(section[mesh.tp_rank])}
    set_values(module, local_values(module, role.feature_attributes, own_width))
    return module


def paths_on_shares(module: nn.Module, role: BlockRole) -> list[str]:
    """Name the submodules that may take or give a rank's share.

    Those are the role's parts, whatever lies around them or in them, and the activations and
    dropouts beside an input projection.
    """
    paths = []
    for name in role.parts:
        part = find(module, name)
        if isinstance(part, nn.Module):
            paths += _ancestors(name)
            paths += [joined(name, path) for path, _ in part.named_modules()]
    for name in role.inputs:
        parent = name.rpartition(".")[0]
        for sibling, child in find(module, parent).named_children():
            if not has_parameters(child):
                paths.append(joined(parent, sibling))
    return list(dict.fromkeys(paths))


def _open_block(module: nn.Module, role: BlockRole, mesh: Mesh) -> tuple[Host, Entrance]:
    host = as_host(module, mesh)
    entrance = Entrance()
    host.entrances = (*host.entrances, entrance)
    host.paths_on_shares = (*host.paths_on_shares, *paths_on_shares(module, role))
    host.projection_paths = (*host.projection_paths, *role.projections)
    return host, entrance


def _sum_shared_parts(host: Host, names: Sequence[str]) -> None:
    """Each rank uses them for its own share, and so finds a term of their gradients."""
    mesh = host.mesh
    for name in names:
        change_argument(host, name, partial(sum_gradient, group=mesh.tp))
        part = find(host, name)
        paths = []
        if isinstance(part, nn.Module):
            paths = [joined(name, path) for path, _ in part.named_parameters()]
        elif isinstance(part, Tensor):
            paths = [name]
        for path in paths:
            owner_path, _, key = path.rpartition(".")
            sum_parameter(find(host, owner_path), key, mesh, mesh.tp)


def _ancestors(name: str) -> list[str]:
    """Return "a" and "a.b" for "a.b.c"."""
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(1, len(steps))]
