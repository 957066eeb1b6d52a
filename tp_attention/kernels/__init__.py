"""Whatever is particular to a device. It takes tensors and numbers only."""

from functools import cache

import torch
from torch import Tensor


def why_no_triton(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """What keeps the Triton kernels from running, if anything does."""
    if device.type != "cuda":
        return "the model is not on a GPU"
    if device.index not in (None, torch.cuda.current_device()):
        return "the model is not on the current GPU; call torch.cuda.set_device"
    if torch.float64 in dtypes:
        return "the decode kernels do not take float64"
    needed = (8, 9) if torch.float8_e4m3fn in dtypes else (8, 0)
    if torch.cuda.get_device_capability(device) < needed:
        return f"the decode kernels need a GPU of compute capability {needed[0]}.{needed[1]}"
    return _why_triton_fails()


def suits_triton(x: Tensor) -> bool:
    """Whether a Triton kernel can read `x`, and nothing traces or transforms the call."""
    if not x.is_cuda or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return type(x) is Tensor and x.numel() > 0 and why_no_triton(x.device, x.dtype) is None


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def is_hopper(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device)[0] == 9


def suits_flash(q: Tensor, dtype: torch.dtype) -> bool:
    """Whether `flash.py` takes these queries in `dtype`. Its tiles are cut to Hopper's shared memory."""
    return suits_triton(q) and is_hopper(q) and dtype.itemsize == 2 and q.shape[3] <= 256 and len(q) < 2**16


def by_token(like: Tensor, size: int) -> Tensor:
    """An empty (B, H, length, size), laid out as a projection reads and writes it."""
    batch, heads, length, _ = like.shape
    return like.new_empty_strided((batch, heads, length, size), (length * heads * size, size, heads * size, 1))


@cache
def _why_triton_fails() -> str | None:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a C module, and many images have no compiler
    except Exception as error:
        return f"Triton does not work here ({error})"
    return None
