"""What replaces the attention, MLP, embedding and norms inside transformers' own decoder layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from ...attention.batch import Batch
from ...attention.grouped_query import GroupedQueryAttention
from ...kernels.cpu import linear, rms_norm
from ...parallel.communication.collectives import sum_gradient, sum_statistic
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ...parallel.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from ...parallel.layers.replicas import sum_gradients
from ...parallel.layers.watchers import has_users_hook_or_patch, is_library_code, take_hooks
from ...parallel.sharding.shards import Sharded, convert
from ..architectures.families import Family
from ..compat import CACHE
from ..running.call import is_generating
from .pieces import Pieces

HFModule = Any  # one of transformers' own modules, whose class differs by family


class DecoderBlock(Block):
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and not is_generating()  # one token cannot be split


class TokenBlock(DecoderBlock):
    """One that treats each token by itself."""

    runs_in_pieces, pieces = True, Pieces()

    def by_pieces(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return self.pieces(function, x, ranks=self.mesh.tp_size if self.splits_sequence() else 1)


class DecoderAttention(DecoderBlock, GroupedQueryAttention):
    """`self_attn` for every family: `GroupedQueryAttention` with the original's weights, scale, window and norms."""

    q_norm: nn.Module
    k_norm: nn.Module
    layer_type: str | None = None
    whole_parts = ("rope",)  # it treats all heads alike

    def __init__(
        self,
        original: HFModule,
        config: PretrainedConfig,
        family: Family,
        rope: nn.Module,
        mesh: Mesh,
    ) -> None:
        with torch.device("meta"):
            super().__init__(config)
        self.rope = rope
        self.layer_idx, self.scaling, self.qk_norm = (
            original.layer_idx,
            original.scaling,
            family.qk_norm,
        )
        self.attention_dropout = getattr(original, "attention_dropout", self.attention_dropout)
        has_window = family.window or getattr(original, "sliding_window", None)
        self.window = getattr(config, family.window or "sliding_window") if has_window else None
        self.softcap = getattr(config, family.softcap) if family.softcap else None
        adopt_projections(self, original, "qkv_proj" if family.fused else None)
        self.shard(mesh)
        for name, projection in (("q_norm", self.q_proj), ("k_norm", self.k_proj)):
            if family.qk_norm == "head":  # each rank applies it to its own heads
                setattr(self, name, sum_gradients(quicken(getattr(original, name), family), mesh))
            elif family.qk_norm == "full":
                norm = convert(getattr(original, name), FullWidthNorm)
                norm.shard_parameters(mesh, {"weight": 0}, projection.shards["weight"].slices)
                setattr(self, name, norm)
        self.train(original.training)
        take_hooks(self, original)

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, *, tpa_batch: Batch, **kwargs: object
    ) -> tuple[Tensor, None]:
        refuse_other_mask(tpa_batch, kwargs)
        if kwargs.get("position_embeddings") is not None:
            raise ValueError(
                "a hook or a patch has set position_embeddings, which a sharded layer would not read"
            )
        return self.run(hidden_states, tpa_batch, kwargs.get(CACHE), self.layer_idx), None

    def follow_config(self, config: PretrainedConfig, layer_type: str | None) -> None:
        """The original says what its family makes of the config. The layers of a model share one `rope`."""

    def normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.qk_norm == "head":
            heads = (-1, self.head_dim)
            return self.q_norm(q.unflatten(2, heads)).flatten(2), self.k_norm(
                k.unflatten(2, heads)
            ).flatten(2)
        if self.qk_norm == "full":
            wide = torch.promote_types(q.dtype, torch.float32)
            q_squares, k_squares = (
                x.to(wide).square().sum(-1, keepdim=True) / self.head_dim for x in (q, k)
            )
            k_squares = k_squares / self.heads.kv_ranks.size  # a shared head counts once
            means = torch.stack([q_squares / self.num_heads, k_squares / self.num_kv_heads])
            q_mean, k_mean = sum_statistic(means, self.mesh.tp)
            return self.q_norm(q, q_mean), self.k_norm(k, k_mean)
        return q, k


