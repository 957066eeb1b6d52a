"""Report a training run's metrics: to its progress bar, its JSON Lines file and its trackers."""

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
from .trackers import Tracker, open_trackers

_START_OF_ROW = re.compile(rb'\{"step": (\d+)')


class Metrics:
    """The metrics of a run that goes on after `step`.

    What an interrupted run has logged beyond that step is forgotten. Every rank keeps `last`, the
    latest step's row, and the first rank alone writes.
    """

    def __init__(self, settings: Settings, run_id: str, step: int, ranks: Group) -> None:
        self.path = Path(settings.output, "metrics.jsonl")
        self.is_writer = ranks.rank == 0
        self.bar = tqdm(total=settings.steps, initial=step, unit="step", disable=not self.is_writer)
        self.last: dict[str, Any] = {"step": step}
        self.trackers: list[Tracker] = []
        with raise_on_all_ranks(ranks):
            if self.is_writer:
                self._go_back_to(step)
                self.trackers = open_trackers(settings, run_id, step)
        self.last = ranks.gather_objects(self.last)[0]

    def log(self, step: int, **values: float | None) -> None:
        """Start the row of a new step."""
        self.last = {"step": step} | values
        if self.is_writer:
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps(self.last) + "\n")
            self._show(values)
            self.bar.update()

    def add(self, **values: float | None) -> None:
        """Add to the row of the last step."""
        self.last |= values
        if self.is_writer:
            row = json.dumps(self.last).encode() + b"\n"
            self._write([*self._lines_before(self.last["step"]), row])
            self._show(values)

    def close(self) -> None:
        self.bar.close()
        for tracker in self.trackers:
            tracker.close()

    def _go_back_to(self, step: int) -> None:
        """Drop the rows after `step` from the file, and take `last` from that step's row."""
        if not self.path.exists():
            return
        lines = self._lines_before(step + 1)
        for line in lines:
            if _step_of(line) == step:
                with suppress(ValueError):
                    self.last = json.loads(line)
        self._write(lines)

    def _lines_before(self, step: int) -> list[bytes]:
        """Return the file's lines without the rows from `step` on, and without half a row."""
        if not self.path.exists():
            return []
        kept = []
        for line in self.path.read_bytes().splitlines(keepends=True):
            own_step = _step_of(line)
            is_later = own_step is not None and own_step >= step
            if line.endswith(b"\n") and not is_later:
                kept.append(line)
        return kept

    def _write(self, lines: list[bytes]) -> None:
        with replacing(self.path) as draft:
            draft.write_bytes(b"".join(lines))

    def _show(self, values: dict[str, float | None]) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        for tracker in self.trackers:
            tracker.log(self.last["step"], known)
        beside_bar = {
            name: value
            for name, value in self.last.items()
            if value is not None and name not in ("step", "learning_rate")
        }
        self.bar.set_postfix(beside_bar, refresh=False)


def _step_of(line: bytes) -> int | None:
    """Return None for a line that is no row of ours. Such lines stay in the file."""
    match = _START_OF_ROW.match(line)
    return int(match[1]) if match else None
