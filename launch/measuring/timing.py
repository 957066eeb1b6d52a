"""Clocks, and the hardware rates from which floors are worked out."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ...hf.compat import CACHE
from ...inference.sharded_cache import ShardedCache
from ...kernels.cpu import linear
from ...parallel.communication.mesh import Mesh

DECODE_STEPS = 16


def timed(work: Callable[[], object], mesh: Mesh) -> float:
    """Seconds for one call, which all ranks start together."""
    wait = torch.cuda.synchronize if mesh.device.type == "cuda" else lambda: None
    wait()
    mesh.world.all_reduce(torch.zeros(1))
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def repeat(work: Callable[[], object], mesh: Mesh, repeats: int) -> list[float]:
    work()  # warm up
    return [timed(work, mesh) for _ in range(repeats)]


def copy_bandwidth(mesh: Mesh) -> float:
    """Bytes read and written a second by one rank while all copy, on buffers far larger than any cache."""
    source = torch.ones(2**30 if mesh.device.type == "cuda" else 2**27, device=mesh.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / statistics.median(repeat(lambda: target.copy_(source), mesh, 7))


@torch.no_grad()
def matmul_rate(mesh: Mesh, dtype: torch.dtype) -> float:
    """FLOPs a second on one rank while all multiply."""
    size = 8192 if mesh.device.type == "cuda" else 1536
    x = torch.randn(size, size, dtype=dtype, device=mesh.device)
    return 2 * size**3 / statistics.median(repeat(lambda: linear(x, x, None), mesh, 7))


class StepClock:
    """A streamer for `generate` that times each decode step but the first two, which capture a graph."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def steps(self) -> list[float]:
        return [after - before for before, after in pairwise(self.times[3:])]


def time_decode(
    model: PreTrainedModel, ids: Tensor, cache: Cache, **options: object
) -> list[float]:
    """Seconds for each of DECODE_STEPS steps through `generate`."""
    clock, count = StepClock(), DECODE_STEPS + 3
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **{CACHE: cache},
        do_sample=False, eos_token_id=[], pad_token_id=0, streamer=clock, **options,
    )  # fmt: skip
    return clock.steps


def filled_cache(
    model: PreTrainedModel, context: int, batch: int, dtype: torch.dtype | None = None
) -> ShardedCache:
    """As after a prompt of `context` tokens, with random K and V in place of a long prefill."""
    cache = ShardedCache(model, context + DECODE_STEPS + 3, batch, dtype)
    for layer in cache.store.layers:
        layer.states.copy_(torch.randn(layer.states.shape[-2:], device=layer.states.device))
        if layer.exponents is not None:
            layer.exponents.zero_()
    cache.store.adopt(batch, context)
    return cache
