"""The kernel of `RoutedLinear`. Each expert finds its own tokens, so nothing is copied."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import MIN_DOT_SIZE

_BLOCK_OUT = 64
_TILE_BYTES = 1 << 13  # of weights
_MAX_SCANNED = 256  # the pairs that one program looks through
_CROWDED_ROWS = 32


def multiply_routed(
    x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, is_crowded: bool
) -> Tensor:
    """Return (pairs, out). `is_crowded` says that an expert usually has more than a few pairs."""
    experts, out_features, in_features = weight.shape
    expert_stride, out_stride, in_stride = weight.stride()
    pairs = chosen.numel()
    out = torch.empty(pairs, out_features, dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_features, _BLOCK_OUT), experts, triton.cdiv(pairs, _MAX_SCANNED))
    routed_kernel[grid](
        x=x.contiguous(),
        weight=weight,
        bias=None if bias is None else bias.contiguous(),
        chosen=chosen.contiguous(),
        out=out,
        pairs=pairs,
        pairs_in_row=pairs // len(x),
        out_features=out_features,
        expert_stride=expert_stride,
        out_stride=out_stride,
        in_stride=in_stride,
        IN_FEATURES=in_features,
        BLOCK_SCANNED=_MAX_SCANNED,
        BLOCK_ROWS=_CROWDED_ROWS if is_crowded else MIN_DOT_SIZE,
        BLOCK_OUT=_BLOCK_OUT,
        BLOCK_IN=_TILE_BYTES // (_BLOCK_OUT * weight.itemsize),
        num_warps=4,
        num_stages=4,
    )
    return out


@triton.jit(do_not_specialize=["pairs", "pairs_in_row"])
def routed_kernel(
    x: tl.tensor,  # (pairs / pairs_in_row, IN_FEATURES)
    weight: tl.tensor,  # (experts, out_features, IN_FEATURES)
    bias: tl.tensor,  # (experts, out_features), or None
    chosen: tl.tensor,  # (pairs,), the expert of each
    out: tl.tensor,  # (pairs, out_features)
    pairs: int,
    pairs_in_row: int,
    out_features: int,
    expert_stride: int,
    out_stride: int,
    in_stride: int,
    IN_FEATURES: tl.constexpr,
    BLOCK_SCANNED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    """Write each pair's row of `out`.

    The grid is (blocks of outputs, experts, blocks of pairs). One program finds its expert's pairs
    in its block, and computes `BLOCK_OUT` outputs for `BLOCK_ROWS` of them at a time. If there are
    none, it reads no weight.
    """
    outputs = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    is_output = outputs[None, :] < out_features
    expert = tl.program_id(1).to(tl.int64)
    weight_rows = weight + expert * expert_stride + outputs[None, :] * out_stride

    scanned = tl.program_id(2) * BLOCK_SCANNED + tl.arange(0, BLOCK_SCANNED)
    is_own = (tl.load(chosen + scanned, mask=scanned < pairs, other=-1) == expert).to(tl.int32)
    own_so_far = tl.cumsum(is_own, 0)
    count = tl.sum(is_own)

    for first in range(0, count, BLOCK_ROWS):
        # The nth of the expert's pairs stands after all those that have seen at most n so far.
        numbers = first + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets = tl.sum((own_so_far[None, :] <= numbers).to(tl.int32), 1)[:, None]
        own_pairs = (tl.program_id(2) * BLOCK_SCANNED + offsets).to(tl.int64)  # (BLOCK_ROWS, 1)
        is_pair = numbers < count
        x_rows = x + own_pairs // pairs_in_row * IN_FEATURES

        result = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
        for first_column in range(0, IN_FEATURES, BLOCK_IN):
            columns = first_column + tl.arange(0, BLOCK_IN)
            is_column = columns < IN_FEATURES
            inputs = tl.load(x_rows + columns[None, :], is_pair & is_column[None, :], other=0.0)
            pointers = weight_rows + columns[:, None] * in_stride  # (BLOCK_IN, BLOCK_OUT)
            tile = tl.load(pointers, mask=is_column[:, None] & is_output, other=0.0)
            result = tl.dot(inputs, tile, acc=result, input_precision="ieee")
        if bias is not None:
            biases = bias + expert * out_features + outputs[None, :]
            result += tl.load(biases, mask=is_output, other=0.0).to(tl.float32)
        targets = out + own_pairs * out_features + outputs[None, :]
        tl.store(targets, result.to(out.dtype.element_ty), mask=is_pair & is_output)
