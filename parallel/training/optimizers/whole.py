"""`whole_tensor_optimizer`: one device's update from an optimizer that needs whole tensors, such as Muon."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ...communication.agreement import agree, raise_on_all_ranks
from ...communication.group import Group
from ...communication.mesh import Mesh
from ...sharding.inventory import by_stored_name, entries, local_part
from ...sharding.model_state import Access, access_to, mesh_of
from .copies import copy_onto, keep_only, optimizers_in, parameters_of
from .dealing import Parts, Round, deal
from .trial import why_not_tensorwise


def whole_tensor_optimizer(model: nn.Module, optimizer: Optimizer) -> Optimizer:
    """Wrap an optimizer that needs whole tensors, so that it gives one device's update. Every rank must call it.

    Each parameter goes to one rank, which alone keeps its state and steps it.

    Args:
        model: The sharded model, after `data_parallel` if you use that.
        optimizer: One that was built on the model's parameters, and has not stepped yet.

    Returns:
        An optimizer with the same `param_groups`, whose `step` every rank must call. Where nothing is sharded, that
        is `optimizer` itself.
    """
    if type(access_to(model)) is not Access:
        raise ValueError(
            "whole_tensor_optimizer does not work under DeepSpeed; use tpa.data_parallel"
        )
    mesh = mesh_of(model)
    by_id = {id(entry.tensor): entry for entry in entries(model, buffers=False, ties=False)}
    if any(id(parameter) not in by_id for parameter in parameters_of(optimizer)):
        raise ValueError(
            "the optimizer has parameters that the model lacks; build it after sharding and wrapping"
        )
    groups = [
        [by_id[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups
    ]
    in_order = {id(entry): index for index, entry in enumerate(by_id.values())}
    tensors = [
        sorted(parts, key=lambda entry: in_order[id(entry)])
        for group in groups
        for parts in by_stored_name(group).values()
    ]
    is_fully_sharded = any(isinstance(parameter, DTensor) for parameter in parameters_of(optimizer))
    is_split = any(
        len(parts) > 1 for parts in tensors
    )  # as Phi-3's fused projections are, even on one rank
    if has_whole_tensors(optimizer) or (mesh.tp.is_local and not is_fully_sharded and not is_split):
        return optimizer

    agree(
        mesh.tp, "whole_tensor_optimizer", {"the parameters": [parts[0].name for parts in tensors]}
    )
    with raise_on_all_ranks(mesh.tp):
        if reason := _why_state_cannot_move(optimizer) or why_not_tensorwise(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} cannot be spread over the ranks: {reason}"
            )
    return WholeTensorOptimizer(
        optimizer, tensors, mesh, mesh.dp_cp if is_fully_sharded else Group()
    )


def has_whole_tensors(optimizer: Optimizer) -> bool:
    """Whether it is, or wraps, a `WholeTensorOptimizer`."""
    return any(isinstance(each, WholeTensorOptimizer) for each in optimizers_in(optimizer))


class WholeTensorOptimizer(Optimizer):
    """Steps a copy of the user's optimizer, on whole stand-ins for the parameters that this rank holds.

    `param_groups` and `state` are those of the real parameters, so schedulers, scalers and `state_dict` work as usual.
    The stand-ins have values only during a step. The first part of a fused tensor stands for all of it.
    """

    def __init__(
        self, optimizer: Optimizer, tensors: Sequence[Parts], mesh: Mesh, replicas: Group
    ) -> None:
        """`replicas` are the ranks over which FSDP2 has cut the shares again. They share the work too."""
        self._rounds: list[Round] = []
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.wrapped_name = type(optimizer).__name__
        self._replicas = replicas
        self._rounds = deal(tensors, mesh.tp, replicas.size)
        self._stand_ins = {
            each.own[0].tensor: nn.Parameter(local_part(each.own[0].tensor).new_empty(0))
            for each in self._rounds
            if each.own and each.replica == replicas.rank
        }
        self._collect_state(optimizer)
        self._copy = copy_onto(optimizer, lambda x: self._stand_ins.get(x, x))
        keep_only(self._copy, self._stand_ins.values())

    def holds(self, parameter: Tensor) -> bool:
        """Whether this rank keeps the state of `parameter`, which is then that of the whole tensor."""
        return parameter in self._stand_ins

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._rounds:
            raise ValueError("add all parameter groups before you call tpa.whole_tensor_optimizer")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = self.param_groups  # shared with the user's optimizer, which a scheduler may hold
        super().load_state_dict(state_dict)
        _copy_settings(self.param_groups, groups)
        self.param_groups = groups

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        rounds = [
            each
            for each in self._rounds
            if any(entry.tensor.grad is not None for entry in each.entries)
        ]
        try:
            for each in rounds:
                self._fill_stand_in(each)
            self._step_copy()
            for each in rounds:
                self._write_back(each)
        finally:
            for stand_in in self._stand_ins.values():
                stand_in.grad = None
                stand_in.data = stand_in.new_empty(0)
        return loss

    def _collect(self, round: Round, tensors: Sequence[Tensor]) -> Tensor | None:
        shares = [Access().read(x) for x in tensors]  # under FSDP2, all replicas take part in this
        return round.collect(shares) if round.replica == self._replicas.rank else None

    def _fill_stand_in(self, round: Round) -> None:
        parameters = [entry.tensor for entry in round.entries]
        weight = self._collect(round, parameters)
        gradient = self._collect(
            round, [torch.zeros_like(x) if x.grad is None else x.grad for x in parameters]
        )
        if weight is not None:
            stand_in = self._stand_ins[round.own[0].tensor]
            stand_in.data = weight
            stand_in.grad = (
                gradient if any(entry.tensor.grad is not None for entry in round.own) else None
            )

    def _step_copy(self) -> None:
        optimizer = self._copy
        _copy_settings(self.param_groups, optimizer.param_groups)
        keepers = _state_keepers(optimizer)
        for parameter, stand_in in self._stand_ins.items():
            keepers[stand_in].state[stand_in] = self.state[parameter]
        # A parameter without a gradient has no values now, so the optimizer must not see it.
        listed = [
            (group, list(group["params"]))
            for each in optimizers_in(optimizer)
            for group in each.param_groups
        ]
        keep_only(optimizer, [x for x in self._stand_ins.values() if x.grad is not None])
        try:
            optimizer.step()
        finally:
            for group, parameters in listed:
                group["params"][:] = parameters
        for parameter, stand_in in self._stand_ins.items():
            self.state[parameter] = keepers[stand_in].state[stand_in]
        _copy_settings(optimizer.param_groups, self.param_groups)  # some count their steps there

    def _write_back(self, round: Round) -> None:
        if round.replica == self._replicas.rank:
            shares = round.hand_back(self._stand_ins[round.own[0].tensor] if round.own else None)
        else:
            shares = [
                local_part(entry.tensor).new_empty(entry.tensor.shape) for entry in round.entries
            ]
        for entry, share in zip(round.entries, shares, strict=True):
            self._replicas.broadcast(share, round.replica)
            if entry.tensor.grad is not None:
                Access().write(entry.tensor, share)

    @torch.no_grad()
    def _collect_state(self, optimizer: Optimizer) -> None:
        """Take over what an optimizer has made in its constructor, as Adagrad does."""
        keepers = _state_keepers(optimizer)
        for round in self._rounds:
            states = {
                entry.tensor: keepers[entry.tensor].state.pop(entry.tensor, {})
                for entry in round.entries
            }
            own = dict(states[round.own[0].tensor]) if round.own else {}
            names = {
                name: None
                for state in states.values()
                for name, value in state.items()
                if _has_elements(value)
            }
            for name in names:
                shares = [
                    state.get(name, torch.zeros_like(parameter))
                    for parameter, state in states.items()
                ]
                whole = self._collect(round, shares)
                if name in own:
                    own[name] = whole
            if own and round.replica == self._replicas.rank:
                self.state[round.own[0].tensor] = own


def _has_elements(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim > 0


def _why_state_cannot_move(optimizer: Optimizer) -> str | None:
    for parameter, keeper in _state_keepers(optimizer).items():
        for name, value in keeper.state.get(parameter, {}).items():
            if _has_elements(value) and value.shape != parameter.shape:
                return f"it has made its {name!r} for a shard's shape already"
    return None


def _state_keepers(optimizer: Optimizer) -> dict[Tensor, Optimizer]:
    """For each parameter, the innermost optimizer that has it."""
    return {
        parameter: each for each in optimizers_in(optimizer) for parameter in parameters_of(each)
    }


def _copy_settings(sources: Sequence[dict[str, Any]], targets: Sequence[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(
            {key: value for key, value in source.items() if key not in ("params", "param_names")}
        )
