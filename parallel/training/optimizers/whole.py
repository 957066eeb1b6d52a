"""Get one device's update from an optimizer that needs whole tensors, such as Muon."""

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
    """Wrap an optimizer that needs whole tensors, so that it gives one device's update.

    Each parameter goes to one rank, which alone keeps its state and steps it. Every rank must call
    this function.

    Args:
        model: The sharded model, after `data_parallel` if you use that.
        optimizer: An optimizer that was built on the model's parameters, and has not stepped yet.

    Returns:
        An optimizer with the same `param_groups`, whose `step` every rank must call. Where nothing
        is sharded, that is `optimizer` itself.

    Raises:
        ValueError: If DeepSpeed holds the model, if the optimizer has parameters that the model
            lacks, or if its update of one tensor depends on the others.
    """
    if type(access_to(model)) is not Access:
        raise ValueError(
            "whole_tensor_optimizer does not work under DeepSpeed; use tpa.data_parallel"
        )
    mesh = mesh_of(model)
    tensors = _unsharded_tensors(model, optimizer)
    is_partitioned = any(isinstance(parameter, DTensor) for parameter in parameters_of(optimizer))
    # Phi-3's fused projections are in parts even on one rank.
    has_parts = any(len(parts) > 1 for parts in tensors)
    is_whole_already = mesh.tp.is_local and not is_partitioned and not has_parts
    if is_whole_already or has_whole_tensors(optimizer):
        return optimizer

    names = [parts[0].name for parts in tensors]
    agree(mesh.tp, "whole_tensor_optimizer", {"the parameters": names})
    with raise_on_all_ranks(mesh.tp):
        reason = _why_state_cannot_move(optimizer) or why_not_tensorwise(optimizer)
        if reason is not None:
            raise ValueError(
                f"{type(optimizer).__name__} cannot be spread over the ranks: {reason}"
            )
    replicas = mesh.dp_cp if is_partitioned else Group()
    return WholeTensorOptimizer(optimizer, tensors, mesh, replicas)


def has_whole_tensors(optimizer: Optimizer) -> bool:
    """Return whether the optimizer is, or wraps, a `WholeTensorOptimizer`."""
    return any(isinstance(inner, WholeTensorOptimizer) for inner in optimizers_in(optimizer))


def _unsharded_tensors(model: nn.Module, optimizer: Optimizer) -> list[Parts]:
    """Group the optimizer's parameters into the tensors of the unsharded model."""
    by_id = {id(entry.tensor): entry for entry in entries(model, buffers=False, ties=False)}
    if any(id(parameter) not in by_id for parameter in parameters_of(optimizer)):
        raise ValueError(
            "the optimizer has parameters that the model lacks; "
            "build it after sharding and wrapping"
        )
    position = {tensor_id: index for index, tensor_id in enumerate(by_id)}
    tensors = []
    for group in optimizer.param_groups:
        members = [by_id[id(parameter)] for parameter in group["params"]]
        for parts in by_stored_name(members).values():
            # Parts are fused in the model's order, whatever the group's is.
            tensors.append(sorted(parts, key=lambda entry: position[id(entry.tensor)]))
    return tensors


