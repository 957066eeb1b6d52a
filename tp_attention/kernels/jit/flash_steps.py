"""What the flash kernels share: the walk over the other side's tokens, and the scores of a step.

A program owns a block of tokens, each of which sees one span of the other side. An inner step lies
within all those spans, so it needs no mask. An edge step lies within only some of them:

    the other side    | skipped | edge | edge | inner | inner | edge | skipped |
    first token sees              [------------------------------)
    last token sees                      [--------------------------)
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # the kernels work in base 2


class Steps(NamedTuple):
    """The steps that a program takes, numbered from the start of the row."""

    first: tl.tensor
    first_inner: tl.tensor
    inner_count: tl.tensor
    edge_count: tl.tensor  # before and after the inner ones together


@triton.jit
def load_spans(spans: tl.tensor, tokens: tl.tensor, length: int) -> tuple:
    """Read the starts and stops of `tokens` from `spans`, (2, B, length).

    Tokens beyond the row's end take the span of its last one, so that they add no step.
    """
    pointers = spans + tl.program_id(2).to(tl.int64) * length + tl.minimum(tokens, length - 1)
    starts = tl.load(pointers)
    stops = tl.load(pointers + tl.num_programs(2).to(tl.int64) * length)
    return starts, stops


@triton.jit
def plan_steps(starts: tl.tensor, stops: tl.tensor, STEP: tl.constexpr) -> Steps:
    """Find the steps of `STEP` tokens that cover the spans."""
    first = tl.min(starts) // STEP
    first_inner = tl.cdiv(tl.max(starts), STEP)
    inner_count = tl.maximum(tl.min(stops) // STEP - first_inner, 0)
    count = tl.cdiv(tl.max(stops), STEP) - first
    edge_count = tl.maximum(count - inner_count, 0)
    return Steps(first, first_inner, inner_count, edge_count)


@triton.jit
def step_start(steps: Steps, index: int, IS_EDGE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Return the first token of the edge step or inner step with that index."""
    if IS_EDGE:
        step = steps.first + index
        step += tl.where(step >= steps.first_inner, steps.inner_count, 0)  # skip the inner ones
    else:
        step = steps.first_inner + index
    return step * STEP


@triton.jit
def score_tile(rows: tl.tensor, columns: tl.tensor, scale: float, softcap: float | None) -> tuple:
    """Score each vector of `rows` against each of `columns`, in base 2.

    The second result is the softcap's slope at each score, which backward needs.
    """
    scores = tl.dot(rows, columns.T)
    slope = 1.0
    if softcap is not None:
        # tanh(x) = 1 - 2 / (exp(2x) + 1), where x is the scaled score over the softcap.
        exp_2x = tl.exp2(scores * (2 * LOG2_E / softcap * scale))
        tanh = 1 - tl.fdiv(2.0, exp_2x + 1)
        scores = tanh * (softcap * LOG2_E)
        slope = 1 - tanh * tanh
    else:
        scores *= scale * LOG2_E
    return scores, slope


@triton.jit
def mask_outside_spans(
    scores: tl.tensor,
    columns: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
) -> tl.tensor:
    """Set each row's scores to -inf at the tokens `columns` that lie outside the row's span."""
    is_seen = (columns[None, :] >= starts[:, None]) & (columns[None, :] < stops[:, None])
    return tl.where(is_seen, scores, float("-inf"))


@triton.jit
def load_bias(bias: tl.tensor, keys: tl.tensor, k_len: int) -> tl.tensor:
    """Read the bias of `keys` from this program's row of `bias`, (B, K)."""
    pointers = bias + tl.program_id(2).to(tl.int64) * k_len + keys
    return tl.load(pointers, mask=keys < k_len, other=0.0)


@triton.jit
def head_offset(head: int, heads: int, q_len: int) -> tl.tensor:
    """Return where a head of this program's row begins in a contiguous (B, H, Q)."""
    return (tl.program_id(2).to(tl.int64) * heads + head) * q_len
