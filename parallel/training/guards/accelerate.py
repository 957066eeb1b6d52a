"""Refuse Accelerate's own scheduler, which steps once for each rank and so runs `tp` × `cp` times too fast."""

import sys
from functools import cache, wraps
from typing import Any

from ...sharding.inventory import locate, mesh_among
from ..optimizers.copies import parameters_of


def watch_accelerate() -> None:
    """It is here, and imports nothing, because this user has not called our adapter."""
    if module := sys.modules.get("accelerate.scheduler"):
        _watch(module.AcceleratedScheduler)


@cache
def _watch(kind: Any) -> None:
    make, step = kind.__init__, kind.step

    @wraps(make)
    def make_and_check(scheduler: Any, *args: object, **kwargs: object) -> None:
        make(scheduler, *args, **kwargs)
        _check(scheduler)

    @wraps(step)
    def check_and_step(scheduler: Any, *args: object, **kwargs: object) -> None:
        _check(scheduler)  # for one that was made before we could watch
        step(scheduler, *args, **kwargs)

    kind.__init__, kind.step = make_and_check, check_and_step


def _check(scheduler: Any) -> None:
    if scheduler.step_with_optimizer and not scheduler.split_batches:
        parameters = [
            parameter
            for optimizer in scheduler.optimizers
            for parameter in parameters_of(optimizer)
        ]
        if (ranks := mesh_among(locate(parameters)).cp_tp.size) > 1:
            raise ValueError(
                f"Accelerate takes each rank for a replica, and would run this schedule {ranks} times too fast. "
                "Write `accelerator = tpa.Accelerator(mesh)` in place of `Accelerator()`"
            )
