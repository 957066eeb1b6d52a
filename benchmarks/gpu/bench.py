"""What all parts of the benchmark share: the device, its measured rates, and the clocks."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers

import tp_attention as tpa
from tp_attention.launch.measuring.timing import copy_bandwidth, matmul_rate, repeat
from tp_attention.launch.shapes import SHAPES

K = 1024  # tokens
TOLERANCE = 0.05
_TOY_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "vocab_size": 99,
    "head_dim": 16,
}


@dataclass
class Row:
    """One result. The names of its fields are the keys of `--json`."""

    work: str
    seconds: float
    floor_seconds: float | None = None  # the least that the hardware allows
    peers: dict[str, float] = field(default_factory=dict)  # each one's seconds


class Bench:
    """The GPU with Llama-3-8B's shape, or for a rehearsal the CPU with a toy shape."""

    def __init__(self, rehearse: bool) -> None:
        self.on_gpu = not rehearse
        shape = SHAPES["llama-3-8b"]
        if rehearse:
            self.mesh = tpa.init(device="cpu")
            self.dtype = torch.float32
            self.shrink = 256  # every length is divided by this
            shape = shape | _TOY_SHAPE
        else:
            self.mesh = tpa.init(device="cuda")
            self.dtype = torch.bfloat16
            self.shrink = 1
        self.device = self.mesh.device
        self.config = transformers.LlamaConfig(**shape)
        self.bytes_per_second = copy_bandwidth(self.mesh)
        self.flops_per_second = matmul_rate(self.mesh, self.dtype)

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def seconds(self, work: Callable[[], object], repeats: int = 20) -> float:
        """Measure the median time of `work`, after one call to warm up."""
        if not self.on_gpu:
            repeats = 1
        return statistics.median(repeat(work, self.mesh, repeats))

    def replayed_seconds(self, works: list[Callable[[], object]]) -> float:
        """Measure the mean time of `works`.

        They all replay from one CUDA graph, so that no contender pays for its launches.
        """
        if self.on_gpu:
            works = works * 8  # so that the graph's own launch does not count

        def run() -> None:
            for work in works:
                work()

        run()
        if not self.on_gpu:
            return self.seconds(run) / len(works)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return self.seconds(graph.replay) / len(works)
