"""The trial of numpy's parts, whose BLAS is not PyTorch's and may be wrong or slow by itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..route import Case, Route, Scratch
from .attention import MAX_QUERIES_FOR_BLOCKS, attend_to_all
from .rowwise import prepare_gate, prepare_norm, prepare_product

_EPSILON = 0.5


@dataclass(frozen=True)
class ArraysRoute(Route):
    name = "numpy's decode step"

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        yield _half_an_mlp(scratch, rows=1, width=72)
        yield _half_an_mlp(scratch, rows=3, width=72)
        yield _half_an_mlp(scratch, rows=2, width=520)
        yield _attention(scratch, queries=3)
        yield _attention(scratch, queries=MAX_QUERIES_FOR_BLOCKS)


def _half_an_mlp(scratch: Scratch, rows: int, width: int) -> Case:
    x, normed, out = scratch.normal(3, rows, width)
    gate_and_up = scratch.normal(rows, 2 * width)
    norm_weight = scratch.normal(width)
    weight = scratch.normal(2 * width, width).mul_(width**-0.5)
    calls = [
        prepare_norm(x.numpy(), norm_weight.numpy(), _EPSILON, normed.numpy()),
        prepare_product(normed.numpy(), weight.numpy(), gate_and_up.numpy()),
        prepare_gate(gate_and_up.numpy(), out.numpy()),
    ]

    def fast() -> list[Tensor]:
        for call in calls:
            call()
        return [out]

    def twin() -> list[Tensor]:
        gate, up = F.linear(F.rms_norm(x, [width], norm_weight, _EPSILON), weight).chunk(2, 1)
        return [F.silu(gate) * up]

    return Case(fast, twin)


def _attention(scratch: Scratch, queries: int) -> Case:
    size = 64
    q = scratch.normal(1, 2, queries, size).mul_(size**-0.5)
    k, v = scratch.normal(2, 1, 2, 3 * scratch.tokens, size)
    return Case(
        fast=lambda: [attend_to_all(q, k, v)],
        twin=lambda: [torch.softmax(q @ k.mT, 3) @ v],
    )
