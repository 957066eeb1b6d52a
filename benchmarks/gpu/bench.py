"""The device, its measured rates, and the clocks."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers

import tp_attention as tpa
from tp_attention.launch.measuring.timing import copy_bandwidth, matmul_rate, repeat
from tp_attention.launch.shapes import SHAPES

K, TOLERANCE = 1024, 0.05
Row = tuple[
    str, float, float | None, dict[str, float]
]  # the work, our seconds, the floor's, and each peer's


class Bench:
    def __init__(self, rehearse: bool) -> None:
        self.mesh = tpa.init(device="cpu" if rehearse else "cuda")
        self.on_gpu, self.shrink = not rehearse, 256 if rehearse else 1
        self.like = {
            "device": self.mesh.device,
            "dtype": torch.float32 if rehearse else torch.bfloat16,
        }
        toy = {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "vocab_size": 99,
            "head_dim": 16,
        }
        self.config = transformers.LlamaConfig(**SHAPES["llama-3-8b"] | (toy if rehearse else {}))
        self.bandwidth, self.rate = (
            copy_bandwidth(self.mesh),
            matmul_rate(self.mesh, self.like["dtype"]),
        )

    def seconds(self, work: Callable[[], Any], repeats: int = 20) -> float:
        return statistics.median(repeat(work, self.mesh, repeats if self.on_gpu else 1))

    def replayed(self, works: list[Callable[[], Any]]) -> float:
        """Seconds for one of `works`, which all replay from one CUDA graph: no contender pays for its launches."""

        works = works * (8 if self.on_gpu else 1)  # so that the graph's own launch does not count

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
