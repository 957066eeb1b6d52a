"""The one owner of CUDA-graph replay. On CPU, and for what cannot be captured, the same steps run eagerly."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..cache import ShardedCache
from ..rope import RotaryEmbedding
from ..step import Step
from .compat import CACHE


class DecodeRunner:
    """Runs one token a row from fixed buffers. It lasts one `generate` call, so no graph outlives its weights."""

    def __init__(self, model: Any, cache: ShardedCache, padded: bool) -> None:
        self.cache, self.mesh = cache, cache.mesh
        self.ids = torch.zeros(cache.rows, 1, dtype=torch.long, device=cache.cursor.device)
        self.positions = torch.zeros_like(self.ids)
        self.padding = self.ids.new_ones(cache.rows, cache.max_tokens, dtype=torch.bool) if padded else None
        self.wants_graph = all(self.mesh.tp_host.gather_objects(_can_capture(model, cache)))
        self.graph: torch.cuda.CUDAGraph | None = None
        self.logits = torch.empty(0)

    def __call__(self, forward: Callable[..., Any], ids: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        def run() -> Tensor:
            step = Step(self.positions, self.padding)
            return forward(input_ids=self.ids, tpa_step=step, return_dict=True, **{CACHE: self.cache}).logits

        with self.cache.one_step(len(ids)):
            self.ids.copy_(ids)
            self.positions.copy_(positions)
            if self.padding is not None and mask is not None:
                self.padding[:, : mask.shape[1]] = mask
            if self.wants_graph:
                self._capture(run)
            if self.graph is None:
                return run()
            self.graph.replay()
            return self.logits.clone()

    def close(self) -> None:
        if self.graph is not None:
            torch.cuda.synchronize()
            self.graph.reset()
            self.graph = None

    def _capture(self, run: Callable[[], Tensor]) -> None:
        self.wants_graph = False
        # Compile the kernels and start every communicator. This writes the very slot that the step is about to.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        torch.cuda.synchronize()
        graph, failure = torch.cuda.CUDAGraph(), None
        try:
            # NCCL's watchdog thread makes CUDA calls meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.logits = run()
        except RuntimeError as error:
            failure = str(error)
        if failures := [failure for failure in self.mesh.tp_host.gather_objects(failure) if failure]:
            warnings.warn(f"decoding without a CUDA graph, whose capture failed: {failures[0]}", stacklevel=2)
        else:
            self.graph = graph
            self.mesh.graphs.add(graph)


def _can_capture(model: Any, cache: ShardedCache) -> bool:
    group = cache.mesh.tp
    if not (cache.cursor.is_cuda and cache.uses_kernels) or model.training:
        return False
    if not group.is_silent and "nccl" not in dist.get_backend(group.process_group):
        return False
    # A replay runs no Python: no hook (FSDP2 and ZeRO-3 gather in theirs), and no RoPE that looks at the length.
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return False
    return all(type(each.rope) is RotaryEmbedding and each.rope.rope_type != "dynamic" for each in cache.attentions)
