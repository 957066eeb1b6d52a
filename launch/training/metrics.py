"""A training run's progress bar, JSON Lines file and trackers."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.group import Group
from ...parallel.saving.files import replacing, writing
from .settings import Settings
from .trackers import open_trackers

_ROW = re.compile(rb'\{"step": (\d+)')


class Metrics:
    """Starts after `step`, and forgets what an interrupted run logged beyond that."""

    def __init__(self, settings: Settings, run_id: str, step: int, ranks: Group) -> None:
        self.path, self.writes = Path(settings.output, "metrics.jsonl"), ranks.rank == 0
        self.bar = tqdm(total=settings.steps, initial=step, unit="step", disable=not self.writes)
        self.last: dict[str, Any] = {"step": step}
        with raise_on_all_ranks(ranks):
            if self.writes and self.path.exists():
                self._rewrite(step + 1)
            self.trackers = open_trackers(settings, run_id, step) if self.writes else []
        self.last = ranks.gather_objects(self.last)[0]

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
        for tracker in self.trackers:
            tracker.log(
                self.last["step"],
                {name: value for name, value in values.items() if value is not None},
            )
        shown = {
            k: v
            for k, v in self.last.items()
            if v is not None and k not in ("step", "learning_rate")
        }
        self.bar.set_postfix(shown, refresh=False)

    def close(self) -> None:
        self.bar.close()
        for tracker in self.trackers:
            tracker.close()
