"""A mixture of experts. Every rank routes alike, and holds a part of each expert's width."""

import torch
from torch import Tensor, nn

from ....kernels.chip import chip_of
from ....parallel.communication.mesh import Mesh
from ....parallel.layers.linear import added_once
from ....parallel.layers.sequence import computed_in, enter, leave
from ....parallel.sharding.heads import split_evenly, widened
from ...architectures.layout import MLP_OUTPUTS, has_parameters, output_of
from ..pieces import Pieces
from ..tuned import HFModule
from .base import ConfigOverride, Hosted, HostedBlock
from .mlp import HostedMLP

ALIGNMENT = 8  # elements: the grouped kernels need strides of 16 bytes
_FEW = 32  # pairs of a token and an expert, for which a GPU copies the weights faster than it sorts the tokens


class ExpertBlock(HostedBlock):
    """The model's own code weighs and adds the experts' terms, and one all-reduce adds the ranks'."""

    def __init__(self, original: nn.Module, mesh: Mesh) -> None:
        super().__init__(original)
        self.mesh = mesh
        self.whole_parts = routers = []
        self.output_name = ""  # it has no projection of its own
        for name, child in list(self.named_children()):
            if name == "experts":
                self.experts = Experts(child, mesh)
            elif output_of(child, MLP_OUTPUTS):
                setattr(self, name, HostedMLP(child, mesh, is_expert=True))
            elif has_parameters(child):
                routers.append(name)

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor | tuple:
        x, _ = enter(x, self.mesh.tp, self.splits_sequence())
        x = x.clone() if self.training else x  # a router's jitter changes it in place
        out = self.own_code(**self.replicated())(x, *args, **kwargs)
        total = leave(
            out[0] if isinstance(out, tuple) else out, self.mesh.tp, self.splits_sequence()
        )
        return (total, *out[1:]) if isinstance(out, tuple) else total


class Experts(Hosted):
    """Their weights stand in 3-D parameters. Gate and up lie one after the other, or alternate."""

    down_proj: Tensor
    pieces = Pieces()

    def __init__(self, original: HFModule, mesh: Mesh) -> None:
        super().__init__(original)
        inward, outward = (2, 1) if original.is_transposed else (1, 2)
        dims = {
            "gate_up_proj": inward,
            "gate_up_proj_bias": 1,
            "up_proj": inward,
            "up_proj_bias": 1,
        }
        dims = {name: dim for name, dim in dims.items() if name in self._parameters} | {
            "down_proj": outward
        }
        if unknown := dict(self.named_parameters()).keys() - {*dims, "down_proj_bias"}:
            raise ValueError(
                f"{self.kind.__name__} has {min(unknown)}, which cannot be split by width"
            )
        width, hidden = original.down_proj.shape[outward], original.down_proj.shape[inward]
        fused = {name: 2 for name in dims if name.startswith("gate_up")}
        layout = {"sections" if original.is_concatenated else "widths": fused}
        self.shard_parameters(mesh, dims, split_width(width, mesh.tp_size), **layout)
        self._is_aligned = not (len(self.shards["down_proj"].own) % ALIGNMENT or hidden % ALIGNMENT)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.pieces(self._run, x, chosen, weights, dim=0)

    def _run(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """This rank's term. The grouped kernels do not know autocast."""
        dtype = computed_in(self.down_proj)
        parts: dict[str, Tensor | None] = {
            name: each.to(dtype) for name, each in self._parameters.items() if each is not None
        }
        if "down_proj_bias" in parts:
            parts["down_proj_bias"] = added_once(parts["down_proj_bias"], self.mesh)
        config = ConfigOverride(
            self.attributes["config"], {"_experts_implementation": self._kernel(x, chosen, dtype)}
        )
        return self.own_code(**parts, config=config)(x.to(dtype), chosen, weights)

    def _kernel(self, x: Tensor, chosen: Tensor, dtype: torch.dtype) -> str:
        """One of transformers'. In a graph it must not read the routing on the host."""
        groups = self._is_aligned and dtype != torch.float64
        if not (x.is_cpu or torch.is_grad_enabled()):
            reads_on_host = not (
                groups and dtype == torch.bfloat16 and chip_of(x.device).groups_products
            )
            if chosen.numel() <= _FEW or (
                reads_on_host and x.is_cuda and torch.cuda.is_current_stream_capturing()
            ):
                return "batched_mm"
        return "grouped_mm" if groups else "eager"


def split_width(width: int, ranks: int) -> tuple[range, ...]:
    """In multiples of ALIGNMENT, if that leaves no rank empty."""
    if width < ranks:
        raise ValueError(f"experts of width {width} cannot be split among {ranks} ranks")
    if width < ALIGNMENT * ranks:
        return split_evenly(width, ranks)
    *first, last = widened(split_evenly(width // ALIGNMENT, ranks), ALIGNMENT)
    return *first, range(last.start, width)
