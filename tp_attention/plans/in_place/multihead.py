"""torch's `nn.MultiheadAttention` on this rank's heads."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...parallel.communication.collectives import gather_slices, sum_gradient, sum_partials
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.randomness import rank_rng
from ...parallel.sharding.heads import split_evenly, widened
from ...parallel.sharding.shards import Shard, Sharded, repeated
from ...parallel.training.guards.entry import check_call
from ...parallel.training.guards.inputs import InputWatch
from .head_parts import OwnHeads
from .projections import Entrance, shard_row

# For each parameter, the dimension that counts the heads' features, and how many times it does.
_SPLITS = {
    "in_proj_weight": (0, 3),
    "in_proj_bias": (0, 3),
    "q_proj_weight": (0, 1),
    "k_proj_weight": (0, 1),
    "v_proj_weight": (0, 1),
    "bias_k": (2, 1),
    "bias_v": (2, 1),
}


class ShardedMultiheadAttention(Sharded, nn.MultiheadAttention):
    """It takes and gives what torch's does. Attributes such as `num_heads` keep whole values."""

    heads_by_rank: tuple[range, ...]
    watch: InputWatch

    def shard(self, mesh: Mesh) -> None:
        self.heads_by_rank = split_evenly(self.num_heads, mesh.tp_size)
        self.watch = InputWatch()
        section = widened(self.heads_by_rank, self.head_dim)
        shards = {}
        for name, (dim, count) in _SPLITS.items():
            parameter = getattr(self, name)
            if parameter is not None:
                sections = repeated(section, count)
                shards[name] = Shard(tuple(parameter.shape), dim, sections, mesh.tp_rank)
        self.keep_shares(mesh, shards)
        shard_row(self.out_proj, mesh, section, Entrance())

    @property
    def output_layer(self) -> nn.Module:
        """`out_proj` without any adapter around it, which torch's code would not call either."""
        return getattr(self.out_proj, "base_layer", self.out_proj)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            raise ValueError("nested tensors are not supported; pad them, with a key_padding_mask")
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint, and needs the causal attn_mask beside it")
        inputs = {"query": query, "key": key, "value": value, "the padding": key_padding_mask}
        check_call(self, self.watch, self.mesh.tp, inputs)

        q, k, v = self._project(query, key, value)
        given_keys = k.shape[2]
        k, v = self._with_extra_keys(k, v)
        # As in torch, the hint takes the mask's place where nothing else needs one.
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = self._mask(None if is_causal else attn_mask, key_padding_mask, q, given_keys)
        if mask is not None:
            mask = F.pad(mask, (0, k.shape[2] - given_keys))
        out, weights = self._attend(q, k, v, mask, is_causal=is_causal, need_weights=need_weights)

        is_batched = query.ndim == 3
        out = out.transpose(1, 2).flatten(2)  # (B, Q, features)
        if not is_batched:
            out = out[0]
        elif not self.batch_first:
            out = out.transpose(0, 1)
        out = self.output_layer(out)
        if weights is None:
            return out, None
        weights = self._whole_weights(weights, average_attn_weights)
        return out, weights if is_batched else weights[0]

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return this rank's q, k and v, each (B, heads, tokens, D)."""
        if self.in_proj_weight is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        else:
            weights = self.in_proj_weight.chunk(3)  # type: ignore[assignment]
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)

        entrance = Entrance()
        results = []
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True):
            y = F.linear(entrance.enter(x, self.mesh.tp), weight, bias)
            if y.ndim == 2:
                y = y[None]
            elif not self.batch_first:
                y = y.transpose(0, 1)
            results.append(y.unflatten(2, (-1, self.head_dim)).transpose(1, 2))
        return results

    def _with_extra_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append the learned key and value of `add_bias_kv`, and the zeros of `add_zero_attn`."""
        if self.bias_k is not None and self.bias_v is not None:
            shape = (len(k), -1, 1, self.head_dim)
            k = torch.cat([k, self.bias_k.view(shape[1:]).expand(shape).to(k.dtype)], 2)
            v = torch.cat([v, self.bias_v.view(shape[1:]).expand(shape).to(v.dtype)], 2)
        if self.add_zero_attn:
            k = F.pad(k, (0, 0, 0, 1))
            v = F.pad(v, (0, 0, 0, 1))
        return k, v

    def _mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int
    ) -> Tensor | None:
        """Return what both masks add to this rank's scores, (B, heads, Q, K) or broadcastable."""
        rows, heads, queries, _ = q.shape
        group = self.mesh.tp
        mask = None
        if attn_mask is not None:
            shapes = [(queries, keys), (rows * self.num_heads, queries, keys)]
            _check_mask("attn_mask", attn_mask, shapes)
            own_heads = OwnHeads(self.heads_by_rank[group.rank], self.num_heads, group)
            mask = _additive(own_heads(attn_mask), q.dtype)
            if mask.ndim == 3:
                mask = mask.unflatten(0, (rows, heads))
        if padding is not None:
            _check_mask("key_padding_mask", torch.atleast_2d(padding), [(rows, keys)])
            term = _additive(sum_gradient(padding, group), q.dtype).reshape(rows, 1, 1, keys)
            mask = term if mask is None else mask + term
        return mask

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        *,
        is_causal: bool,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output (B, heads, Q, D), and if they are needed the weights."""
        dropout = self.dropout if self.training else 0.0
        with rank_rng(self.mesh.tp, q) if dropout else nullcontext():
            if not need_weights:
                return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal), None
            scores = q * self.head_dim**-0.5 @ k.transpose(2, 3)
            if mask is not None:
                scores = scores + mask
            weights = F.dropout(scores.softmax(3), dropout)
            return weights @ v, weights

    def _whole_weights(self, weights: Tensor, average: bool) -> Tensor:
        if average:
            return sum_partials(weights.sum(1) / self.num_heads, self.mesh.tp)
        return gather_slices(weights, self.mesh.tp, 1, self.heads_by_rank)


def _check_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if tuple(mask.shape) not in shapes:
        expected = " or ".join(str(shape) for shape in shapes)
        raise RuntimeError(f"{name} has shape {tuple(mask.shape)}; expected {expected}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"{name} must be boolean or floating, got {mask.dtype}")


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In torch's boolean masks, True hides a key."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    return mask.to(dtype)
