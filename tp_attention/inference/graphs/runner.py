"""Replay decode steps from CUDA graphs, or say why they cannot be replayed."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...attention.batch import Batch
from ...attention.causal import CausalBlock
from ...cache.reads import PoolPlacement
from ...cache.store import Store
from ...kernels import graph, measure, trial
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.watchers import has_forward_hook, has_global_forward_hook
from ...parallel.sharding.model_state import ModelState
from ..model_watch import graph_fingerprint
from .capture import capture, wait_for
from .peer_trial import use_peer_memory

Forward = Callable[[Tensor, Batch], Tensor]  # from ids (rows, 1) to logits


@dataclass
class _Step:
    """The graph of a decode step, and the fixed buffers from which it reads its inputs."""

    ids: Tensor  # (rows, 1)
    positions: Tensor  # (rows, 1)
    padding: Tensor | None  # (rows, max_tokens)
    recording: graph.Graph | None = None

    def run(self, forward: Forward, batch: Batch) -> Tensor:
        """Run the step itself, with the buffers in place of the batch's tensors."""
        fixed = Batch(
            self.positions,
            padding=self.padding,
            placement=batch.placement,
            planned_length=batch.planned_length,
        )
        return forward(self.ids, fixed)


class DecodeRunner:
    """The one owner of CUDA graphs.

    It lives as long as its store, and captures again only when the model has changed.
    """

    def __init__(self, model: nn.Module, store: Store, mesh: Mesh) -> None:
        self.model = model
        self.store = store
        self.mesh = mesh
        self.obstacle: str | None = None  # why steps cannot be replayed
        self.lasting_obstacle: str | None = None  # one that the runner's owner knows of
        self.fingerprint: list[object] | None = None  # of the model, at the last `refresh`
        self._steps: dict[Hashable, _Step] = {}
        self._capture_failure: str | None = None

    def refresh(self) -> bool:
        """Before a run of steps, drop the graphs if the model has changed, and set `obstacle`.

        Every rank must call it. It returns whether the model has changed on any of them.
        """
        fingerprint = graph_fingerprint(self.model)
        has_changed_here = self.fingerprint is not None and fingerprint != self.fingerprint
        obstacle_here = self._why_no_graph() or _why_python_is_needed(self.model, self.mesh)
        reports = self.mesh.cp_tp.gather_objects((has_changed_here, obstacle_here))

        has_changed = any(changed for changed, _ in reports)
        if has_changed:
            self._steps = {}
            self._capture_failure = None
        obstacles = [obstacle for _, obstacle in reports if obstacle]
        self.obstacle = obstacles[0] if obstacles else self._capture_failure
        self.fingerprint = fingerprint
        return has_changed

    def step(self, forward: Forward, ids: Tensor, batch: Batch, waits: bool = True) -> Tensor:
        """Return the logits after one new token in each row. Nothing is read back to the host.

        Every rank must call it.

        Args:
            forward: Runs the step. It is called only while there is no graph of it.
            ids: The new tokens, (rows, 1).
            batch: Their positions, their padding and their place in the store.
            waits: If False, the caller must itself `wait_for` whatever it reads of the result.
        """
        if not batch.uses_kernels:
            # This happens under an autocast that `refresh` did not see. Without the kernel, a
            # replay would keep the lengths that the sequences had at its capture.
            self.obstacle = self._why_no_graph()
            return forward(ids, batch)

        key = _graph_key(ids, batch)
        step = self._steps.get(key)
        if step is None:
            step = self._new_step(len(ids), is_padded=batch.padding is not None)
            self._steps[key] = step
        step.ids.copy_(ids)
        step.positions.copy_(batch.positions)
        if step.padding is not None and batch.padding is not None:
            step.padding[:, : batch.padding.shape[1]] = batch.padding[:, : self.store.max_tokens]

        if step.recording is None:
            return self._capture(step, partial(step.run, forward, batch))
        logits = step.recording.replay()
        if waits:
            wait_for(step.recording, self.mesh)
        return logits

    def _new_step(self, rows: int, is_padded: bool) -> _Step:
        with torch.inference_mode(False):  # the buffers outlive the caller's mode
            ids = torch.zeros(rows, 1, dtype=torch.long, device=self.store.device)
            padding = None
            if is_padded:
                padding = ids.new_ones(rows, self.store.max_tokens, dtype=torch.bool)
            return _Step(ids=ids, positions=ids.clone(), padding=padding)

    def _capture(self, step: _Step, run: Callable[[], Tensor]) -> Tensor:
        """Take a step that has no graph yet, and keep its graph if that is right on every rank.

        The step runs several times, which does no harm: it writes the same values to the same
        slots of the store.
        """
        use_peer_memory(self.mesh)
        try:
            recording = capture(run, self.mesh, self.mesh.cp_tp, self._any_recording())
            logits = recording.replay()
            wait_for(recording, self.mesh)
            self._check_replay(logits, recording.take_expected())
        except graph.CaptureError as failure:
            self._capture_failure = str(failure)
            self.obstacle = self._capture_failure
            return run()
        step.recording = recording
        return logits

    def _any_recording(self) -> graph.Graph | None:
        """Return an earlier graph, whose memory a new one can share."""
        for step in self._steps.values():
            if step.recording is not None:
                return step.recording
        return None

    def _check_replay(self, replayed: Tensor, expected: Tensor) -> None:
        error_here = measure.difference([replayed], [expected])
        error = max(self.mesh.cp_tp.gather_objects(error_here))
        # The tolerance is coarse because a graph may add in another order, and every layer rounds.
        if error > measure.COARSE_TOLERANCE:
            raise graph.CaptureError(f"its replay differs from the step itself by {error:.1e}")

    def _why_no_graph(self) -> str | None:
        """Return what keeps graphs from this store on this machine, whatever the model does."""
        if self.lasting_obstacle:
            return self.lasting_obstacle
        if reason := self.store.why_no_kernels():
            return f"the decode kernel does not run: {reason}"
        return self._why_graphs_fail

    @cached_property
    def _why_graphs_fail(self) -> str | None:
        """The ranks agree on this once, and not in every call of `generate`."""
        route = graph.GraphRoute(self.store.device, torch.float32)
        if reason := trial.why_dropped([route], self.mesh.cp_tp.gather_objects):
            return f"graphs do not run here: {reason}"
        return None


