"""Flash attention in which each query sees one span of the keys, forward and backward.

Causality, windows, packed documents and padding at the ends are all such spans, and no tile outside
them is computed. This file launches the kernels of `flash_kernels.py`. Their plain twins are the
other routes of `attention.core`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from ..chip import chip_of
from . import empty_by_token
from .flash_io import as_tiles
from .flash_kernels import forward_kernel, grad_kv_kernel, grad_q_kernel
from .flash_steps import LOG2_E
from .flash_tiles import tile_for

# From [q, k, v] and the gradients of [out, lse], to the gradients of q, k and v.
Backward = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]


def attend_spans(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    stops: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    with_graph: Backward,
) -> tuple[Tensor, Tensor]:
    """Attend query i of row b over the keys from `starts[b, i]` up to `stops[b, i]`.

    Args:
        q: (B, H, Q, D). Head sizes are multiples of 8.
        k: (B, KV, K, D).
        v: (B, KV, K, D or fewer).
        starts: (B or 1, Q), the first key that each query sees. It never falls along a row.
        stops: (B or 1, Q), the key after the last one. It never falls either.
        bias: (B or 1, K), which is added to each key's scores.
        scale: The factor of the scores.
        softcap: The bound that tanh squeezes the scores into.
        with_graph: What stands in for the backward kernels under `create_graph=True`, since
            autograd cannot follow those.

    Returns:
        The output, (B, H, Q, v's width), and the log-sum-exp, (B, H, Q). Both are differentiable.
    """
    batch = len(q)
    key_spans = torch.stack([starts, stops]).int().expand(2, batch, -1).contiguous()
    if bias is not None:
        bias = (bias.float() * LOG2_E.value).expand(batch, -1).contiguous()
    softcap = float(softcap) if softcap else None
    return _Attend.apply(q, k, v, key_spans, bias, scale, softcap, with_graph)


@dataclass
class _Inputs:
    """What all three kernels read. `flash_kernels.py` gives the shapes."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_spans: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_spans: Tensor,
        bias: Tensor | None,
        scale: float,
        softcap: float | None,
        with_graph: Backward,
    ) -> tuple[Tensor, Tensor]:
        inputs = _Inputs(
            q=q, k=k, v=v, key_spans=key_spans, bias=bias, scale=scale, softcap=softcap
        )
        out, lse = _launch_forward(inputs)
        ctx.save_for_backward(q, k, v, key_spans, bias, out, lse)
        ctx.scale = scale
        ctx.softcap = softcap
        ctx.with_graph = with_graph
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, key_spans, bias, out, lse = ctx.saved_tensors
        if torch.is_grad_enabled():
            grad_q, grad_k, grad_v = ctx.with_graph([q, k, v], [grad_out, grad_lse])
            return grad_q, grad_k, grad_v, None, None, None, None, None

        inputs = _Inputs(
            q=q, k=k, v=v, key_spans=key_spans, bias=bias, scale=ctx.scale, softcap=ctx.softcap
        )
        # With +inf, the weights of a fully masked query come out as 0 and not as NaN.
        lse = lse.masked_fill(lse.isneginf(), torch.inf) * LOG2_E.value
        # The first kernel completes the shift in place, and the second reads it.
        shift = grad_lse.clone(memory_format=torch.contiguous_format)
        grad_q = _launch_grad_q(inputs, out=out, grad_out=grad_out, lse=lse, shift=shift)
        grad_k, grad_v = _launch_grad_kv(inputs, grad_out=grad_out, lse=lse, shift=shift)
        return grad_q, grad_k, grad_v, None, None, None, None, None


def _launch_forward(inputs: _Inputs) -> tuple[Tensor, Tensor]:
    batch, heads, q_len, head_size = inputs.q.shape
    _, kv_heads, k_len, value_size = inputs.v.shape
    out = empty_by_token(inputs.q, value_size)
    lse = inputs.q.new_empty(batch, heads, q_len, dtype=torch.float32)
    tile = tile_for(chip_of(out.device), "forward", head_size)
    grid = (triton.cdiv(q_len, tile.block), heads, batch)
    forward_kernel[grid](
        q=as_tiles(inputs.q, tile.block),
        out=as_tiles(out, tile.block),
        k=as_tiles(inputs.k, tile.step),
        v=as_tiles(inputs.v, tile.step),
        key_spans=inputs.key_spans,
        bias=inputs.bias,
        lse=lse,
        q_len=q_len,
        k_len=k_len,
        group=heads // kv_heads,
        scale=inputs.scale,
        softcap=inputs.softcap,
        BLOCK=tile.block,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out, lse


def _launch_grad_q(
    inputs: _Inputs, *, out: Tensor, grad_out: Tensor, lse: Tensor, shift: Tensor
) -> Tensor:
    batch, heads, q_len, head_size = inputs.q.shape
    _, kv_heads, k_len, _ = inputs.k.shape
    grad_q = empty_by_token(inputs.q, head_size)
    tile = tile_for(chip_of(grad_q.device), "grad_q", head_size)
    grid = (triton.cdiv(q_len, tile.block), heads, batch)
    grad_q_kernel[grid](
        q=as_tiles(inputs.q, tile.block),
        out=as_tiles(out, tile.block),
        grad_out=as_tiles(grad_out, tile.block),
        grad_q=as_tiles(grad_q, tile.block),
        k=as_tiles(inputs.k, tile.step),
        v=as_tiles(inputs.v, tile.step),
        key_spans=inputs.key_spans,
        bias=inputs.bias,
        lse=lse,
        shift=shift,
        q_len=q_len,
        k_len=k_len,
        group=heads // kv_heads,
        scale=inputs.scale,
        softcap=inputs.softcap,
        BLOCK=tile.block,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return grad_q


def _launch_grad_kv(
    inputs: _Inputs, *, grad_out: Tensor, lse: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    batch, heads, q_len, head_size = inputs.q.shape
    _, kv_heads, k_len, value_size = inputs.v.shape
    grad_k = empty_by_token(inputs.k, head_size)
    grad_v = empty_by_token(inputs.v, value_size)
    tile = tile_for(chip_of(grad_k.device), "grad_kv", head_size)
    grid = (triton.cdiv(k_len, tile.block), kv_heads, batch)
    grad_kv_kernel[grid](
        k=as_tiles(inputs.k, tile.block),
        v=as_tiles(inputs.v, tile.block),
        grad_k=as_tiles(grad_k, tile.block),
        grad_v=as_tiles(grad_v, tile.block),
        q=as_tiles(inputs.q, tile.step),
        grad_out=as_tiles(grad_out, tile.step),
        query_spans=_query_spans(inputs.key_spans, k_len),
        bias=inputs.bias,
        lse=lse,
        shift=shift,
        k_len=k_len,
        q_len=q_len,
        group=heads // kv_heads,
        scale=inputs.scale,
        softcap=inputs.softcap,
        BLOCK=tile.block,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return grad_k, grad_v


def _query_spans(key_spans: Tensor, k_len: int) -> Tensor:
    """Turn each query's span of keys, (2, B, Q), into each key's span of queries, (2, B, K).

    A key is seen from the first query that stops after it, up to the first that starts after it.
    """
    batch = key_spans.shape[1]
    keys = torch.arange(k_len, dtype=torch.int32, device=key_spans.device).repeat(2, batch, 1)
    stops_then_starts = key_spans.flip(0)
    return torch.searchsorted(stops_then_starts, keys, right=True, out_int32=True)