class FullWidthNorm(Sharded):
    """This rank's share of an RMS norm across all heads."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, x: Tensor, mean_square: Tensor) -> Tensor:
        normed = x * torch.rsqrt(mean_square + self.variance_epsilon)
        return (sum_gradient(self.weight, self.holders) * normed).to(x.dtype)


class GatedMLP(TokenBlock):
    input_names = ("gate_proj", "up_proj")
    output_name = "down_proj"

    def __init__(self, original: HFModule, family: Family, mesh: Mesh) -> None:
        super().__init__()
        adopt_projections(self, original, "gate_up_proj" if family.fused else None)
        self.act_fn = original.activation_fn if family.fused else original.act_fn
        self.shard_projections(mesh, [None, None, None], linear)
        self.train(original.training)
        take_hooks(self, original)

    def forward(self, x: Tensor) -> Tensor:
        return self.by_pieces(self._run, x)

    def _run(self, x: Tensor) -> Tensor:
        gate, up = self.project(x, self.input_names)
        return self.join(self.act_fn(gate) * up)


class ScaledEmbedding(VocabParallelEmbedding):
    """Gemma's embedding, whose factor is rounded to the weights' dtype."""

    scalar_embed_scale: float

    def forward(self, ids: Tensor) -> Tensor:
        embedded = super().forward(ids)
        return embedded * torch.tensor(self.scalar_embed_scale, dtype=embedded.dtype, device="cpu")


class NoRotary(nn.Module):
    """Stands in for the model's `rotary_emb`, whose tables nothing would read."""

    def forward(self, *args: object, **kwargs: object) -> None:
        return None

    def is_edited(self) -> bool:
        has_settings = any(
            name.endswith(("inv_freq", "scaling", "rope_type", "config")) for name in vars(self)
        )
        return (
            has_settings or bool(self._buffers or self._parameters) or has_users_hook_or_patch(self)
        )


@dataclass(eq=False)
class QuickNorm:
    """The `forward` of an RMS norm: one call in inference, where transformers' takes eight."""

    norm: HFModule
    offset: float
    original: Callable[[Tensor], Tensor]
    pieces: Pieces  # transformers' keeps a float32 copy of its input

    def __call__(self, x: Tensor) -> Tensor:
        norm, weight = self.norm, self.norm.weight
        if norm.training or torch.is_grad_enabled() or weight.dtype != x.dtype:
            return self.pieces(self.original, x)
        if self.offset:  # in float32, where adding the offset loses nothing
            return F.rms_norm(x.float(), weight.shape, self.offset + weight.float(), norm.eps).to(
                x.dtype
            )
        return rms_norm(x, weight, norm.variance_epsilon)


def refuse_other_mask(batch: Batch, kwargs: dict[str, Any]) -> None:
    """An attention layer reads its mask from `batch`, so it would miss what a hook has done to its argument."""
    if (
        batch.unread_mask is not None
        and kwargs.get("attention_mask", batch.unread_mask) is not batch.unread_mask
    ):
        raise ValueError(
            "a hook or a patch has changed a layer's attention_mask; pass a 4-D mask to the model"
        )


def quicken(norm: HFModule, family: Family, layer: nn.Module | None = None) -> nn.Module:
    is_stock = is_library_code(type(norm).forward) and "forward" not in vars(norm)
    if (
        is_stock
        and family.norm_offset is not None
        and hasattr(norm, "eps" if family.norm_offset else "variance_epsilon")
    ):
        norm.forward = QuickNorm(norm, family.norm_offset, norm.forward, Pieces(layer))
    return norm


def adopt_projections(block: Block, original: nn.Module, fused: str | None) -> None:
    """Move the original's linear layers into `block`, a `fused` one as separate parameters."""
    if fused is None:
        layers = [
            convert(getattr(original, name), ColumnParallelLinear) for name in block.input_names
        ]
    else:
        whole = getattr(original, fused)
        widths = [
            getattr(block, name).out_features for name in block.input_names if hasattr(block, name)
        ]
        widths = widths or [whole.out_features // 2] * 2
        layers = split_fused(whole, widths)
        block.stored_as = dict.fromkeys(block.input_names, fused)
    for name, layer in zip(block.input_names, layers, strict=True):
        setattr(block, name, layer)
    setattr(
        block, block.output_name, convert(getattr(original, block.output_name), RowParallelLinear)
    )


def split_fused(whole: nn.Linear, widths: list[int]) -> list[ColumnParallelLinear]:
    layers = [
        ColumnParallelLinear(whole.in_features, n, whole.bias is not None, device="meta")
        for n in widths
    ]
    for kind, parameter in whole.named_parameters():
        for layer, rows in zip(layers, parameter.detach().split(widths), strict=True):
            setattr(layer, kind, nn.Parameter(rows, parameter.requires_grad))
    return layers
