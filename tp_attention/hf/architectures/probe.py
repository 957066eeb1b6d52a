"""Prove a plan: a miniature of the model must compute the same sharded as with its own code."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from ...parallel.communication.group import CollectiveError
from ...parallel.communication.mesh import Mesh
from ...plans.proof.measures import TOLERANCE, GradientErrors, isolated, relative_error
from ..modules.structure import has_patched_code
from ..sharding import shard_model
from .checks import UnsupportedArchitecture, checked_plan, unsupported
from .exercise import Exercise
from .families import is_built_in
from .miniature import miniature
from .plans import check_heads

_ATTEMPTS = 2  # rounding can tip a router's choice, but not twice
_LARGEST_POSITION = 1 << 22  # beyond it, float32 would blur the positions


@dataclass
class _Failure:
    reason: str
    is_mismatch: bool = False  # the results differ, where otherwise the model did not run


def prove_architecture(model: PreTrainedModel, mesh: Mesh, sequence_parallel: bool) -> None:
    """Raise a ValueError on every rank unless the architecture of `model` shards exactly.

    It reads only the model's class and config, and changes nothing. Every rank must call it.
    """
    config = model.config
    if is_built_in(config) and not any(mesh.cp_tp.gather_objects(has_patched_code(model))):
        return
    checked_plan(model)
    check_heads(config, mesh.tp_size)
    kind = type(model) if hasattr(model, "lm_head") else type(model.base_model)
    if mesh.cp_tp.is_local:
        mesh = Mesh()

    for seed in range(_ATTEMPTS):
        with isolated(seed, torch.device("cpu")), torch.device("cpu"):
            failure = _compare(kind, config, mesh, sequence_parallel)
        if failure is None:
            return
        if not failure.is_mismatch:
            break
    assert failure is not None
    reason = failure.reason
    if has_patched_code(model):
        reason = f"its code in transformers has been patched, and {reason}"
    raise unsupported(config, reason)


def _compare(
    kind: type[PreTrainedModel], config: PretrainedConfig, mesh: Mesh, sequence_parallel: bool
) -> _Failure | None:
    """Return the first way in which a sharded miniature fails. All ranks return the same."""
    group = mesh.cp_tp

    def run_sharded(mesh: Mesh) -> tuple[nn.Module, dict[str, Tensor]]:
        sharded = copy.deepcopy(whole)
        shard_model(sharded, mesh, sequence_parallel)
        return sharded, Exercise(sharded, jump, mesh).run()

    # The first run does not communicate, so an error on one rank leaves no other waiting.
    silent_mesh = Mesh(mesh.tp_size, rank=group.rank, cp_size=mesh.cp_size)
    reason = None
    try:
        whole = miniature(kind, config, mesh.tp_size)
        jump = _position_jump(whole, config)
        # The copies are made afterwards, since dynamic RoPE remembers the longest text.
        expected = Exercise(whole, jump, None).run()
        sharded, results = run_sharded(silent_mesh)
    except CollectiveError:
        raise
    except UnsupportedArchitecture as error:
        reason = error.reason
    except ValueError as error:
        reason = str(error)
    except Exception as error:  # the model's code can raise anything
        reason = f"a probe of it fails with {error!r}"
    for reason_of_a_rank in group.gather_objects(reason):
        if reason_of_a_rank:
            return _Failure(reason_of_a_rank)

    if group.size > 1:
        sharded, results = run_sharded(mesh)
    errors = {name: relative_error(results.get(name), value) for name, value in expected.items()}
    errors.update(_gradient_errors(sharded, whole))
    errors_by_rank = group.gather_objects(errors)
    for name in errors:
        for errors_of_a_rank in errors_by_rank:
            size = errors_of_a_rank[name]
            if not size <= TOLERANCE:  # which holds for NaN too
                reason = f"{name} differs from the model's own by {size:.1e} of its size"
                return _Failure(reason, is_mismatch=True)
    return None


def _gradient_errors(sharded: nn.Module, whole: nn.Module) -> dict[str, float]:
    """Return the error of each gradient on this rank, from the last layer to the first.

    A wrong gradient spoils those before it, so in that order the first wrong one is the cause.
    """
    gradients = GradientErrors(sharded)
    for name, parameter in reversed(list(whole.named_parameters())):
        if parameter.grad is not None:
            gradients.add(name, parameter.grad)
    errors = gradients.by_name(least_share=0.01)
    return {f"the gradient of {name}": error for name, error in errors.items()}


def _position_jump(model: PreTrainedModel, config: PretrainedConfig) -> int:
    """Return a number of positions beyond every length in the config, where RoPE may change."""
    sizes = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    if len(sizes) > 1:  # one holds learned positions, and has none beyond its end
        return 0
    return 2 * min(_largest_integer(config.to_dict()), _LARGEST_POSITION)


def _largest_integer(settings: dict) -> int:
    largest = 0
    for value in settings.values():
        if isinstance(value, dict):
            largest = max(largest, _largest_integer(value))
        elif isinstance(value, int):
            largest = max(largest, value)
    return largest
