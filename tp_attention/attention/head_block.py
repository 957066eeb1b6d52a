"""What both attention modules share: four projections that are sharded by the head plan."""

from torch import Tensor

from ..kernels.cpu import linear
from ..parallel.communication.mesh import Mesh
from ..parallel.layers.block import Block
from ..parallel.layers.linear import ColumnParallelLinear, RowParallelLinear
from ..parallel.layers.randomness import rank_local
from ..parallel.sharding.heads import HeadShare, plan_heads, widened
from ..parallel.training.guards.entry import check_call
from ..parallel.training.guards.inputs import InputWatch


class HeadBlock(Block):
    """The projections of an attention layer. A subclass names the last, and calls `shard`.

    Attributes:
        plan: Which query heads and KV heads each TP rank holds.
        heads: This rank's place in the plan.
        local_heads: The numbers of this rank's query heads.
        local_kv_heads: The numbers of this rank's KV heads.
    """

    input_names = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self, hidden_size: int, num_heads: int, num_kv_heads: int, head_dim: int, bias: bool
    ) -> None:
        super().__init__()
        self.plan = plan_heads(num_heads, num_kv_heads, 1)
        self.hidden_size = hidden_size
        self.head_dim = head_dim
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.q_proj = ColumnParallelLinear(hidden_size, num_heads * head_dim, bias)
        self.k_proj = ColumnParallelLinear(hidden_size, num_kv_heads * head_dim, bias)
        self.v_proj = ColumnParallelLinear(hidden_size, num_kv_heads * head_dim, bias)
        setattr(self, self.output_name, RowParallelLinear(num_heads * head_dim, hidden_size, bias))
        self.watch = InputWatch()

    def shard(self, mesh: Mesh) -> None:
        """Keep only this rank's heads of each projection. Every rank must call it."""
        self.plan = plan_heads(self.num_heads, self.num_kv_heads, mesh.tp_size)
        q_channels = widened([rank.q for rank in self.plan], self.head_dim)
        kv_channels = widened([rank.kv for rank in self.plan], self.head_dim)
        self.shard_projections(mesh, [q_channels, kv_channels, kv_channels, q_channels], linear)
        self.heads = HeadShare(self.plan, mesh.tp, self.k_proj.holders, mesh.cp)
        self.local_heads = self.heads.q
        self.local_kv_heads = self.heads.kv

    def extra_repr(self) -> str:
        return (
            f"heads={self.num_heads}/{self.num_kv_heads}, "
            f"local={len(self.local_heads)}/{len(self.local_kv_heads)}"
        )

    def split_heads(self, x: Tensor) -> Tensor:
        """View (B, Q, H × D) as (B, H, Q, D)."""
        batch, length, channels = x.shape
        return x.view(batch, length, channels // self.head_dim, self.head_dim).transpose(1, 2)

    def join_heads(self, out: Tensor) -> Tensor:
        """Apply the output projection and the all-reduce, from (B, H, Q, D) to (B, Q, E)."""
        return self.join(out.transpose(1, 2).flatten(2))

    def check_inputs(self, sequences: dict[str, Tensor], **others: object) -> None:
        """Check that the `sequences` are (B, length, E), and that the ranks agree on all inputs."""
        for name, x in sequences.items():
            if x.ndim != 3 or x.shape[2] != self.hidden_size:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; "
                    f"expected (batch, length, {self.hidden_size})"
                )
        if self.mesh.cp_tp.is_local:
            return
        inputs: dict[str, object] = dict(sequences)
        if self.sequence_parallel:  # each rank has other tokens, so only the shapes must agree
            inputs = {name: x.shape for name, x in sequences.items()}
        inputs.update(others)
        inputs["the hooked projections"] = self.hooked_projections()
        check_call(self, self.watch, self.mesh.cp_tp, inputs)

    def for_users_code(self, out: Tensor) -> Tensor:
        """Mark the output if it is only this rank's tokens, which the user's dropout must know."""
        if self.sequence_parallel and self.training:
            return rank_local(out, self.mesh.tp)
        return out
