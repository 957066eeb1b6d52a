"""The tuned twin of a hosted MLP."""

from torch import Tensor

from ....parallel.layers.watchers import take_hooks
from ....plans.blocks import PlannedMLP
from ...architectures.families import Family
from ..blocks import TokenBlock


class TunedMLP(TokenBlock):
    """Llama's gated MLP, with a decoder layer's shards and activation."""

    input_names = ("gate_proj", "up_proj")
    output_name = "down_proj"

    def __init__(self, hosted: PlannedMLP, family: Family) -> None:
        super().__init__()
        for name in (*self.input_names, self.output_name):
            setattr(self, name, hosted.get_submodule(name))
        self.act_fn = getattr(hosted.original, "activation_fn" if family.fused else "act_fn")
        self.stored_as = hosted.stored_as
        self.mesh = hosted.mesh
        self.train(hosted.training)
        take_hooks(self, hosted)

    def forward(self, x: Tensor) -> Tensor:
        return self.run_piecewise(self._run, x)

    def _run(self, x: Tensor) -> Tensor:
        gate, up = self.project(x, self.input_names)
        return self.join(self.act_fn(gate) * up)
