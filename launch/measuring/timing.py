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
_UNTIMED_TOKENS = 3  # one comes from the prefill, and the next two steps capture a graph

# For the hardware's rates.
_REPEATS = 7
_COPIED_ELEMENTS = {"cpu": 2**27, "cuda": 2**30}  # far more than any cache holds
_MATRIX_SIZE = {"cpu": 1536, "cuda": 8192}


def timed(work: Callable[[], object], mesh: Mesh) -> float:
    """Return the seconds for one call, which all ranks start together."""
    _wait_for_device(mesh)
    mesh.world.all_reduce(torch.zeros(1))
    start = time.perf_counter()
    work()
    _wait_for_device(mesh)
    return time.perf_counter() - start


def _wait_for_device(mesh: Mesh) -> None:
    if mesh.device.type == "cuda":
        torch.cuda.synchronize()


def repeat(work: Callable[[], object], mesh: Mesh, repeats: int) -> list[float]:
    """Return the seconds for each of `repeats` calls, after one that warms up."""
    work()
    return [timed(work, mesh) for _ in range(repeats)]


def copy_bandwidth(mesh: Mesh) -> float:
    """Measure the bytes that one rank reads and writes in a second, while all ranks copy."""
    source = torch.ones(_COPIED_ELEMENTS[mesh.device.type], device=mesh.device)
    target = torch.empty_like(source)
    seconds = repeat(lambda: target.copy_(source), mesh, _REPEATS)
    return 2 * source.nbytes / statistics.median(seconds)


@torch.no_grad()
def matmul_rate(mesh: Mesh, dtype: torch.dtype) -> float:
    """Measure one rank's FLOPs in a second, while all ranks multiply."""
    size = _MATRIX_SIZE[mesh.device.type]
    x = torch.randn(size, size, dtype=dtype, device=mesh.device)
    seconds = repeat(lambda: linear(x, x, None), mesh, _REPEATS)
    return 2 * size**3 / statistics.median(seconds)


class StepClock:
    """A streamer for `generate` that notes when the prompt and each new token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def steps(self) -> list[float]:
        """The seconds of each decode step, once the steps are steady."""
        return [after - before for before, after in pairwise(self.times[_UNTIMED_TOKENS:])]


def time_decode(
    model: PreTrainedModel, ids: Tensor, cache: Cache, **options: object
) -> list[float]:
    """Return the seconds for each of DECODE_STEPS steps through `generate`."""
    clock = StepClock()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=DECODE_STEPS + _UNTIMED_TOKENS,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        streamer=clock,
        **{CACHE: cache},
        **options,
    )
    return clock.steps


def filled_cache(
    model: PreTrainedModel, context: int, batch: int, dtype: torch.dtype | None = None
) -> ShardedCache:
    """Make a cache as after `context` tokens, with random K and V in place of a long prefill."""
    cache = ShardedCache(model, context + DECODE_STEPS + _UNTIMED_TOKENS, batch, dtype)
    for layer in cache.store.layers:
        layer.states.copy_(torch.randn(layer.states.shape[-2:], device=layer.states.device))
        if layer.exponents is not None:
            layer.exponents.zero_()
    cache.store.adopt(batch, context)
    return cache
