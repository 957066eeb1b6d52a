"""Refuse Accelerate's own scheduler, which would run `tp` × `cp` times too fast.

It steps once for each rank. The guard is here and not in our adapter, and imports nothing of
Accelerate, because it is for the user who has not called that adapter.
"""

import sys
from functools import cache, wraps
from typing import Any

from ...sharding.inventory import locate, mesh_among
from ..optimizers.copies import parameters_of


def watch_accelerate() -> None:
    """Put the check into Accelerate's scheduler, if the program has imported that by now."""
    module = sys.modules.get("accelerate.scheduler")
    if module is not None:
        _add_checks(module.AcceleratedScheduler)


@cache
def _add_checks(scheduler_class: Any) -> None:
    original_init = scheduler_class.__init__
    original_step = scheduler_class.step

    @wraps(original_init)
    def init_and_check(scheduler: Any, *args: object, **kwargs: object) -> None:
        original_init(scheduler, *args, **kwargs)
        _check_scheduler(scheduler)

    @wraps(original_step)
    def check_and_step(scheduler: Any, *args: object, **kwargs: object) -> None:
        _check_scheduler(scheduler)  # It may have been made before we could watch.
        original_step(scheduler, *args, **kwargs)

    scheduler_class.__init__ = init_and_check
    scheduler_class.step = check_and_step


def _check_scheduler(scheduler: Any) -> None:
    steps_for_each_rank = scheduler.step_with_optimizer and not scheduler.split_batches
    if not steps_for_each_rank:
        return
    parameters = []
    for optimizer in scheduler.optimizers:
        parameters += parameters_of(optimizer)
    ranks_per_replica = mesh_among(locate(parameters)).cp_tp.size
    if ranks_per_replica > 1:
        raise ValueError(
            "Accelerate takes each rank for a replica, and would run this schedule "
            f"{ranks_per_replica} times too fast. "
            "Write `accelerator = tpa.Accelerator(mesh)` in place of `Accelerator()`"
        )
