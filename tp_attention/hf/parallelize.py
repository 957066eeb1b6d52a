"""`parallelize`: shard a model that was built whole."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from ..kernels.cpu import linear
from ..parallel.communication.agreement import agree, raise_on_all_ranks
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.block import Block
from ..parallel.layers.linear import ParallelLinear
from ..parallel.sharding.inventory import entries
from ..parallel.sharding.model_state import mesh_of, own_state, state_of
from ..parallel.sharding.shards import Sharded
from ..plans.apply import resolve_all
from ..plans.in_place.sharding import check_in_place, shard_in_place
from ..plans.in_place.torch_modules import torch_role
from ..plans.parts import is_within, joined
from ..plans.proof.prove import prove
from ..plans.proof.trace import first_ranks_example
from ..plans.roles import Plan, Replicated, Role
from .architectures.checks import checked_plan, is_llama_like
from .architectures.edits import check_edits, check_methods
from .architectures.multimodal import language_part
from .in_place.methods import wrap_methods
from .routes import shard_transformers_model
from .sharding import is_sharded, refuse_sharded

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: Mesh,
    sequence_parallel: bool = False,
    *,
    plan: Plan | None = None,
    example: tuple | Mapping[str, object] | None = None,
) -> Model:
    """Shard a whole model in place. Every rank must call it, with the same weights.

    Args:
        model: Any module. transformers' models, torch's attention and transformer layers, our
            attention modules and the layers from `tpa.parallel` need no plan, wherever they stand.
        mesh: The mesh from `tpa.init`.
        sequence_parallel: Whether each rank keeps only a part of the tokens between the blocks. A
            model of your own must then pass its layers what `tpa.parallel.split_sequence` makes.
        plan: The roles of modules of your own, by their paths. `*` stands for one part of a path,
            and "" is the model itself. A module that holds several blocks gets a list of roles.
        example: The positional arguments of one small forward pass, or a dict of its keywords. A
            whole and a sharded copy of the model must agree on it, forward and backward. A `plan`
            needs one.

    Returns:
        The same `model`.

    Raises:
        ValueError: If the ranks' weights differ, or if the model cannot be sharded exactly. After
            a plan or an example has failed, the model is as it was.
    """
    name = type(model).__name__
    if mesh_of(model).tp_size > 1:
        raise ValueError(f"this {name} is sharded already")
    must_be_equal = {"the model": name, "sequence_parallel": sequence_parallel, "the plan": plan}
    tensors = {entry.name: entry.tensor for entry in entries(model, ties=False)}
    occasion = "parallelize (seed all ranks alike, or load the same file)"
    agree(mesh.cp_tp, occasion, must_be_equal | tensors)

    with raise_on_all_ranks(mesh.cp_tp):
        roles = _roles_in(model, plan)
        if roles:
            check_in_place(model, roles, mesh, sequence_parallel)
        if plan and example is None:
            raise ValueError(
                "a plan needs example=, the arguments of one small forward pass, by which it is "
                "proven; for instance example=(input_ids,)"
            )
    shard = partial(_shard, roles, sequence_parallel)
    if example is not None:
        prove(model, roles, first_ranks_example(example, mesh.cp_tp), shard, mesh)
    shard(model, mesh)
    entries(model)  # refuses a tie between a sharded and a replicated weight
    return model


def _roles_in(model: nn.Module, plan: Plan | None) -> dict[str, Role]:
    """Return the user's roles and those of torch's modules: all that is sharded in place here."""
    roles = resolve_all(model, plan or {})
    known = dict(_known_parts(model, "", roles))
    if known and plan is None:  # whoever has built on those has chosen what is sharded
        return roles
    left_alone = [*known, *(path for path, role in roles.items() if isinstance(role, Replicated))]
    for path, module in model.named_modules():
        role = torch_role(module)
        if role is not None and not any(is_within(path, outer) for outer in left_alone):
            roles.setdefault(path, role)
    if not roles and not known:
        raise ValueError(
            f"{type(model).__name__} has nothing to shard: it is no transformers model, and holds "
            "none of torch's attention modules or of ours. Say what its attentions and MLPs are, "
            "with plan= and example="
        )
    return roles


def _known_parts(
    module: nn.Module, path: str, roles: Mapping[str, Role]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost modules of ours, and transformers' models that have no user's plan."""
    if isinstance(roles.get(path), Replicated):
        return
    is_planned = any(is_within(each, path) for each in roles)
    if isinstance(module, Sharded) or (_is_transformers_model(module) and not is_planned):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _known_parts(child, joined(path, name), roles)


def _shard(
    roles: Mapping[str, Role], sequence_parallel: bool, model: nn.Module, mesh: Mesh
) -> None:
    for _, part in list(_known_parts(model, "", roles)):
        if isinstance(part, Sharded):
            part.sequence_parallel |= sequence_parallel
            part.shard(mesh)
            if isinstance(part, ParallelLinear):
                part.matmul = linear
        else:
            _shard_whole_transformers_model(part, mesh, sequence_parallel)
    if not roles:
        return
    shard_in_place(model, roles, mesh)
    for path, part in model.named_modules():
        if not isinstance(part, PreTrainedModel) or own_state(part) is not None:
            continue
        if any(is_within(each, path) for each in roles):
            wrap_methods(part, mesh)
    state_of(model).mesh = mesh


def _shard_whole_transformers_model(
    model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool
) -> None:
    with raise_on_all_ranks(mesh.cp_tp):
        refuse_sharded(model)
        if is_llama_like(model):
            check_methods(model)
            check_edits(language_part(model), checked_plan(language_part(model)))
    shard_transformers_model(model, mesh, sequence_parallel)


def _is_transformers_model(module: nn.Module) -> bool:
    """A user's own architecture, built from our modules, may inherit from `PreTrainedModel` too."""
    if not isinstance(module, PreTrainedModel):
        return False
    return is_sharded(module) or not any(isinstance(part, Block) for part in module.modules())
