"""Drive a DeepSpeed engine through training, for `tp-attention train` and for `tpa.Trainer`."""

import logging
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..parallel.communication.mesh import Mesh
from .config import Config
from .engine import initialize_deepspeed


class ZeroDriver:
    """A DeepSpeed engine, behind the few calls that a training loop makes.

    For each micro-batch, call `start_micro_batch`, run `engine` forward, and call `backward`. After
    the last one, call `step`. Every rank must make these calls.

    Args:
        model: A sharded model.
        mesh: The mesh that it is sharded over.
        config: A config from `fill_config`.
        source: What errors call the config.
        parameters: The parameters, or groups of them, for an optimizer that the config names.
        make_optimizer: Makes the optimizer if the config names none.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        config: Config,
        *,
        source: str,
        parameters: list[nn.Parameter] | list[dict[str, Any]],
        make_optimizer: Callable[[], Optimizer],
    ) -> None:
        arguments: dict[str, Any]
        if "optimizer" in config:
            arguments = {"model_parameters": parameters}
        else:
            arguments = {"optimizer": make_optimizer()}
        try:
            engine, optimizer, _, scheduler = initialize_deepspeed(
                model=model, mesh=mesh, config=config, **arguments
            )
        except AssertionError as error:  # its way to check a config
            raise ValueError(f"DeepSpeed refuses {source}: {error}") from error
        self.engine = engine
        self._optimizer = optimizer
        self._scheduler = scheduler
        self.last_learning_rate: float = self.param_groups[0]["lr"]  # that of the last step

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    @property
    def stage(self) -> int:
        return int(self.engine.zero_optimization_stage())

    @property
    def has_scheduler(self) -> bool:
        """Whether the config names a scheduler. If not, the caller sets each learning rate."""
        return self._scheduler is not None

    @property
    def step_was_skipped(self) -> bool:
        """Whether the gradients of the last step overflowed in float16."""
        return self.engine.fp16_enabled() and bool(self._optimizer.overflow)

    def start_micro_batch(self, is_last: bool) -> None:
        """Say whether this micro-batch ends a step. An epoch's last step may have fewer of them."""
        self.engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to those of the step. Replicas' gradients are averaged."""
        self.engine.backward(loss, scale_wrt_gas=False)
        if not self.engine.is_gradient_accumulation_boundary():
            self.engine.step()  # only counts the micro-batch

    def step(self) -> float | None:
        """Clip the gradients, and step the optimizer and the config's scheduler.

        Returns:
            The gradient norm before clipping, or NaN if it is not finite. It is None if DeepSpeed
            has not computed it, and after an overflow in float16. That is routine: the engine skips
            the step and lowers its loss scale.
        """
        self.last_learning_rate = self.param_groups[0]["lr"]
        self.engine.step()
        norm = self.engine.get_global_grad_norm()
        if norm is None:
            return None
        norm = float(norm)
        if 0 <= norm < math.inf:  # DeepSpeed reports some overflows as -1
            return norm
        if self.engine.fp16_enabled():
            return None
        return math.nan

    def save(self, folder: str | Path, tag: str, client_state: dict[str, Any]) -> None:
        """Save a checkpoint in `folder/tag`. That of a LoRA model leaves out the frozen weights."""
        is_adapter = hasattr(self.engine.module, "peft_config")
        self.engine.save_checkpoint(folder, tag, client_state, exclude_frozen_parameters=is_adapter)

    def load(self, folder: str | Path, weights_only: bool = False) -> dict[str, Any]:
        """Load the latest checkpoint in `folder`, and return its `client_state`."""
        if not Path(folder, "latest").exists():
            raise ValueError(
                f"{folder} was saved without DeepSpeed or its state; "
                "load it with tpa.from_pretrained"
            )
        _, client_state = self.engine.load_checkpoint(folder, load_module_only=weights_only)
        return client_state

    def reapply_schedule(self) -> None:
        """After `load`, take the next learning rate from this config, not from the checkpoint."""
        # The config may also name one of torch's schedulers, which have no such attribute.
        if hasattr(self._scheduler, "last_batch_iteration"):
            self._scheduler.step(self._scheduler.last_batch_iteration)


def log_to_stderr() -> None:
    """Move DeepSpeed's log, which keeps the stdout of the time of its import, to stderr."""
    for handler in logging.getLogger("DeepSpeed").handlers:
        is_file = isinstance(handler, logging.FileHandler)
        if isinstance(handler, logging.StreamHandler) and not is_file:
            handler.setStream(sys.stderr)
