"""A decoder's own MLP, on this rank's hidden features."""

from torch import Tensor, nn

from ....parallel.communication.mesh import Mesh
from ....plans.blocks import PlannedMLP
from ....plans.roles import MLPParallel
from ..blocks import TokenBlock


class HostedMLP(TokenBlock, PlannedMLP):
    """The MLP of a layer. It takes a long row in pieces."""

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs:  # which we could not divide among the pieces
            return super().forward(x, *args, **kwargs)
        return self.run_piecewise(super().forward, x)


class SharedExpert(TokenBlock, PlannedMLP):
    """An MLP beside routed experts. It leaves the collectives to the block around it."""

    def __init__(self, original: nn.Module, role: MLPParallel, mesh: Mesh) -> None:
        super().__init__(original, role, mesh)
        self.intercept(self.output_name, self.term)

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        results = self.multiply(x, None, self.names_to_project_early())
        with self.projected(x, results):
            return self.original_forward(x, *args, **kwargs)