def _graph_key(ids: Tensor, batch: Batch) -> Hashable:
    """Return a value that is equal for the steps that one graph can replay."""
    device_type = ids.device.type
    autocast_dtype = None
    if torch.is_autocast_enabled(device_type):
        autocast_dtype = torch.get_autocast_dtype(device_type)
    table_sizes = None
    if isinstance(batch.placement, PoolPlacement):
        table_sizes = batch.placement.key
    return len(ids), batch.padding is not None, autocast_dtype, table_sizes


def _why_python_is_needed(model: nn.Module, mesh: Mesh) -> str | None:
    """A replay runs no Python. Return what in the model or the mesh needs some in every step."""
    if mesh.check:
        return "init(check=True) compares the inputs of every step"
    if not mesh.cp_tp.is_local and mesh.device.type == "cuda" and "nccl" not in dist.get_backend():
        return "the ranks do not communicate through NCCL"
    if has_global_forward_hook():
        return "a global forward hook is registered"
    if model.training:
        return "the model is in training mode"
    for name, module in model.named_modules():
        if has_forward_hook(module):  # FSDP2 and ZeRO-3 gather parameters in theirs
            return f"{name or 'the model'} has a forward hook"
        if isinstance(module, CausalBlock):
            reason = module.why_no_replay()
            if reason:
                return f"{name} {reason}"
    return None


def say_why_no_graph(state: ModelState, device: torch.device, reason: str) -> None:
    """On a device that has graphs, warn once for each model and reason, on the first rank."""
    if not graph.is_available(device) or torch.compiler.is_compiling() or reason in state.warned:
        return
    state.warned.add(reason)
    if state.mesh.cp_tp.rank == 0:
        warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=2)
