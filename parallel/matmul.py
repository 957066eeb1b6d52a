"""`F.linear`, with a way around MKL for float32 inference on AMD processors, where it runs at about half speed.

The choice is by processor and not by timing, so that the same run always rounds the same way.
"""

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_CPUS = Path("/proc/cpuinfo")
AVOIDS_MKL = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and _CPUS.exists()
    and "AuthenticAMD" in _CPUS.read_text()
)
# numpy's threads are a pool of their own, which would fight torch's for the cores.
USES_NUMPY = AVOIDS_MKL and os.environ.get("OMP_NUM_THREADS") == "1"
_SMALL = 1 << 15  # weights; below this the detour costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (AVOIDS_MKL and is_plain_inference(x) and weight.dtype is torch.float32 and weight.numel() >= _SMALL):
        return F.linear(x, weight, bias)
    if USES_NUMPY and x.numel() == x.shape[-1]:
        # One dot product a row reads the weights as a single stream, which is faster than a matrix-vector product.
        y = torch.from_numpy(np.vecdot(x.contiguous().numpy()[..., None, :], weight.numpy()))
        return y if bias is None else y.add_(bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_plain_inference(x: Tensor) -> bool:
    """Whether nothing records, traces or recasts what happens to `x` on the CPU, in float32."""
    watched = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
    return not watched and x.is_cpu and x.dtype is torch.float32 and type(x) is Tensor