class WholeTensorOptimizer(Optimizer):
    """Steps a copy of the user's optimizer on whole stand-ins for this rank's tensors.

    `param_groups` and `state` are those of the real parameters, so schedulers, scalers and
    `state_dict` work as usual. The stand-ins have values only during a step. The first part of a
    fused tensor stands for all of it.

    Args:
        optimizer: The user's optimizer.
        tensors: Its parameters, grouped into the tensors of the unsharded model.
        mesh: The model's mesh.
        replicas: The ranks over which FSDP2 has partitioned the shares. They share the work too.
    """

    def __init__(
        self, optimizer: Optimizer, tensors: Sequence[Parts], mesh: Mesh, replicas: Group
    ) -> None:
        self._rounds: list[Round] = []  # torch's constructor calls `add_param_group`.
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.wrapped_name = type(optimizer).__name__
        self._replicas = replicas
        self._rounds = deal(tensors, mesh.tp, replicas.size)

        self._stand_ins: dict[Tensor, Tensor] = {}
        for round in self._rounds:
            if round.own and self._is_this_replicas(round):
                parameter = round.own[0].tensor
                self._stand_ins[parameter] = nn.Parameter(local_part(parameter).new_empty(0))

        self._take_over_state(optimizer)
        self._copy = copy_onto(optimizer, lambda x: self._stand_ins.get(x, x))
        keep_only(self._copy, self._stand_ins.values())

    def holds(self, parameter: Tensor) -> bool:
        """Return whether this rank keeps the state of `parameter`, which is that of the whole."""
        return parameter in self._stand_ins

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._rounds:
            raise ValueError("add all parameter groups before you call tpa.whole_tensor_optimizer")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Keep the groups, which are also the user's optimizer's. A scheduler may hold that one.
        groups = self.param_groups
        super().load_state_dict(state_dict)
        _copy_settings(self.param_groups, groups)
        self.param_groups = groups

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collect whole tensors, step them and hand the shares back. Every rank must call it."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        rounds = [round for round in self._rounds if _has_gradient(round.entries)]
        try:
            for round in rounds:
                self._fill_stand_in(round)
            self._step_copy()
            for round in rounds:
                self._write_back(round)
        finally:
            for stand_in in self._stand_ins.values():
                stand_in.grad = None
                stand_in.data = stand_in.new_empty(0)
        return loss

    def _is_this_replicas(self, round: Round) -> bool:
        return round.replica == self._replicas.rank

    def _collect(self, round: Round, tensors: Sequence[Tensor]) -> Tensor | None:
        """From a tensor for each entry of the round, return the whole that this rank holds."""
        shares = [Access().read(x) for x in tensors]  # Under FSDP2, all replicas take part in this.
        if not self._is_this_replicas(round):
            return None
        return round.collect(shares)

    def _fill_stand_in(self, round: Round) -> None:
        parameters = [entry.tensor for entry in round.entries]
        weight = self._collect(round, parameters)
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in parameters]
        gradient = self._collect(round, gradients)
        if weight is not None:
            stand_in = self._stand_ins[round.own[0].tensor]
            stand_in.data = weight
            stand_in.grad = gradient if _has_gradient(round.own) else None

    def _step_copy(self) -> None:
        """Lend the copy this optimizer's settings and state, step it, and take them back."""
        _copy_settings(self.param_groups, self._copy.param_groups)
        keepers = _state_keepers(self._copy)
        for parameter, stand_in in self._stand_ins.items():
            keepers[stand_in].state[stand_in] = self.state[parameter]

        # A stand-in without a gradient may have no values now, so the copy must not see it.
        groups = [group for inner in optimizers_in(self._copy) for group in inner.param_groups]
        all_members = [list(group["params"]) for group in groups]
        keep_only(self._copy, [x for x in self._stand_ins.values() if x.grad is not None])
        try:
            self._copy.step()
        finally:
            for group, members in zip(groups, all_members, strict=True):
                group["params"][:] = members

        for parameter, stand_in in self._stand_ins.items():
            self.state[parameter] = keepers[stand_in].state[stand_in]
        _copy_settings(self._copy.param_groups, self.param_groups)  # Some count their steps there.

    def _write_back(self, round: Round) -> None:
        if self._is_this_replicas(round):
            whole = self._stand_ins[round.own[0].tensor] if round.own else None
            shares = round.hand_back(whole)
        else:
            parameters = [entry.tensor for entry in round.entries]
            shares = [local_part(x).new_empty(x.shape) for x in parameters]
        for entry, share in zip(round.entries, shares, strict=True):
            self._replicas.broadcast(share, round.replica)
            if entry.tensor.grad is not None:
                Access().write(entry.tensor, share)

    @torch.no_grad()
    def _take_over_state(self, optimizer: Optimizer) -> None:
        """Collect the state that an optimizer has made in its constructor, as Adagrad does."""
        keepers = _state_keepers(optimizer)
        for round in self._rounds:
            parameters = [entry.tensor for entry in round.entries]
            states = {x: keepers[x].state.pop(x, {}) for x in parameters}
            own_state = dict(states[round.own[0].tensor]) if round.own else {}

            kinds = []  # Of the tensors in any of the states, in one order on all ranks.
            for state in states.values():
                kinds += [kind for kind, value in state.items() if _has_elements(value)]
            for kind in dict.fromkeys(kinds):
                shares = [state.get(kind, torch.zeros_like(x)) for x, state in states.items()]
                whole = self._collect(round, shares)
                if kind in own_state:
                    own_state[kind] = whole

            if own_state and self._is_this_replicas(round):
                self.state[round.own[0].tensor] = own_state


def _has_gradient(parts: Parts) -> bool:
    return any(entry.tensor.grad is not None for entry in parts)


def _has_elements(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim > 0


def _why_state_cannot_move(optimizer: Optimizer) -> str | None:
    for parameter, keeper in _state_keepers(optimizer).items():
        for kind, value in keeper.state.get(parameter, {}).items():
            if _has_elements(value) and value.shape != parameter.shape:
                return f"it has made its {kind!r} for a shard's shape already"
    return None


def _state_keepers(optimizer: Optimizer) -> dict[Tensor, Optimizer]:
    """For each parameter, return the innermost optimizer that has it."""
    keepers = {}
    for inner in optimizers_in(optimizer):
        for parameter in parameters_of(inner):
            keepers[parameter] = inner
    return keepers


def _copy_settings(sources: Sequence[dict[str, Any]], targets: Sequence[dict[str, Any]]) -> None:
    """Copy everything but the parameters from each group of `sources` to its one in `targets`."""
    for source, target in zip(sources, targets, strict=True):
        for key, value in source.items():
            if key not in ("params", "param_names"):
                target[key] = value
