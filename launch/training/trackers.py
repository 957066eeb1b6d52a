"""Send metrics to TensorBoard, Weights & Biases or MLflow, where a resumed run stays the same run.

`accelerate.tracking` would save little: all that is here but the calls to log is about resuming,
which its trackers leave to the caller. They would also make these extras depend on Accelerate.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...optional import require
from .settings import Settings

_MLFLOW_MAX_PARAMETER_LENGTH = 500


class Tracker(NamedTuple):
    log: Callable[[int, dict[str, float]], object]  # takes a step and its metrics
    close: Callable[[], object]


def open_trackers(settings: Settings, run_id: str, step: int) -> list[Tracker]:
    """Open the trackers in `report_to`, for a run that goes on after `step`."""
    openers = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
    trackers = []
    for name in settings.trackers:
        try:
            trackers.append(openers[name](settings, run_id, step))
        except Exception as error:  # each library has exceptions of its own
            raise ValueError(f"report_to: {name} cannot start: {error}") from error
    return trackers


def _tensorboard(settings: Settings, run_id: str, step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    # `purge_step` hides what a killed job has logged beyond its last checkpoint.
    board = SummaryWriter(Path(settings.output, "tensorboard"), purge_step=step + 1)

    def log(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            board.add_scalar(name, value, step)

    return Tracker(log, board.close)


def _wandb(settings: Settings, run_id: str, step: int) -> Tracker:
    run = require("wandb").init(
        project=os.environ.get("WANDB_PROJECT", "tp-attention"),
        name=os.environ.get("WANDB_NAME", Path(settings.output).name),
        id=os.environ.get("WANDB_RUN_ID", run_id),
        dir=os.environ.get("WANDB_DIR", settings.output),
        resume="allow",
        config=vars(settings),
        allow_val_change=True,
    )
    # Its own step may never go back, and ours does after a kill.
    run.define_metric("*", step_metric="step")
    return Tracker(lambda step, values: run.log({"step": step} | values), run.finish)


def _mlflow(settings: Settings, run_id: str, step: int) -> Tracker:
    mlflow = require("mlflow")
    # MLflow chooses a run's id itself, so ours is a tag by which we find the run again.
    earlier = mlflow.search_runs(
        filter_string=f"tags.tp_attention_run = '{run_id}'",
        search_all_experiments=True,
        output_format="list",
    )
    if earlier:
        mlflow.start_run(earlier[0].info.run_id)
    else:
        mlflow.start_run(run_name=Path(settings.output).name, tags={"tp_attention_run": run_id})
        parameters = {
            key: str(value)[:_MLFLOW_MAX_PARAMETER_LENGTH] for key, value in vars(settings).items()
        }
        mlflow.log_params(parameters)
    return Tracker(lambda step, values: mlflow.log_metrics(values, step), mlflow.end_run)
