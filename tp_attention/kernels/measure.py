"""How far a route's results are from its twin's, and how much faster it is."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from .route import Case, Work

# The difference that rounding explains. A vector that is wrong differs by about 1.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1 / 64}
COARSE_TOLERANCE = 1 / 8  # for bfloat16 and fp8
_ROUNDS = 5
_GPU_CALLS = 4  # in one measurement, since a small kernel is about as long as the timer's tick
_GPU_PAUSE = 10_000_000  # clock cycles, about 5 ms, in which the host queues those calls


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if dtype == torch.float32 and backend.matmul.fp32_precision not in ("ieee", "none"):
        return COARSE_TOLERANCE  # the user lets the twin's products round to TF32 or bfloat16
    return TOLERANCES.get(dtype, COARSE_TOLERANCE)


def difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest distance of any one vector, along the last dimension, from the one expected.

    It is relative to that vector's length, or to a usual length where it is shorter. A NaN is infinitely far.
    """
    largest = 0.0
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape:
            return math.inf
        wide = torch.promote_types(wanted.dtype, torch.float32)
        result = result.to(wide)
        wanted = wanted.to(wide)
        distances = torch.where(result == wanted, 0, result - wanted).norm(dim=-1)
        lengths = wanted.nan_to_num(0, 0, 0).norm(dim=-1)
        usual = lengths.square().mean().sqrt().clamp(min=1e-30)
        relative = distances / lengths.maximum(usual)
        largest = max(largest, float(relative.nan_to_num(math.inf, math.inf).max()))
    return largest


def speedup(case: Case, device: torch.device, with_host: bool) -> float:
    """The twin's time over the route's. They take turns and each one's best counts, so that noise hits neither."""
    seconds = _gpu_seconds if device.type == "cuda" and not with_host else _wall_seconds
    rounds = [(seconds(case.fast, device), seconds(case.twin, device)) for _ in range(_ROUNDS)]
    return min(twin for _, twin in rounds) / min(fast for fast, _ in rounds)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _wall_seconds(work: Work, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def _gpu_seconds(work: Work, device: torch.device) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_GPU_PAUSE)
    start.record()
    for _ in range(_GPU_CALLS):
        work()
    end.record()
    synchronize(device)
    return start.elapsed_time(end) / 1000 / _GPU_CALLS
