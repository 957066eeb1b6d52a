"""The parts that treat each token by itself."""

import math
from functools import partial

import numpy as np
import torch
from numpy import ndarray

from .. import cpu
from . import Call, empty

_MAX_ROWS_FOR_DOTS = 4
_ONE = np.ones((), np.float32)  # a Python number would be converted at every call


def prepare_norm(x: ndarray, weight: ndarray, epsilon: float, out: ndarray) -> Call:
    """An RMS norm over the last axis. `out` may be `x`."""
    width = x.shape[-1]
    if x.size == width:
        return partial(_norm_one_row, x.reshape(width), weight, epsilon, out.reshape(width))

    # x / sqrt(mean + epsilon) = x × sqrt(width) / sqrt(sum + width × epsilon)
    sums = empty(*x.shape[:-1])
    divisors = sums[..., None]
    offset = np.array(width * epsilon, np.float32)
    root_of_width = np.array(math.sqrt(width), np.float32)

    def norm() -> None:
        np.vecdot(x, x, sums)
        np.add(sums, offset, sums)
        np.sqrt(sums, sums)
        np.divide(root_of_width, sums, sums)
        np.multiply(x, divisors, out)
        np.multiply(out, weight, out)

    return norm


def _norm_one_row(x: ndarray, weight: ndarray, epsilon: float, out: ndarray) -> None:
    factor = (x.dot(x) / len(x) + epsilon) ** -0.5
    np.multiply(x, factor, out)
    np.multiply(out, weight, out)


def prepare_product(x: ndarray, weight: ndarray, out: ndarray) -> Call:
    """`x @ weight.T`."""
    if weight.size < cpu.MIN_WEIGHTS:
        return partial(np.dot, x, weight.T, out)
    if len(x) <= _MAX_ROWS_FOR_DOTS:
        # In this order the weight is read once, as one stream, and is never repacked.
        return partial(np.vecdot, weight[:, None], x, out.T, order="C")
    x_tensor, weight_tensor, out_tensor = map(torch.from_numpy, (x, weight, out))
    return lambda: out_tensor.copy_(cpu.linear(x_tensor, weight_tensor, None))


def prepare_gate(gate_and_up: ndarray, out: ndarray) -> Call:
    """`silu(gate) × up`, for (rows, 2 × width)."""
    gate, up = np.split(gate_and_up, 2, axis=1)

    def apply_gate() -> None:
        np.negative(gate, out)
        np.exp(out, out)
        np.add(out, _ONE, out)
        np.divide(gate, out, out)
        np.multiply(out, up, out)

    return apply_gate


def prepare_rotation(x: ndarray, cos: ndarray, sin: ndarray, scratch: ndarray) -> Call:
    """RoPE in place, on the first channels of x (rows, heads, D).

    `cos` and `sin` are a `Rotation`'s tables. They and `scratch` are (rows, heads, channels).
    """
    halves = (*cos.shape[:2], 2, cos.shape[2] // 2)
    x = x[..., : cos.shape[2]]
    swapped = x.reshape(halves)[:, :, ::-1]
    scratch_in_halves = scratch.reshape(halves)

    def rotate() -> None:
        scratch_in_halves[...] = swapped
        np.multiply(scratch, sin, scratch)
        np.multiply(x, cos, x)
        np.add(x, scratch, x)

    return rotate
