"""Find the plan of a transformers model that is sharded in place, and prove it."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.watchers import has_users_hook_or_patch
from ...plans.in_place.sharding import check_in_place, shard_in_place
from ...plans.proof.measures import isolated
from ...plans.proof.prove import ExampleError, prove
from ...plans.proof.trace import Example
from ...plans.roles import Role
from ..architectures.checks import unsupported
from .examples import candidate_inputs, generated_logits
from .miniature import build_like, miniatures
from .plans import block_roles, vocabulary_roles

_CPU = torch.device("cpu")
_MODES = ("training", "gradient_checkpointing", "activation_checkpointing")


def proven_plan(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> dict[str, Role]:
    """Return the roles of a whole model's modules, or raise a ValueError on every rank.

    It changes nothing. Every rank must call it.
    """
    with raise_on_all_ranks(mesh.cp_tp):
        roles = block_roles(model)
        check_in_place(model, roles, mesh, sequence_parallel)
    if mesh.tp_size == 1:
        return roles

    is_edited = any(mesh.tp.gather_objects(_is_edited(model)))
    subjects = [model] if is_edited else _miniatures(model, roles)
    try:
        shards_vocabulary = _prove_first_that_runs(subjects, mesh)
    except ValueError as error:
        raise unsupported(model.config, error) from None
    return roles | vocabulary_roles(model) if shards_vocabulary else roles


def _miniatures(model: PreTrainedModel, roles: dict[str, Role]) -> Iterator[PreTrainedModel]:
    unbuilt = miniatures(model, roles)
    while True:
        with isolated(0, _CPU), _CPU:
            miniature = next(unbuilt, None)
        if miniature is None:
            return
        yield miniature


def _prove_first_that_runs(subjects: Iterable[PreTrainedModel], mesh: Mesh) -> bool:
    """Prove the plan on the first model and input that run. Return what `_prove` does."""
    reasons = []
    for subject in subjects:
        for inputs in candidate_inputs(subject):
            try:
                return _prove(subject, inputs, mesh)
            except ExampleError as error:
                reasons.append(str(error))
    reason = reasons[0] if reasons else "its config does not shrink to a small model"
    raise ValueError(
        f"we cannot probe it, since {reason}. Pass plan= and example= to tpa.parallelize"
    )


def _prove(subject: PreTrainedModel, inputs: dict[str, Tensor], mesh: Mesh) -> bool:
    """Return whether the vocabulary can be sharded too. Some heads read the embedding's weight."""
    example = Example(kwargs=inputs, call=_forward_and_generate)
    blocks = block_roles(subject)
    with_vocabulary = blocks | vocabulary_roles(subject)
    try:
        check_in_place(subject, with_vocabulary, mesh, sequence_parallel=False)
        prove(subject, with_vocabulary, example, partial(_shard, with_vocabulary), mesh)
    except ExampleError:
        raise
    except ValueError:
        if with_vocabulary == blocks:
            raise
        prove(subject, blocks, example, partial(_shard, blocks), mesh)
        return False
    return True


def _shard(roles: dict[str, Role], model: nn.Module, mesh: Mesh) -> None:
    shard_in_place(model, roles, mesh)


def _forward_and_generate(model: PreTrainedModel, **inputs: Tensor) -> list[object]:
    results = [model(**inputs)]
    if model.can_generate():
        results.append(generated_logits(model, inputs))
    return results


def _is_edited(model: PreTrainedModel) -> bool:
    """Whether the model is no longer as its class builds it, so that no miniature stands for it."""
    if any(weight.is_meta for weight in model.parameters()):  # it could not be run
        return False
    if any(has_users_hook_or_patch(module) for module in model.modules()):
        return True
    try:
        with isolated(0, _CPU), torch.device("meta"):
            as_built = build_like(model, copy.deepcopy(model.config))
    except Exception:  # its class may take further arguments
        return True
    return _structure(as_built) != _structure(model)


def _structure(model: nn.Module) -> list[object]:
    description: list[object] = []
    for path, module in model.named_modules():
        settings = {}
        if not isinstance(module, PreTrainedModel):
            for key, value in vars(module).items():
                is_setting = not key.startswith("_") and key not in _MODES
                if is_setting and isinstance(value, bool | int | float | str):
                    settings[key] = value
        shapes = [weight.shape for weight in module.parameters(recurse=False)]
        description.append((path, type(module), settings, shapes))
    return description
