"""What both attention modules share: projections cut by the head plan."""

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
    input_names = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self, hidden_size: int, num_heads: int, num_kv_heads: int, head_dim: int, bias: bool
    ) -> None:
        super().__init__()
        self.plan = plan_heads(num_heads, num_kv_heads, 1)
        self.hidden_size, self.head_dim = hidden_size, head_dim
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.q_proj = ColumnParallelLinear(hidden_size, num_heads * head_dim, bias)
        self.k_proj = ColumnParallelLinear(hidden_size, num_kv_heads * head_dim, bias)
        self.v_proj = ColumnParallelLinear(hidden_size, num_kv_heads * head_dim, bias)
        setattr(self, self.output_name, RowParallelLinear(num_heads * head_dim, hidden_size, bias))
        self.watch = InputWatch()

    def shard(self, mesh: Mesh) -> None:
        self.plan = plan_heads(self.num_heads, self.num_kv_heads, mesh.tp_size)
        q, kv = (widened(by_rank, self.head_dim) for by_rank in zip(*self.plan, strict=True))
        self.shard_projections(mesh, [q, kv, kv, q], linear)
        self.heads = HeadShare(self.plan, mesh.tp, self.k_proj.holders, mesh.cp)
        self.local_heads, self.local_kv_heads = self.heads.q, self.heads.kv

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}/{self.num_kv_heads}, local={len(self.local_heads)}/{len(self.local_kv_heads)}"

    def split_heads(self, x: Tensor) -> Tensor:
        """(B, Q, H × D) -> (B, H, Q, D)"""
        return x.view(x.shape[0], x.shape[1], x.shape[2] // self.head_dim, self.head_dim).transpose(
            1, 2
        )

    def join_heads(self, out: Tensor) -> Tensor:
        """(B, H, Q, D) -> (B, Q, E): the output projection and the all-reduce."""
        return self.join(out.transpose(1, 2).flatten(2))

    def check_inputs(self, sequences: dict[str, Tensor], **others: object) -> None:
        """Check the shapes, and that the ranks agree."""
        for name, x in sequences.items():
            if x.ndim != 3 or x.shape[2] != self.hidden_size:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; expected (batch, length, {self.hidden_size})"
                )
        if not self.mesh.cp_tp.is_local:
            inputs = {
                name: x.shape if self.sequence_parallel else x for name, x in sequences.items()
            }
            check_call(
                self,
                self.watch,
                self.mesh.cp_tp,
                inputs | others | {"the hooked projections": self.hooked_projections()},
            )

    def for_users_code(self, out: Tensor) -> Tensor:
        """Under sequence parallelism the output is this rank's tokens, which dropout must know."""
        return rank_local(out, self.mesh.tp) if self.sequence_parallel and self.training else out
