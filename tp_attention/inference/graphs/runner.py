"""The one owner of CUDA graphs. It lives as long as its store, and captures again only when the model has changed."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ...attention.batch import Batch
from ...cache.reads import PoolPlacement
from ...cache.store import Store
from ...kernels import graph, measure, trial
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.model_state import ModelState
from ..model_watch import snapshot, why_no_replay
from .capture import capture, wait_for
from .peer_trial import use_peer_memory

Forward = Callable[[Tensor, Batch], Tensor]  # from ids (B, 1) to logits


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
        obstacle = self._why_no_graph() or why_no_replay(self.model, self.mesh)
        reports = self.mesh.cp_tp.gather_objects((before is not None and now != before, obstacle))
        if changed := any(differs for differs, _ in reports):
            self._steps, self._capture_failure = {}, None
        self.seen, self.obstacle = (
            now,
            next((reason for _, reason in reports if reason), self._capture_failure),
        )
        return changed

    def step(self, forward: Forward, ids: Tensor, batch: Batch, waits: bool = True) -> Tensor:
        """The logits for one new token a row. Nothing is read back to the host. Every rank must call it.

        A caller for which it does not wait must `wait_for` whatever it reads of the result.
        """
        if (
            not batch.uses_kernels
        ):  # as under an autocast that `refresh` did not see. A replay would keep the lengths
            self.obstacle = self._why_no_graph()
            return forward(ids, batch)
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
                step.positions,
                padding=step.padding,
                placement=placement,
                planned_length=batch.planned_length,
            )
            return forward(step.ids, fixed)

        if step.recording is None:
            return self._first_step(step, run)
        logits = step.recording.replay()
        if waits:
            wait_for(step.recording, self.mesh)
        return logits

    def _why_no_graph(self) -> str | None:
        if reason := self.store.why_no_kernels():
            return f"the decode kernel does not run: {reason}"
        return self._why_graphs_fail

    @cached_property
    def _why_graphs_fail(self) -> str | None:
        """The ranks agree on it once, and not in every call of `generate`."""
        route = graph.GraphRoute(self.store.device, torch.float32)
        if reason := trial.why_dropped([route], self.mesh.cp_tp.gather_objects):
            return f"graphs do not run here: {reason}"
        return None

    def _buffers(self, rows: int, padded: bool) -> _Step:
        with torch.inference_mode(False):  # they outlive the caller's mode
            ids = torch.zeros(rows, 1, dtype=torch.long, device=self.store.device)
            padding = (
                ids.new_ones(rows, self.store.max_tokens, dtype=torch.bool) if padded else None
            )
            return _Step(ids, ids.clone(), padding)

    def _first_step(self, step: _Step, run: Callable[[], Tensor]) -> Tensor:
        """Capture it, and keep the graph if its replay gives what the step did without one, on every rank.

        Running a step again does no harm: it writes the same values to the same slots.
        """
        group = self.mesh.cp_tp
        use_peer_memory(self.mesh)
        sibling = next((each.recording for each in self._steps.values() if each.recording), None)
        try:
            recording = capture(run, self.mesh, group, sibling)
            logits = recording.replay()
            wait_for(recording, self.mesh)
            error = max(
                group.gather_objects(measure.difference([logits], [recording.take_expected()]))
            )
            if (
                error > measure.COARSE_TOLERANCE
            ):  # a graph may add in another order, and every layer rounds
                raise graph.CaptureError(f"its replay differs from the step itself by {error:.1e}")
        except graph.CaptureError as failure:
            self.obstacle = self._capture_failure = str(failure)
            return run()
        step.recording = recording
        return logits


def say_why_no_graph(state: ModelState, device: torch.device, reason: str) -> None:
    if (
        graph.is_available(device)
        and not torch.compiler.is_compiling()
        and reason not in state.warned
    ):
        state.warned.add(reason)
        if state.mesh.cp_tp.rank == 0:
            warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=2)
