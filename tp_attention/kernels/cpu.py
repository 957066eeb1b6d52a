"""The fast routes of a model's modules, for float32 inference on the CPU.

On AMD processors MKL runs at about half speed, and most of these routes go around it. Each rounds
differently from the plain call that it replaces. So the choice is made here, once, by processor,
and the same run always rounds the same way. The route that calls a private op must also pass its
trial.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import trial
from .arrays import has_one_thread
from .arrays.attention import MAX_QUERIES_FOR_BLOCKS
from .route import Case, Route, Scratch
from .torch_internals import onednn_linear

_CPU_INFO = Path("/proc/cpuinfo")
AVOIDS_MKL = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
USES_NUMPY = AVOIDS_MKL and has_one_thread()
# Without AVX-512 oneDNN is no faster than MKL.
USES_ONEDNN = AVOIDS_MKL and torch.backends.cpu.get_cpu_capability() == "AVX512"

MIN_WEIGHTS = 1 << 15  # below this, going around MKL costs more than it saves
_MIN_KEYS_FOR_NUMPY = 1024


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` on any device, and around MKL where that is faster."""
    goes_around_mkl = (
        AVOIDS_MKL
        and _is_plain_inference(x)
        and weight.dtype is torch.float32
        and weight.numel() >= MIN_WEIGHTS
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


def suits_numpy_attention(q: Tensor, k: Tensor) -> bool:
    """Whether `attend_to_all` may take these queries and keys, and is faster than SDPA."""
    return (
        USES_NUMPY
        and _is_plain_inference(q)
        and q.shape[2] <= MAX_QUERIES_FOR_BLOCKS
        and k.shape[2] >= _MIN_KEYS_FOR_NUMPY
    )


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
