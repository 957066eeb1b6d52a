"""The one owner of CUDA graphs. It lives as long as its store, and captures again only when the model has changed."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..attention.batch import Batch
from ..cache.reads import PoolPlacement
from ..cache.store import Store
from ..kernels import graph
from ..kernels.transfer import HostCopy
from ..parallel.group import CollectiveError
from ..parallel.mesh import Mesh
from ..parallel.model_state import ModelState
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
        reports = self.mesh.cp_tp.gather_objects((before is not None and now != before, obstacle))
        if changed := any(differs for differs, _ in reports):
            self._steps, self._capture_failure = {}, None
        self.seen, self.obstacle = now, next((reason for _, reason in reports if reason), self._capture_failure)
        return changed

    def step(self, forward: Forward, ids: Tensor, batch: Batch, waits: bool = True) -> Tensor:
        """The logits for one new token a row. Nothing is read back to the host. Every rank must call it.

        A caller for which it does not wait must `wait` for whatever it reads of the result.
        """
        kind, placement = ids.device.type, batch.placement
        key: tuple = (
            len(ids),
            batch.padding is not None,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        key += (placement.key,) if isinstance(placement, PoolPlacement) else ()
        step = self._steps.get(key) or self._steps.setdefault(key, self._buffers(*key[:2]))
        step.ids.copy_(ids)
        step.positions.copy_(batch.positions)
        if step.padding is not None and batch.padding is not None:
            step.padding[:, : batch.padding.shape[1]] = batch.padding[:, : self.store.max_tokens]

        def run() -> Tensor:
            fixed = Batch(
                step.positions, padding=step.padding, placement=placement, planned_length=batch.planned_length
            )
            return forward(step.ids, fixed)

        step.recording = step.recording or self._capture(run)  # its trial writes the very slots that the step does
        if step.recording is None:
            return run()
        logits = step.recording.replay()
        if waits:
            self.wait(step.recording)
        return logits

    def _buffers(self, rows: int, padded: bool) -> _Step:
        with torch.inference_mode(False):  # they outlive the caller's mode
            ids = torch.zeros(rows, 1, dtype=torch.long, device=self.store.device)
            padding = ids.new_ones(rows, self.store.max_tokens, dtype=torch.bool) if padded else None
            return _Step(ids, ids.clone(), padding)

    def _capture(self, run: Callable[[], Tensor]) -> graph.Graph | None:
        recording, failure = None, None
        try:
            recording = graph.Graph(
                run, next((each.recording for each in self._steps.values() if each.recording), None)
            )
            self.mesh.graphs.add(recording)
        except graph.CaptureError as error:
            failure = f"its capture failed: {error}"
        self.obstacle = self._capture_failure = next(filter(None, self.mesh.cp_tp.gather_objects(failure)), None)
        return None if self.obstacle else recording

    def wait(self, work: graph.Graph | HostCopy) -> None:
        """NCCL's watchdog never sees replayed work, so a stalled peer would hold this rank for ever."""
        start = time.monotonic()
        while not (self.mesh.cp_tp.is_silent or work.is_done()):
            if (waited := time.monotonic() - start) > self.mesh.timeout:
                self.mesh.abort()
                raise CollectiveError(
                    f"a decode step among ranks {list(self.mesh.cp_tp.ranks)} failed: "
                    f"a rank did not arrive within {self.mesh.timeout:g} s"
                )
            time.sleep(0 if waited < _SPIN_SECONDS else 0.001)


def say_why_no_graph(state: ModelState, device: torch.device, reason: str) -> None:
    if graph.is_available(device) and not torch.compiler.is_compiling() and reason not in state.warned:
        state.warned.add(reason)
        if state.mesh.cp_tp.rank == 0:
            warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=2)
