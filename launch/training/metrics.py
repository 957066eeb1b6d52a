"""A training run's progress bar, JSON Lines file and TensorBoard events."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...parallel.agreement import together
from ...parallel.group import Group
from ...parallel.saving.files import replacing, writing
from .settings import Settings

_ROW = re.compile(rb'\{"step": (\d+)')


class Metrics:
    """Starts after `step`, and forgets what an interrupted run logged beyond that."""

    def __init__(self, settings: Settings, step: int, ranks: Group) -> None:
        self.path, self.writes = Path(settings.output, "metrics.jsonl"), ranks.rank == 0
        self.bar = tqdm(total=settings.steps, initial=step, unit="step", disable=not self.writes)
        self.last: dict[str, Any] = {"step": step}
        self.board = None
        with together(ranks):
            if self.writes and self.path.exists():
                self._rewrite(step + 1)
        self.last = ranks.gather_objects(self.last)[0]
        if self.writes and settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(Path(settings.output, "tensorboard"), purge_step=step + 1)

    def log(self, step: int, **values: float | None) -> None:
        self.last = {"step": step} | values
        if self.writes:
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps(self.last) + "\n")
            self._show(values)
            self.bar.update()

    def add(self, **values: float | None) -> None:
        """More about the last step."""
        self.last |= values
        if self.writes:
            self._rewrite(self.last["step"], json.dumps(self.last).encode() + b"\n")
            self._show(values)

    def _rewrite(self, stop: int, ending: bytes = b"") -> None:
        """Drop the rows from step `stop` on, and half a row. Any other line stays."""
        kept = []
        for line in self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else ():
            row = _ROW.match(line)
            if line.endswith(b"\n") and not (row and int(row[1]) >= stop):
                kept.append(line)
                if row and int(row[1]) == self.last["step"]:
                    with suppress(ValueError):
                        self.last = json.loads(line)
        with replacing(self.path) as draft:
            draft.write_bytes(b"".join(kept) + ending)

    def _show(self, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            if self.board and value is not None:
                self.board.add_scalar(name, value, self.last["step"])
        shown = {k: v for k, v in self.last.items() if v is not None and k not in ("step", "learning_rate")}
        self.bar.set_postfix(shown, refresh=False)

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
