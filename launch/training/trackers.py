"""Where metrics go besides their file. A run that resumes goes on in the same place."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...optional import require
from .settings import Settings


class Tracker(NamedTuple):
    log: Callable[[int, dict[str, float]], object]
    close: Callable[[], object]


def open_trackers(settings: Settings, run_id: str, step: int) -> list[Tracker]:
    """For a run that goes on after `step`."""
    openers = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
    trackers = []
    for name in settings.trackers:
        try:
            trackers.append(openers[name](settings, run_id, step))
        except Exception as error:  # each library has its own
            raise ValueError(f"report_to: {name} cannot start: {error}") from error
    return trackers


def _tensorboard(settings: Settings, run_id: str, step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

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
    run.define_metric(
        "*", step_metric="step"
    )  # its own step may never go back, and ours does after a kill
    return Tracker(lambda step, values: run.log({"step": step} | values), run.finish)


def _mlflow(settings: Settings, run_id: str, step: int) -> Tracker:
    mlflow = require("mlflow")
    earlier = mlflow.search_runs(
        filter_string=f"tags.tp_attention_run = '{run_id}'",
        search_all_experiments=True,
        output_format="list",
    )
    if earlier:
        mlflow.start_run(earlier[0].info.run_id)
    else:
        mlflow.start_run(run_name=Path(settings.output).name, tags={"tp_attention_run": run_id})
        mlflow.log_params({key: str(value)[:500] for key, value in vars(settings).items()})
    return Tracker(lambda step, values: mlflow.log_metrics(values, step), mlflow.end_run)
