"""A training run's progress bar, JSON Lines file and TensorBoard events."""

import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...parallel.saving.files import replacing
from .settings import Settings


class Metrics:
    """Starts after `step`, and forgets what an interrupted run logged beyond that."""

    def __init__(self, settings: Settings, step: int, writes: bool) -> None:
        self.path, self.writes = Path(settings.output, "metrics.jsonl"), writes
        self.bar = tqdm(total=settings.steps, initial=step, unit="step", disable=not writes)
        self.last: dict[str, Any] = {}
        self.board = None
        if writes and self.path.exists():
            kept = self.path.read_text().splitlines(keepends=True)[:step]
            with replacing(self.path) as draft:
                draft.write_text("".join(line for line in kept if line.endswith("\n")))
        if writes and settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(Path(settings.output, "tensorboard"), purge_step=step + 1)

    def log(self, step: int, **values: float | None) -> None:
        self.last = {"step": step} | values
        if not self.writes:
            return
        with self.path.open("a") as file:
            file.write(json.dumps(self.last) + "\n")
        known = {name: value for name, value in values.items() if value is not None}
        if self.board:
            for name, value in known.items():
                self.board.add_scalar(name, value, step)
        self.bar.set_postfix({name: value for name, value in known.items() if name != "learning_rate"}, refresh=False)
        self.bar.update()

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
