"""While a model trains, see now and then that copies of a weight still agree, and that its shards still differ."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .mesh import Mesh
from .model_state import Access, ModelState, state_of
from .shards import Sharded
from .wrappers import ADVICE, check_replicas

_SAMPLE = 256  # elements of each weight


class _Sample(NamedTuple):
    part: range | None  # which slice of the whole it is from; None: a replicated weight
    values: Tensor
    rounding: float


def is_training(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def watch(model: nn.Module) -> None:
    """For a model of the user's own, whose `forward` we do not wrap."""
    if not state_of(model).mesh.cp_tp.is_silent and _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward)


def _before_forward(model: nn.Module, _: object) -> None:
    if is_training(model):
        count_pass(model, state_of(model))


def count_pass(model: nn.Module, state: ModelState) -> None:
    """Compare the ranks before training passes 1, 2, 4, 8, ... Any other pass only counts."""
    number, mesh = state.training_passes + 1, state.mesh
    if not (number & (number - 1) or mesh.cp_tp.is_silent):
        ranks = mesh.tp.gather_objects(own := _samples(model, state.engine_access or Access(), mesh))
        state.first_samples = state.first_samples or {name: sample.values for name, sample in own.items()}
        _refuse_equal_shards(ranks)
        # Each rank knows only its own starting values, and all should say the same.
        found = mesh.tp.gather_objects(_drifted(own, ranks, state.first_samples))
        if (names := sorted({name for names in found for name in names})) and "drift" not in state.warned:
            state.warned.add("drift")
            warnings.warn(
                f"the ranks' copies of {len(names)} weights, such as {names[0]}, have drifted apart by training pass "
                f"{number}. Likely causes: torch's clip_grad_norm_ in place of tpa.clip_grad_norm_, or transformers' "
                "Trainer in place of tpa.Trainer; a loss computed from a sharded weight such as lm_head.weight, not by "
                "calling the layer; different data or seeds within a TP group; or, with sequence parallelism, a "
                "module that needs tpa.parallel.sum_gradients",
                stacklevel=2,
            )
    state.training_passes = number


def _samples(model: nn.Module, access: Access, mesh: Mesh) -> dict[str, _Sample]:
    samples = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            shard = module.shards.get(name) if isinstance(module, Sharded) else None
            if shard and isinstance(parameter, DTensor):
                check_replicas("fully_shard", parameter.device_mesh.get_group(-1), mesh)
            if not parameter.is_meta and (values := access.stored(parameter).flatten()).numel():
                values = values[:: len(values) // _SAMPLE | 1].to("cpu", torch.float32, copy=True)
                # Three or more replicas add up their gradients in an order that can differ between TP ranks.
                rounding = torch.finfo(parameter.dtype if mesh.dp_cp.size > 2 else torch.float32).eps ** 0.5
                samples[f"{path}.{name}".lstrip(".")] = _Sample(
                    shard.own if shard else None, values, max(rounding, 3e-4)
                )
    return samples


def _refuse_equal_shards(ranks: list[dict[str, _Sample]]) -> None:
    first, last = ranks[0], ranks[-1]
    equal = [
        torch.equal(sample.values, last[name].values)
        for name, sample in first.items()
        if name in last and sample.part != last[name].part and len(sample.values.unique()) > 2
    ]
    if equal and all(equal):
        raise ValueError(f"something has overwritten every rank's shards with the same values. {ADVICE}")


def _drifted(own: dict[str, _Sample], ranks: list[dict[str, _Sample]], first: dict[str, Tensor]) -> list[str]:
    """The weights whose copies lie further apart than rounding explains, for how far they have come."""
    names = []
    for name, (part, values, rounding) in own.items():
        copies = [other[name].values for other in ranks if name in other and other[name].part == part]
        start = first.get(name, values)
        if all(x.shape == values.shape for x in (*copies, start)):
            allowed = rounding * (values - start).norm()
            names += [name] * any((x - values).norm() > allowed for x in copies)
    return names
