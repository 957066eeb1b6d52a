"""Capture and replay of one CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from .route import Case, Route, Scratch
from .torch_internals import stop_allocating_to_pool


class CaptureError(RuntimeError):
    """The work runs, but not as a graph."""


def is_available(device: torch.device) -> bool:
    return device.type == "cuda"


class Graph:
    """A recording of some work's kernels, which can be replayed without running its Python.

    Args:
        work: It is run once for real, which compiles its kernels and starts its communicators, and
            is then recorded.
        sibling: A graph to share memory with. No two siblings may replay at once, and a result is
            copied before the next one replays.

    Raises:
        CaptureError: If the work cannot be recorded.
    """

    def __init__(self, work: Callable[[], Tensor], sibling: "Graph | None" = None) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._done = torch.cuda.Event()
        if sibling is None:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream()
        else:
            self._pool = sibling._pool
            self._stream = sibling._stream

        self._stream.wait_stream(torch.cuda.current_stream())
        # Casts that autocast cached would be freed under the graph.
        uncached_autocast = torch.autocast(
            "cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        # Unlike `torch.cuda.graph`, this restores the current stream on any error.
        with torch.cuda.stream(self._stream), uncached_autocast:
            self._expected = work()
            torch.cuda.synchronize()
            with _without_garbage_collection():
                self._out = self._record(work)

    def replay(self) -> Tensor:
        """Queue the recorded kernels, and return a copy of their result. Nothing waits for it."""
        self._graph.replay()
        self._done.record()
        return self._out.clone()

    def take_expected(self) -> Tensor:
        """Return what the work gave without the graph.

        It can be taken only once, so that the graph does not hold it for ever.
        """
        expected = self._expected
        del self._expected
        return expected

    def is_done(self) -> bool:
        """Whether the latest replay has ended."""
        return self._done.query()

    def reset(self) -> None:
        """Free the recording, after which the graph cannot be replayed."""
        self._graph.reset()

    def _record(self, work: Callable[[], Tensor]) -> Tensor:
        try:
            # The random generator makes tensors here that all graphs write to, in whichever mode
            # they run. Only this thread's calls are checked, since NCCL's watchdog calls CUDA too.
            with torch.inference_mode(False):
                self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                self._graph.capture_end()
        except Exception as error:  # the work has just run, so the capture is the cause
            _leave_capture(self._pool)
            first_error = error.__context__ or error
            first_line, _, _ = str(first_error).strip().partition("\n")
            raise CaptureError(first_line) from error


@dataclass(frozen=True)
class GraphRoute(Route):
    """Replaying any work from a graph, whose twin is to run the work itself."""

    name = "the CUDA graph"
    spares_the_host = True

    def cases(self, scratch: Scratch) -> Iterator[Case]:
        """Yield many small kernels, as in a decode step, whose input changes after the capture."""
        x = scratch.normal(4, 64)
        weights = scratch.normal(32, 64, 64).mul_(0.1)

        def work() -> Tensor:
            hidden = x
            for weight in weights:
                hidden = x + (hidden @ weight).tanh()
            return hidden

        recording = Graph(work)
        x.copy_(scratch.normal(4, 64))
        yield Case(fast=lambda: [recording.replay()], twin=lambda: [work()])


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep Python from freeing another graph during a capture, which would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _leave_capture(pool: tuple[int, int]) -> None:
    """Clean up after a failed capture.

    If `capture_end` raises, the allocator and the random generator may still take themselves for
    capturing.
    """
    device_index = torch.cuda.current_device()
    stop_allocating_to_pool(device_index, pool)
    generator = torch.cuda.default_generators[device_index]
    generator.graphsafe_set_state(generator.clone_state())
