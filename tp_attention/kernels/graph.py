"""Capture and replay of one CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from .route import Case, Route, Scratch


class CaptureError(RuntimeError):
    """The work runs, but not as a graph."""


def is_available(device: torch.device) -> bool:
    return device.type == "cuda"


class Graph:
    """Runs `work` once for real, which compiles its kernels and starts its communicators, and then records it.

    It shares its memory with a `sibling`: no two replay at once, and a result is copied before the next does.
    """

    def __init__(self, work: Callable[[], Tensor], sibling: "Graph | None" = None) -> None:
        self._graph, self._done = torch.cuda.CUDAGraph(), torch.cuda.Event()
        self._memory: tuple = (
            sibling._memory if sibling else (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        )
        stream = self._memory[1]
        stream.wait_stream(torch.cuda.current_stream())
        # Casts that autocast cached would be freed under the graph.
        autocast = torch.autocast(
            "cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        with (
            torch.cuda.stream(stream),
            autocast,
        ):  # unlike `torch.cuda.graph`, this restores the stream on any error
            self._expected = work()
            torch.cuda.synchronize()
            self._out = self._record(work)

    def replay(self) -> Tensor:
        """A copy of the result. Nothing waits for it."""
        self._graph.replay()
        self._done.record()
        return self._out.clone()

    def take_expected(self) -> Tensor:
        """What the work gave without the graph. It can be taken once, so that a graph does not hold it for ever."""
        expected = self._expected
        del self._expected
        return expected

    def is_done(self) -> bool:
        return self._done.query()

    def reset(self) -> None:
        self._graph.reset()

    def _record(self, work: Callable[[], Tensor]) -> Tensor:
        pool, collects = self._memory[0], gc.isenabled()
        gc.disable()  # freeing another graph meanwhile would spoil this one
        try:
            # The random generator makes tensors here that all graphs write to, in whichever mode they run.
            with torch.inference_mode(False):
                self._graph.capture_begin(
                    pool, capture_error_mode="thread_local"
                )  # NCCL's watchdog calls CUDA too
            try:
                return work()
            finally:
                self._graph.capture_end()
        except Exception as error:  # the work has just run, so the capture is the cause
            _leave_capture(pool)
            raise CaptureError(
                str(error.__context__ or error).strip().partition("\n")[0]
            ) from error
        finally:
            if collects:
                gc.enable()


@dataclass(frozen=True)
class GraphRoute(Route):
    name = "the CUDA graph"
    spares_the_host = True

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Many small kernels, as in a decode step, whose input changes after the capture."""
        x = scratch.normal(4, 64)
        weights = scratch.normal(32, 64, 64).mul_(0.1)

        def work() -> Tensor:
            hidden = x
            for weight in weights:
                hidden = x + (hidden @ weight).tanh()
            return hidden

        recording = Graph(work)
        x.copy_(scratch.normal(4, 64))
        yield Case(lambda: [recording.replay()], lambda: [work()])


def _leave_capture(pool: tuple[int, int]) -> None:
    """If `capture_end` raises, the allocator and the random generator may still take themselves for capturing."""
    index = torch.cuda.current_device()
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(index, pool)
    generator = torch.cuda.default_generators[index]
    generator.graphsafe_set_state(generator.clone_state())
