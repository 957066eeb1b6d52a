"""Attention in which each query sees one span of the keys, forward and backward.

Causality, windows, packed documents and padding at the ends are all such spans, and no tile outside them is computed.
The plain twins are the other routes of `attention.core`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..chip import chip_of
from . import by_token
from .flash_tiles import tile_for, uses_copy_engine

LOG2_E = tl.constexpr(1.4426950408889634)  # the kernels work in base 2
Backward = Callable[
    [Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]
]  # (inputs, the results' gradients)


def attend_spans(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, stops: Tensor, bias: Tensor | None, scale: float,
    softcap: float | None, with_graph: Backward,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and log-sum-exp, both differentiable. Query i of row b sees keys `starts[b, i]` to `stops[b, i]`.

    Neither may fall along a row. `bias` (B, K) is added to each key's scores. Head sizes are multiples of 8.
    `with_graph` stands in for the backward kernels under `create_graph=True`, since autograd cannot follow those.
    """
    spans = torch.stack([starts, stops]).int().expand(2, len(q), -1).contiguous()
    bias = None if bias is None else (bias.float() * LOG2_E.value).expand(len(q), -1).contiguous()
    return _Attend.apply(
        q, k, v, spans, bias, scale, float(softcap) if softcap else None, with_graph
    )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, bias: Tensor | None, scale: float,
        softcap: float | None, with_graph: Backward,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        out, lse = by_token(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)
        ctx.scoring = scale, softcap, q.shape[1] // k.shape[1]
        ctx.with_graph = with_graph
        _launch("forward", forward_kernel, [q, out], [k, v], [spans, bias, lse], *ctx.scoring)
        ctx.save_for_backward(q, k, v, spans, bias, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, for_out: Tensor, for_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, spans, bias, out, lse = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *ctx.with_graph([q, k, v], [for_out, for_lse]), None, None, None, None, None
        for_q, for_k, for_v = (by_token(x, x.shape[3]) for x in (q, k, v))
        lse = lse.masked_fill(lse.isneginf(), torch.inf) * LOG2_E.value
        shift = for_lse.clone(
            memory_format=torch.contiguous_format
        )  # the first kernel completes it
        _launch(
            "queries",
            queries_kernel,
            [q, out, for_out, for_q],
            [k, v],
            [spans, bias, lse, shift],
            *ctx.scoring,
        )
        keys = torch.arange(k.shape[2], dtype=torch.int32, device=k.device).repeat(2, len(k), 1)
        seen_by = torch.searchsorted(
            spans.flip(0), keys, right=True, out_int32=True
        )  # each key's span of queries
        _launch(
            "keys",
            keys_kernel,
            [k, v, for_k, for_v],
            [q, for_out],
            [seen_by, bias, lse, shift],
            *ctx.scoring,
        )
        return for_q, for_k, for_v, None, None, None, None, None


def _launch(
    name: str, kernel: Any, own: list[Tensor], other: list[Tensor], rest: list[Tensor | None],
    scale: float, softcap: float | None, group: int,
) -> None:  # fmt: skip
    """One program for each block of tokens of each head of `own`, which walks over `other`."""
    batch, heads, length, _ = own[0].shape
    tile = tile_for(chip_of(own[0].device), name, own[0].shape[3])
    kernel[triton.cdiv(length, tile.block), heads, batch](
        *(_described(x, tile.block) for x in own), *(_described(x, tile.step) for x in other), *rest,
        length, other[0].shape[2], group, scale, softcap, BLOCK=tile.block, STEP=tile.step,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


class _Strided(NamedTuple):
    """What a descriptor says, for chips whose tiles are read through pointers."""

    start: Tensor
    row_stride: int
    head_stride: int
    token_stride: int
    size: tl.constexpr
    tokens: tl.constexpr  # of a tile
    width: tl.constexpr  # of a tile


def _described(x: Tensor, tokens: int) -> TensorDescriptor | _Strided:
    """Tiles of `x`, which read as zeros beyond its ends and write nothing there."""
    if (
        x.stride(3) != 1
        or x.data_ptr() % 16
        or any(stride % 8 or not stride for stride in x.stride()[:3])
    ):
        x = by_token(x, x.shape[3]).copy_(x)
    width = max(16, triton.next_power_of_2(x.shape[3]))
    if uses_copy_engine(chip_of(x.device)):
        return TensorDescriptor.from_tensor(x, [1, 1, tokens, width])
    return _Strided(x, *x.stride()[:3], *map(tl.constexpr, (x.shape[3], tokens, width)))


@triton.jit
def _pointers(x: _Strided, head: tl.tensor, token: tl.tensor, length: int) -> tuple:
    """Those of a tile, and which of them are inside `x`."""
    tokens = tl.arange(0, x.tokens)[:, None]
    channels = tl.arange(0, x.width)[None, :]
    first = (
        x.start + tl.program_id(2).to(tl.int64) * x.row_stride + head.to(tl.int64) * x.head_stride
    )
    first += token.to(tl.int64) * x.token_stride
    return first + (tokens * x.token_stride + channels), (tokens < length - token) & (
        channels < x.size
    )


@triton.jit
def _load(x: tl.tensor, head: int, token: int, length: int) -> tl.tensor:
    if isinstance(x, tl.tensor_descriptor):
        block = x.load([tl.program_id(2), head, token, 0])
        tile = block.reshape(block.shape[2], block.shape[3])
    else:
        pointers, inside = _pointers(x, head, token, length)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def _store(x: tl.tensor, token: int, length: int, tile: tl.tensor) -> None:
    if isinstance(x, tl.tensor_descriptor):
        block = tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
        x.store([tl.program_id(2), tl.program_id(1), token, 0], block)
    else:
        pointers, inside = _pointers(x, tl.program_id(1), token, length)
        tl.store(pointers, tile, inside)


@triton.jit
def _plan(spans: tl.tensor, tokens: tl.tensor, length: int, STEP: tl.constexpr) -> tuple:
    """The spans of `tokens`, and the steps that cover them: inner ones, which all see whole, and those at the edges."""
    places = spans + tl.program_id(2).to(tl.int64) * length + tl.minimum(tokens, length - 1)
    starts, stops = tl.load(places), tl.load(places + tl.num_programs(2).to(tl.int64) * length)
    first, inner = tl.min(starts) // STEP, tl.cdiv(tl.max(starts), STEP)
    count = tl.maximum(tl.min(stops) // STEP - inner, 0)
    return (
        starts,
        stops,
        first,
        inner,
        count,
        tl.maximum(tl.cdiv(tl.max(stops), STEP) - first - count, 0),
    )


@triton.jit
def _step(
    index: int, first: int, inner: int, count: int, EDGE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The first token of a step."""
    return (
        first + index + tl.where(first + index >= inner, count, 0) if EDGE else inner + index
    ) * STEP


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, scale: float, softcap: float | None) -> tuple:
    """In base 2; and the softcap's slope."""
    scores, slope = tl.dot(a, b.T), 1.0
    if softcap is not None:
        tanh = 1 - tl.fdiv(2.0, tl.exp2(scores * (2 * LOG2_E / softcap * scale)) + 1)
        scores, slope = tanh * (softcap * LOG2_E), 1 - tanh * tanh
    else:
        scores *= scale * LOG2_E
    return scores, slope


@triton.jit
def _hide(scores: tl.tensor, tokens: tl.tensor, starts: tl.tensor, stops: tl.tensor) -> tl.tensor:
    return tl.where(
        (tokens[None, :] >= starts[:, None]) & (tokens[None, :] < stops[:, None]),
        scores,
        float("-inf"),
    )


@triton.jit
def _bias(bias: tl.tensor, keys: tl.tensor, K: int) -> tl.tensor:
    return tl.load(bias + tl.program_id(2).to(tl.int64) * K + keys, keys < K, 0.0)


@triton.jit
def _head_start(head: int, heads: int, Q: int) -> tl.tensor:
    return (tl.program_id(2).to(tl.int64) * heads + head) * Q


@triton.jit(do_not_specialize=["Q", "K", "group"])
def forward_kernel(
    q: tl.tensor, out: tl.tensor, k: tl.tensor, v: tl.tensor, spans: tl.tensor, bias: tl.tensor, lse: tl.tensor,
    Q: int, K: int, group: int, scale: float, softcap: float | None, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax. The last queries see the most keys, so they go first."""
    at, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK, tl.program_id(1)
    queries, query = at + tl.arange(0, BLOCK), _load(q, head, at, Q)
    starts, stops, first, inner, count, edges = _plan(spans, queries, Q, STEP)
    peak = tl.full(
        [BLOCK], -1e30, tl.float32
    )  # finite, so that a query that sees nothing gives no NaN
    WIDTH: tl.constexpr = v.block_shape[3] if isinstance(v, tl.tensor_descriptor) else v.width
    total, result = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(edges if EDGE else count):
            start = _step(index, first, inner, count, EDGE, STEP)
            scores, _ = _scores(query, _load(k, head // group, start, K), scale, softcap)
            if bias is not None:
                scores += _bias(bias, start + tl.arange(0, STEP), K)[None, :]
            if EDGE:
                scores = _hide(scores, start + tl.arange(0, STEP), starts, stops)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            result = tl.dot(
                weights.to(query.dtype), _load(v, head // group, start, K), result * decay[:, None]
            )
    divisor = tl.where(total == 0, 1.0, total)
    _store(out, at, Q, result / divisor[:, None])
    sums = tl.where(total == 0, float("-inf"), (peak + tl.log2(divisor)) / LOG2_E)
    tl.store(lse + _head_start(head, tl.num_programs(1), Q) + queries, sums, queries < Q)


@triton.jit(do_not_specialize=["Q", "K", "group"])
def queries_kernel(
    q: tl.tensor, out: tl.tensor, for_out: tl.tensor, for_q: tl.tensor, k: tl.tensor, v: tl.tensor,
    spans: tl.tensor, bias: tl.tensor, lse: tl.tensor, shift: tl.tensor,
    Q: int, K: int, group: int, scale: float, softcap: float | None, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of q. A score's is weight × (for_out · value + shift), with shift = for_lse - for_out · out."""
    at, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK, tl.program_id(1)
    queries, query, gradient = (
        at + tl.arange(0, BLOCK),
        _load(q, head, at, Q),
        _load(for_out, head, at, Q),
    )
    places = _head_start(head, tl.num_programs(1), Q) + queries
    sums, shifts = (
        tl.load(lse + places, queries < Q, float("inf")),
        tl.load(shift + places, queries < Q, 0.0),
    )
    shifts -= tl.sum(gradient.to(tl.float32) * _load(out, head, at, Q).to(tl.float32), 1)
    tl.debug_barrier()  # several threads read each entry
    tl.store(shift + places, shifts, queries < Q)
    starts, stops, first, inner, count, edges = _plan(spans, queries, Q, STEP)
    result = tl.zeros(query.shape, tl.float32)
    for EDGE in tl.static_range(2):
        for index in range(edges if EDGE else count):
            start = _step(index, first, inner, count, EDGE, STEP)
            key, value = _load(k, head // group, start, K), _load(v, head // group, start, K)
            scores, slope = _scores(query, key, scale, softcap)
            if bias is not None:
                scores += _bias(bias, start + tl.arange(0, STEP), K)[None, :]
            if EDGE:
                scores = _hide(scores, start + tl.arange(0, STEP), starts, stops)
            for_scores = (
                tl.exp2(scores - sums[:, None])
                * (tl.dot(gradient, value.T) + shifts[:, None])
                * slope
            )
            result = tl.dot(for_scores.to(key.dtype), key, result)
    _store(for_q, at, Q, result * scale)


@triton.jit(do_not_specialize=["K", "Q", "group"])
def keys_kernel(
    k: tl.tensor, v: tl.tensor, for_k: tl.tensor, for_v: tl.tensor, q: tl.tensor, for_out: tl.tensor,
    spans: tl.tensor, bias: tl.tensor, lse: tl.tensor, shift: tl.tensor,
    K: int, Q: int, group: int, scale: float, softcap: float | None, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of k and v, over the queries of the whole group. Nothing is added atomically, so runs repeat."""
    at, kv = tl.program_id(0) * BLOCK, tl.program_id(1)
    keys, key, value = at + tl.arange(0, BLOCK), _load(k, kv, at, K), _load(v, kv, at, K)
    if bias is not None:
        biases = _bias(bias, keys, K)
    starts, stops, first, inner, count, edges = _plan(spans, keys, K, STEP)
    for_key, for_value = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    for EDGE in tl.static_range(2):
        for index in range((edges if EDGE else count) * group):
            start, head = (
                _step(index // group, first, inner, count, EDGE, STEP),
                kv * group + index % group,
            )
            queries = start + tl.arange(0, STEP)
            query = _load(q, head, start, Q)
            gradient = _load(for_out, head, start, Q)
            places = _head_start(head, tl.num_programs(1) * group, Q) + queries
            sums, shifts = (
                tl.load(lse + places, queries < Q, 0.0),
                tl.load(shift + places, queries < Q, 0.0),
            )
            scores, slope = _scores(key, query, scale, softcap)
            if bias is not None:
                scores += biases[:, None]
            if EDGE:
                scores = _hide(scores, queries, starts, stops)
            weights = tl.exp2(scores - sums[None, :])
            for_scores = weights * (tl.dot(value, gradient.T) + shifts[None, :]) * slope
            for_value = tl.dot(weights.to(key.dtype), gradient, for_value)
            for_key = tl.dot(for_scores.to(key.dtype), query, for_key)
    _store(for_k, at, K, for_key * scale)
    _store(for_v, at, K, for_value)
