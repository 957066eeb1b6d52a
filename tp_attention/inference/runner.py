"""The one owner of CUDA graphs. It lives as long as its store, and captures again only when the model has changed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..attention.batch import Batch
from ..cache.store import Store
from ..kernels import graph
from ..parallel.group import CollectiveError
from ..parallel.mesh import Mesh
from .model_watch import snapshot, why_no_replay

Forward = Callable[[Tensor, Batch], Tensor]  # from ids (B, 1) to logits
_SPIN_SECONDS = 0.1


@dataclass
class _Step:
    """A decode step that reads its inputs from fixed buffers."""

    ids: Tensor
    positions: Tensor
    padding: Tensor | None
    recording: graph.Graph | None = None


class DecodeRunner:
    def __init__(self, model: nn.Module, store: Store, mesh: Mesh) -> None:
        self.model, self.store, self.mesh = model, store, mesh
        self.obstacle: str | None = None  # why steps cannot be replayed
        self.seen: list[object] | None = None  # the model as of the last `refresh`
        self._steps: dict[tuple, _Step] = {}
        self._capture_failure: str | None = None

    def refresh(self) -> bool:
        """Look at the model before a run of steps, and return whether it has changed. Every rank must call it."""
        now, before = snapshot(self.model), self.seen
        obstacle = self.store.why_no_kernels or why_no_replay(self.model, self.mesh)
        reports = self.mesh.tp.gather_objects((before is not None and now != before, obstacle))
        if changed := any(differs for differs, _ in reports):
            self._steps, self._capture_failure = {}, None
        self.seen, self.obstacle = now, next((reason for _, reason in reports if reason), self._capture_failure)
        return changed

    def step(self, forward: Forward, ids: Tensor, batch: Batch) -> Tensor:
        """The logits for one new token a row. Nothing is read back to the host. Every rank must call it."""
        kind = ids.device.type
        key = (len(ids), batch.padding is not None, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
        step = self._steps.get(key) or self._steps.setdefault(key, self._buffers(*key[:2]))
        step.ids.copy_(ids)
        step.positions.copy_(batch.positions)
        if step.padding is not None and batch.padding is not None:
            step.padding[:, : batch.padding.shape[1]] = batch.padding[:, : self.store.max_tokens]

        def run() -> Tensor:
            return forward(step.ids, Batch(step.positions, padding=step.padding, placement=batch.placement))

        step.recording = step.recording or self._capture(run)  # its trial writes the very slots that the step does
        if step.recording is None:
            return run()
        logits = step.recording.replay()
        if not self.mesh.tp.is_silent:
            self._wait(step.recording)
        return logits

    def _buffers(self, rows: int, padded: bool) -> _Step:
        with torch.inference_mode(False):  # they outlive the caller's mode
            ids = torch.zeros(rows, 1, dtype=torch.long, device=self.store.device)
            padding = ids.new_ones(rows, self.store.max_tokens, dtype=torch.bool) if padded else None
            return _Step(ids, ids.clone(), padding)

    def _capture(self, run: Callable[[], Tensor]) -> graph.Graph | None:
        recording, failure = None, None
        try:
            recording = graph.Graph(run)
            self.mesh.graphs.add(recording)
        except graph.CaptureError as error:
            failure = f"its capture failed: {error}"
        self.obstacle = self._capture_failure = next(filter(None, self.mesh.tp.gather_objects(failure)), None)
        return None if self.obstacle else recording

    def _wait(self, recording: graph.Graph) -> None:
        """NCCL's watchdog never sees replayed work, so a stalled peer would hold this rank for ever."""
        start = time.monotonic()
        while not recording.is_done():
            if (waited := time.monotonic() - start) > self.mesh.timeout:
                self.mesh.abort()
                raise CollectiveError(
                    f"a decode step among ranks {list(self.mesh.tp.ranks)} failed: "
                    f"a rank did not arrive within {self.mesh.timeout:g} s"
                )
            time.sleep(0 if waited < _SPIN_SECONDS else 0.001)
