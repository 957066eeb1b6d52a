"""A mixture of experts. Every rank routes alike, and holds a part of each expert's width."""

import inspect

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from ....kernels.routed import RoutedLinear, suits_routed_layers
from ....parallel.communication.collectives import sum_gradient, sum_partials
from ....parallel.communication.mesh import Mesh
from ....parallel.layers.linear import added_once
from ....parallel.layers.replicas import call_with_parameters
from ....parallel.layers.sequence import computed_in, enter, leave
from ....parallel.sharding.heads import split_evenly, widened
from ....plans.blocks import PlannedBlock, PlannedModule
from ....plans.sizes import ConfigOverride
from ...architectures.roles import EXPERT_INPUTS, ExpertsParallel
from ...compat import HFModule, activate_experts
from ..blocks import DecoderBlock, Piecewise
from .mlp import SharedExpert

ALIGNMENT = 8  # elements, since the grouped kernels need strides of 16 bytes
_IMPLEMENTATION = "tp_attention"


class ExpertBlock(DecoderBlock, PlannedBlock):
    """The model's own code weighs and adds the experts' terms. One all-reduce adds the ranks'."""

    def __init__(self, original: nn.Module, role: ExpertsParallel, mesh: Mesh) -> None:
        super().__init__(original)
        self.mesh = mesh
        self.experts_name = role.experts
        setattr(self, role.experts, Experts(self.get_submodule(role.experts), mesh))
        for name, mlp_role in role.shared.items():
            setattr(self, name, SharedExpert(self.get_submodule(name), mlp_role, mesh))
        self.keep_whole(role.whole)

    def place_in(self, layer: nn.Module, sequence_parallel: bool) -> None:
        super().place_in(layer, sequence_parallel)
        getattr(self, self.experts_name).piecewise = Piecewise(layer)

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor | tuple:
        group = self.mesh.tp
        splits_sequence = self.splits_sequence()
        x, _ = enter(x, group, splits_sequence)
        if self.training:
            x = x.clone()  # a router's jitter changes it in place
        out = self.original_forward(x, *args, **kwargs)
        if isinstance(out, tuple):  # the routing follows the hidden states
            return leave(out[0], group, splits_sequence), *out[1:]
        return leave(out, group, splits_sequence)


class Experts(PlannedModule):
    """The routed experts, whose weights stand in 3-D parameters."""

    down_proj: Tensor
    piecewise = Piecewise()

    def __init__(self, original: HFModule, mesh: Mesh) -> None:
        super().__init__(original)
        # Each weight is (experts, out, in), or transposed (experts, in, out).
        out_dim, in_dim = (2, 1) if original.is_transposed else (1, 2)
        dims = {}
        for name in EXPERT_INPUTS:
            if name in self._parameters:
                dims[name] = 1 if name.endswith("_bias") else out_dim
        dims["down_proj"] = in_dim

        slices = split_width(original.down_proj.shape[in_dim], mesh.tp_size)
        fused = {name: 2 for name in dims if name.startswith("gate_up")}
        if original.is_concatenated:  # all of the gate, and then all of up
            self.shard_parameters(mesh, dims, slices, sections=fused)
        else:  # gate and up alternate
            self.shard_parameters(mesh, dims, slices, widths=fused)
        original.config = ConfigOverride(original.config, _experts_implementation=_IMPLEMENTATION)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Return this rank's term for tokens (T, E), their experts (T, k) and those's weights."""
        return self.piecewise(self._term, x, chosen, weights, dim=0)

    def _term(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        dtype = computed_in(self.down_proj)  # the grouped kernels do not know autocast
        substitutes = {}
        for name, parameter in self._parameters.items():
            if parameter is None:
                continue
            tensor: Tensor | None = parameter.to(dtype)
            if name == "down_proj_bias":
                tensor = added_once(tensor, self.mesh)
            if tensor is not None and tensor is not parameter:
                substitutes[self.original, name] = tensor
        return call_with_parameters(
            substitutes, self.original_forward, x.to(dtype), chosen, weights
        )


class LooseExperts(Experts):
    """Routed experts that stand in a layer by themselves, and so make their own collectives."""

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        group = self.mesh.tp
        term = super().forward(sum_gradient(x, group), chosen, sum_gradient(weights, group))
        return sum_partials(term, group)


def shard_experts(original: HFModule, role: ExpertsParallel, mesh: Mesh) -> nn.Module:
    if role.experts:
        return ExpertBlock(original, role, mesh)
    return LooseExperts(original, mesh)


def split_width(width: int, ranks: int) -> tuple[range, ...]:
    """Split an expert's hidden features, in multiples of ALIGNMENT if no rank is left empty."""
    if width < ranks:
        raise ValueError(f"experts of width {width} cannot be split among {ranks} ranks")
    if width < ALIGNMENT * ranks:
        return split_evenly(width, ranks)
    *others, last = widened(split_evenly(width // ALIGNMENT, ranks), ALIGNMENT)
    return *others, range(last.start, width)


def _experts_function(experts: HFModule, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run the experts by whichever kernel suits this rank's shards and this batch."""
    _, rows, columns = experts.down_proj.shape
    is_aligned = rows % ALIGNMENT == 0 and columns % ALIGNMENT == 0
    can_group = is_aligned and x.dtype != torch.float64
    up, down = _layers_of(experts)
    if suits_routed_layers(x, chosen, [up, down], can_group):
        hidden = activate_experts(experts, up(x, chosen))  # (T × k, width)
        terms = down(hidden, chosen).unflatten(0, chosen.shape)
        return (terms * weights[..., None]).sum(1).to(x.dtype)
    if can_group:
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, x, chosen, weights)
    own_loop = inspect.unwrap(type(experts).forward)
    return own_loop(experts, x, chosen, weights)


def _layers_of(experts: HFModule) -> list[RoutedLinear]:
    layers = []
    for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
        weight = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        layers.append(RoutedLinear(weight.mT if experts.is_transposed else weight, bias))
    return layers


ExpertsInterface.register(_IMPLEMENTATION, _experts_function)
