"""How far a route's results are from its twin's, and how much faster it is."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from .route import Case, Work
from .torch_internals import pause_gpu

# The difference that rounding explains. A vector that is wrong differs by about 1.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1 / 64}
COARSE_TOLERANCE = 1 / 8  # for bfloat16 and fp8
_ROUNDS = 5
_GPU_CALLS = 4  # in one measurement, since a small kernel is about as long as the timer's tick
_GPU_PAUSE = 10_000_000  # clock cycles, about 5 ms, in which the host queues those calls


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Return the largest `difference` that rounding in `dtype` explains."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if dtype == torch.float32 and backend.matmul.fp32_precision not in ("ieee", "none"):
        return COARSE_TOLERANCE  # the user lets the twin's products round to TF32 or bfloat16
    return TOLERANCES.get(dtype, COARSE_TOLERANCE)


def difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Find the largest distance of any vector, along the last dimension, from the one expected.

    A distance is relative to the expected vector's length, or to a usual length where that vector
    is shorter. A NaN is infinitely far, and so is a tensor of another shape.
    """
    largest = 0.0
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape:
            return math.inf
        largest = max(largest, _largest_distance(result, wanted))
    return largest


def speedup(case: Case, device: torch.device, with_host: bool) -> float:
    """Measure the twin's time over the route's. On a GPU, `with_host` counts the launches too.

    The two take turns and each one's best time counts, so that noise hits neither.
    """
    is_gpu_alone = device.type == "cuda" and not with_host
    seconds = _gpu_seconds if is_gpu_alone else _wall_seconds
    fast_times = []
    twin_times = []
    for _ in range(_ROUNDS):
        fast_times.append(seconds(case.fast, device))
        twin_times.append(seconds(case.twin, device))
    return min(twin_times) / min(fast_times)


def synchronize(device: torch.device) -> None:
    """Wait for the work that the device has queued, if it is a GPU."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _largest_distance(result: Tensor, wanted: Tensor) -> float:
    dtype = torch.promote_types(wanted.dtype, torch.float32)
    result = result.to(dtype)
    wanted = wanted.to(dtype)
    errors = torch.where(result == wanted, 0, result - wanted)  # equal infinities are no error
    lengths = wanted.nan_to_num(nan=0, posinf=0, neginf=0).norm(dim=-1)
    usual_length = lengths.square().mean().sqrt().clamp(min=1e-30)
    distances = errors.norm(dim=-1) / lengths.maximum(usual_length)
    return float(distances.nan_to_num(nan=math.inf, posinf=math.inf).max())


def _wall_seconds(work: Work, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def _gpu_seconds(work: Work, device: torch.device) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    pause_gpu(_GPU_PAUSE)
    start.record()
    for _ in range(_GPU_CALLS):
        work()
    end.record()
    synchronize(device)
    milliseconds = start.elapsed_time(end)
    return milliseconds / 1000 / _GPU_CALLS
