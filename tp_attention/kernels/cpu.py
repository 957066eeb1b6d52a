"""Every fast route for float32 inference on the CPU.

On AMD processors MKL runs at about half speed, and most of these routes go around it. Each rounds
differently from the plain call that it replaces. So the choice is made here, once, by processor,
and the same run always rounds the same way. The route that calls a private op must also pass its
trial.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import trial
from .route import Case, Route, Scratch
from .torch_internals import onednn_linear

_CPU_INFO = Path("/proc/cpuinfo")
AVOIDS_MKL = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
# numpy's threads are a pool of their own, which would fight torch's for the cores.
USES_NUMPY = AVOIDS_MKL and os.environ.get("OMP_NUM_THREADS") == "1"
# Without AVX-512 oneDNN is no faster than MKL, and OpenBLAS has no kernels for small matrices.
USES_ONEDNN = AVOIDS_MKL and torch.backends.cpu.get_cpu_capability() == "AVX512"
USES_BLOCKS = USES_NUMPY and USES_ONEDNN

_MIN_WEIGHTS = 1 << 15  # below this, going around MKL costs more than it saves
_BLOCK_KEYS = 64
_MAX_QUERIES_FOR_BLOCKS = 8
_MIN_KEYS_FOR_BLOCKS = 8 * _BLOCK_KEYS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` on any device, and around MKL where that is faster."""
    goes_around_mkl = (
        AVOIDS_MKL
        and _is_plain_inference(x)
        and weight.dtype is torch.float32
        and weight.numel() >= _MIN_WEIGHTS
    )
    if not goes_around_mkl:
        return F.linear(x, weight, bias)

    is_one_token = x.numel() == x.shape[-1]
    if USES_NUMPY and is_one_token:
        # One dot product a row reads the weights as a single stream, which is faster than a
        # matrix-vector product.
        vector = x.contiguous().numpy()[..., None, :]
        out = torch.from_numpy(np.vecdot(vector, weight.numpy()))
        if bias is not None:
            out.add_(bias)
        return out
    if USES_ONEDNN and trial.passes(OneDnnRoute(x.device, x.dtype, bias is not None)):
        return onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)


@dataclass(frozen=True)
class OneDnnRoute(Route):
    """`F.linear` by oneDNN's private op, with or without a bias."""

    name = "oneDNN's product"

    bias: bool

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        in_features = 520
        out_features = 1030
        x = scratch.normal(1, scratch.tokens, in_features)
        weight = scratch.normal(out_features, in_features)
        bias = scratch.normal(out_features) if self.bias else None
        yield Case(
            fast=lambda: [onednn_linear(x, weight, bias)],
            twin=lambda: [F.linear(x, weight, bias)],
        )


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Compute `F.rms_norm` on any device.

    On the CPU that function makes many calls, which for one token cost more than the maths.
    """
    is_one_token = x.numel() == weight.numel()
    if not (is_one_token and _is_plain_inference(x)):
        return F.rms_norm(x, weight.shape, weight, epsilon)
    mean_square = float(torch.linalg.vector_norm(x)) ** 2 / x.numel()
    return (x * weight).mul_((mean_square + epsilon) ** -0.5)


def suits_blocks(q: Tensor, k: Tensor) -> bool:
    """Whether `attend_by_blocks` may take these queries and keys, and is faster than SDPA."""
    return (
        USES_BLOCKS
        and _is_plain_inference(q)
        and q.shape[2] <= _MAX_QUERIES_FOR_BLOCKS
        and k.shape[2] >= _MIN_KEYS_FOR_BLOCKS
    )


def attend_by_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend a few scaled queries, (B, H, Q, D), over many keys, (B, H, K, D), without a mask.

    The keys are taken in blocks because OpenBLAS multiplies small matrices in place, where MKL
    would repack K and V. The tail is the keys after the last whole block.
    """
    queries = q.numpy()
    keys = k.numpy()
    values = v.numpy()
    k_len = keys.shape[2]
    block_count = k_len // _BLOCK_KEYS
    tail_start = block_count * _BLOCK_KEYS

    def in_blocks(x: np.ndarray) -> np.ndarray:
        """View (B, H, K, n) without its tail as (B, H, blocks, _BLOCK_KEYS, n)."""
        batch, heads, _, width = x.shape
        return x[:, :, :tail_start].reshape(batch, heads, block_count, _BLOCK_KEYS, width)

    scores = np.empty((*q.shape[:3], k_len), np.float32)  # (B, H, Q, K)
    block_scores = in_blocks(scores.mT).mT  # a view, (B, H, blocks, Q, _BLOCK_KEYS)
    np.matmul(queries[:, :, None], in_blocks(keys).mT, out=block_scores)
    np.matmul(queries, keys[:, :, tail_start:].mT, out=scores[..., tail_start:])

    weights = torch.from_numpy(scores).softmax(-1).numpy()
    block_outs = in_blocks(weights.mT).mT @ in_blocks(values)  # (B, H, blocks, Q, D)
    tail_out = weights[..., tail_start:] @ values[:, :, tail_start:]
    return torch.from_numpy(block_outs.sum(2) + tail_out)


def _is_plain_inference(x: Tensor) -> bool:
    """Whether the routes are on, and `x` is a plain float32 tensor on the CPU that nothing watches.

    Autograd, the compiler and autocast would all miss what numpy does.
    """
    is_watched = (
        torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
    )
    return (
        not is_watched
        and x.is_cpu
        and x.dtype is torch.float32
        and type(x) is Tensor
        and not trial.is_switched_off()
    )
