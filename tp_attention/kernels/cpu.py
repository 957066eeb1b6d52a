"""Every fast route for float32 inference on the CPU. Each rounds differently from the plain call that it replaces.

On AMD processors MKL runs at about half speed, and most of these go around it. The choice is made here, once, by
processor, so that the same run always rounds the same way. The one that calls a private op must also pass its trial.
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

_CPUS = Path("/proc/cpuinfo")
AVOIDS_MKL = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and _CPUS.exists()
    and "AuthenticAMD" in _CPUS.read_text()
)
# numpy's threads are a pool of their own, which would fight torch's for the cores.
USES_NUMPY = AVOIDS_MKL and os.environ.get("OMP_NUM_THREADS") == "1"
# Without AVX-512 oneDNN is no faster than MKL, and OpenBLAS has no kernels for small matrices.
USES_ONEDNN = AVOIDS_MKL and torch.backends.cpu.get_cpu_capability() == "AVX512"
USES_BLOCKS = USES_NUMPY and USES_ONEDNN
_SMALL = 1 << 15  # weights; below this the detour costs more than it saves
_BLOCK = 64  # keys


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on any device."""
    if not (
        AVOIDS_MKL
        and _is_plain_inference(x)
        and weight.dtype is torch.float32
        and weight.numel() >= _SMALL
    ):
        return F.linear(x, weight, bias)
    if USES_NUMPY and x.numel() == x.shape[-1]:
        # One dot product a row reads the weights as a single stream, which is faster than a matrix-vector product.
        y = torch.from_numpy(np.vecdot(x.contiguous().numpy()[..., None, :], weight.numpy()))
        return y if bias is None else y.add_(bias)
    if USES_ONEDNN and trial.admits(OneDnnRoute(x.device, x.dtype, bias is not None)):
        return _by_onednn(x, weight, bias)
    return F.linear(x, weight, bias)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@dataclass(frozen=True)
class OneDnnRoute(Route):
    name = "oneDNN's product"

    bias: bool

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        x = scratch.normal(1, scratch.tokens, 520)
        weight = scratch.normal(1030, 520)
        bias = scratch.normal(1030) if self.bias else None
        yield Case(lambda: [_by_onednn(x, weight, bias)], lambda: [F.linear(x, weight, bias)])


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`F.rms_norm`, on any device. On the CPU that is many calls, which for one token cost more than the maths."""
    if x.numel() != weight.numel() or not _is_plain_inference(x):
        return F.rms_norm(x, weight.shape, weight, epsilon)
    length = float(torch.linalg.vector_norm(x))
    return (x * weight).mul_((length**2 / x.numel() + epsilon) ** -0.5)


def suits_blocks(q: Tensor, k: Tensor) -> bool:
    return USES_BLOCKS and _is_plain_inference(q) and q.shape[2] <= 8 and k.shape[2] >= 8 * _BLOCK


def attend_by_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A few scaled queries on many keys. OpenBLAS multiplies small matrices in place; MKL would repack K and V."""
    queries, keys, values = q.numpy(), k.numpy(), v.numpy()
    whole = keys.shape[2] // _BLOCK * _BLOCK

    def blocks(x: np.ndarray) -> np.ndarray:
        """(B, H, keys, n) -> a view of (B, H, blocks, _BLOCK, n)."""
        return x[:, :, :whole].reshape(*x.shape[:2], whole // _BLOCK, _BLOCK, x.shape[3])

    scores = np.empty((*q.shape[:3], keys.shape[2]), np.float32)
    np.matmul(queries[:, :, None], blocks(keys).mT, out=blocks(scores.mT).mT)
    np.matmul(queries, keys[:, :, whole:].mT, out=scores[..., whole:])
    weights = torch.from_numpy(scores).softmax(-1).numpy()
    out = (blocks(weights.mT).mT @ blocks(values)).sum(2) + weights[..., whole:] @ values[
        :, :, whole:
    ]
    return torch.from_numpy(out)


def _is_plain_inference(x: Tensor) -> bool:
    """Whether nothing records, traces or recasts what happens to `x` on the CPU, in float32, and the routes are on."""
    watched = (
        torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
    )
    return (
        not watched
        and x.is_cpu
        and x.dtype is torch.float32
        and type(x) is Tensor
        and not trial.is_switched_off()
    )
