"""Apply a plan to a model where it stands."""

from collections.abc import Mapping

from torch import nn

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import share_rng
from ...parallel.sharding.heads import plan_heads
from ...parallel.sharding.shards import Sharded
from ..apply import Sharder, apply_plan, check_plan, each_role
from ..parts import find, joined
from ..roles import AttentionParallel, BlockRole, MLPParallel, Role
from .blocks import shard_attention, shard_mlp
from .torch_modules import MultiheadParallel, leave_fused_path, shard_multihead
from .vocabulary import TokenRows, shard_token_rows, with_ties

_SHARDERS: Mapping[type[Role], Sharder] = {
    AttentionParallel: shard_attention,
    MLPParallel: shard_mlp,
    MultiheadParallel: shard_multihead,
    TokenRows: shard_token_rows,
}


def check_in_place(
    model: nn.Module, roles: Mapping[str, Role], mesh: Mesh, sequence_parallel: bool
) -> None:
    """Raise a ValueError unless the resolved plan fits the model and the mesh."""
    name = type(model).__name__
    if mesh.cp_size > 1 or sequence_parallel:
        option = "context parallelism" if mesh.cp_size > 1 else "sequence_parallel"
        raise ValueError(
            f"{option} is not supported for {name}, whose own code runs its attention; that takes "
            "a decoder laid out like Llama, or our attention modules"
        )
    check_plan(model, roles)
    _check_no_weight_is_cut_twice(model, roles)
    for path, role in each_role(roles):
        if isinstance(role, AttentionParallel):
            plan_heads(role.num_heads, role.kv_heads, mesh.tp_size)
        if isinstance(role, MultiheadParallel):
            heads = find(model, path).num_heads
            plan_heads(heads, heads, mesh.tp_size)
    with_ties(model, roles)


def shard_in_place(model: nn.Module, roles: Mapping[str, Role], mesh: Mesh) -> None:
    """Shard a model that has passed `check_in_place`. Every rank must call it."""
    if mesh.tp_size == 1:
        return
    apply_plan(model, with_ties(model, roles), mesh, _SHARDERS)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _has_shards(module):
            leave_fused_path(module)
    share_rng(mesh.tp, mesh.device)  # so that dropout between the blocks drops alike


def _has_shards(module: nn.Module) -> bool:
    return any(isinstance(part, Sharded) for part in module.modules())


def _check_no_weight_is_cut_twice(model: nn.Module, roles: Mapping[str, Role]) -> None:
    """A module that is used twice is fine, since it has one path. Tied projections are not."""
    holders: dict[nn.Parameter, list[str]] = {}
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(parameter, []).append(path)
    seen = set()
    for path, role in each_role(roles):
        if not isinstance(role, BlockRole):
            continue
        for name in role.projections:
            layer = find(model, joined(path, name))
            if layer in seen:
                raise ValueError(f"{joined(path, name)} is a projection of two roles")
            seen.add(layer)
            if len(holders[layer.weight]) > 1:
                tied = " and ".join(holders[layer.weight])
                raise ValueError(f"{tied} are tied, and tied projections cannot be sharded")
