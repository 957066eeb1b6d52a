"""A model's own MLP, on this rank's columns."""

from torch import Tensor, nn

from ....kernels.cpu import linear
from ....parallel.communication.mesh import Mesh
from ....parallel.layers.replicas import sum_gradients
from ...architectures.layout import MLP_OUTPUTS, has_parameters, output_of
from ..tuned import TokenBlock
from .base import HostedBlock


class HostedMLP(HostedBlock, TokenBlock):
    def __init__(self, original: nn.Module, mesh: Mesh, is_expert: bool = False) -> None:
        """A shared expert leaves the collectives to the block around it."""
        super().__init__(original)
        self.is_expert, width = (
            is_expert,
            self.take_row(output_of(original, MLP_OUTPUTS)).in_features,
        )
        for name, child in list(self.named_children()):
            if type(child) is nn.Linear and child.out_features == 2 * width:
                self.unfuse(name, {"gate_proj": width, "up_proj": width})
            elif not isinstance(child, nn.Linear) and has_parameters(child):  # a learned activation
                sum_gradients(child, mesh)
        linears = [name for name, child in self.named_children() if isinstance(child, nn.Linear)]
        self.input_names = tuple(name for name in linears if name != self.output_name)
        for name in self.input_names:
            self.take_column(name)
        self.shard_projections(mesh, [None] * len(linears), linear)

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        return self._run(x, *args, **kwargs) if args or kwargs else self.by_pieces(self._run, x)

    def _run(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        x, results = (
            (x, self.multiply(x, None, self.input_names))
            if self.is_expert
            else self.enter(x, self.input_names)
        )
        output = {self.output_name: self.term if self.is_expert else self.join}
        return self.own_code(**self.projections(x, results), **output)(x, *args, **kwargs)
