"""The roles that only transformers' decoders have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from ...plans.blocks import check_all_parts_are_named, check_block
from ...plans.roles import AttentionParallel, BlockRole, MLPParallel, Role

# The parameters of transformers' experts. The first dimension of each counts the experts.
EXPERT_INPUTS = ("gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias")
EXPERT_OUTPUTS = ("down_proj", "down_proj_bias")


@dataclass(frozen=True, kw_only=True)
class LatentAttentionParallel(AttentionParallel):
    """DeepSeek's attention, whose keys and values are expanded from one latent for all heads.

    Attributes:
        whole: The projections that every rank keeps whole.
        inner: The projections to the query heads that read something else than the module's input.
        expansion: The projection from the latent to each head's key and value.
    """

    num_kv_heads: int | None = 1
    out: str = "o_proj"
    per_head: Sequence[str] = ("q_proj",)
    shared: Sequence[str] = ("q_a_layernorm", "kv_a_layernorm")
    whole: Sequence[str] = ("q_a_proj", "kv_a_proj_with_mqa")
    inner: Sequence[str] = ("q_b_proj", "kv_b_proj")
    expansion: str = "kv_b_proj"

    @property
    def parts(self) -> list[str]:
        return [*super().parts, *self.whole, *self.inner]


@dataclass(frozen=True, kw_only=True)
class DeltaNetParallel(BlockRole):
    """A gated delta net, of which each rank keeps some key heads.

    Their value heads, their channels of the convolution and their state go with them.

    Attributes:
        is_interleaved: Whether two projections hold all parts of one key head after the other, as
            in Qwen3-Next. In Qwen3.5 there are four, of which the first has all of q, k and then v.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    is_interleaved: bool = False
    out: str = "out_proj"

    @property
    def group(self) -> int:
        """The number of value heads that read one key head."""
        return self.value_heads // self.key_heads

    @property
    def inputs(self) -> tuple[str, ...]:
        if self.is_interleaved:
            return ("in_proj_qkvz", "in_proj_ba")
        return ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    @property
    def output(self) -> str:
        return self.out

    @property
    def parts(self) -> list[str]:
        return [*self.inputs, self.out, "conv1d", "norm", "A_log", "dt_bias"]


@dataclass(frozen=True, kw_only=True)
class ExpertsParallel(Role):
    """A mixture of experts, of which each rank keeps some hidden features of every expert.

    Attributes:
        experts: The child that holds the routed experts, in 3-D parameters. With "" the module
            itself does, and the layer around it routes.
        shared: The role of each child that is an expert for all tokens.
        whole: The children that every rank runs alike, such as the router.
    """

    experts: str
    shared: Mapping[str, MLPParallel]
    whole: Sequence[str]

    def check(self, path: str, module: nn.Module) -> None:
        experts = module.get_submodule(self.experts)
        if not hasattr(experts, "is_transposed"):
            raise ValueError(
                f"{type(experts).__name__} does not hold its experts as transformers' kernels need"
            )
        known = [*EXPERT_INPUTS, *EXPERT_OUTPUTS]
        check_all_parts_are_named(f"{path}.{self.experts}", experts, known)
        for name, role in self.shared.items():
            check_block(f"{path}.{name}", module.get_submodule(name), role)
