"""Shard embeddings and output heads by token, with whatever is tied to them."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from ...parallel.communication.mesh import Mesh
from ...parallel.layers.linear import VocabParallelEmbedding
from ...parallel.sharding.heads import split_evenly
from ...parallel.sharding.shards import Shard, Sharded
from ..roles import Role, VocabParallel
from .hosts import as_host
from .mixins import mix_in
from .projections import VocabularyHead


@dataclass(frozen=True)
class TokenRows(Role):
    """A module whose own parameters of these names and whole shapes have a row for each token."""

    shapes: Mapping[str, tuple[int, ...]]


def with_ties(model: nn.Module, roles: Mapping[str, Role]) -> dict[str, Role]:
    """Turn each `VocabParallel` into `TokenRows`, for its module and all that are tied to it."""
    parameters: set[nn.Parameter] = set()
    for path, role in roles.items():
        if isinstance(role, VocabParallel):
            parameters.update(model.get_submodule(path).parameters())
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.Linear) and module.weight in parameters:
            parameters.update(module.parameters())  # a tied head may have a bias

    tied = dict(roles)
    for path, module in model.named_modules():
        shapes = {
            name: tuple(parameter.shape)
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in parameters
        }
        if not shapes:
            continue
        if isinstance(module, nn.Embedding | nn.Linear):
            VocabParallel().check(path, module)
        tied[path] = TokenRows(shapes)
    return tied


def shard_token_rows(module: nn.Module, role: TokenRows, mesh: Mesh) -> nn.Module:
    """Keep the rows of this rank's tokens, in place."""
    sharded: Sharded
    if isinstance(module, nn.Embedding):
        # A subclass may scale what its `super().forward` has looked up.
        embedding = mix_in(module, VocabParallelEmbedding, beneath=True)
        embedding.compares_ids = True
        sharded = embedding
    elif isinstance(module, nn.Linear):
        sharded = mix_in(module, VocabularyHead)
    else:
        sharded = as_host(module, mesh)

    shards = {}
    for name, shape in role.shapes.items():
        if shape[0] < mesh.tp_size:
            raise ValueError(f"{module} has {shape[0]} tokens, fewer than the {mesh.tp_size} ranks")
        shards[name] = Shard(shape, 0, (split_evenly(shape[0], mesh.tp_size),), mesh.tp_rank)
    sharded.keep_shares(mesh, shards)
    return module
