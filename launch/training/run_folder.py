"""A run's output folder: one job at a time, and nothing in it deleted unless it is ours and outdated."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...parallel.saving.checksums import read_versioned, write_manifest
from ...parallel.saving.files import move_aside, replacing
from ...parallel.saving.manifest import MANIFEST, SHARDS, manifests, read_manifest, release, sweep
from ...zero.checkpoint import LAYOUT_FILE, is_unfinished, latest_tag, read_layout
from ...zero.stored import StoredEngine
from ..lock import locked
from ..ranks import say

_ORIGIN = ".tp-attention-run"  # in final/: which run wrote it


class RunFolder:
    """For one process, which is the first rank during training."""

    def __init__(self, output: str | Path) -> None:
        self.path = Path(output)
        self.checkpoint, self.final = self.path / "checkpoint", self.path / "final"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with (self.path / ".lock").open("a") as file, locked(file, f"in {self.path}"):
            yield

    def progress(self) -> dict[str, Any] | None:
        """What the loop saved with the last checkpoint."""
        if tag := latest_tag(self.checkpoint):
            progress = StoredEngine(self.checkpoint / tag).state().get("progress")
        elif (self.checkpoint / MANIFEST).exists():
            progress = read_manifest(self.checkpoint / MANIFEST)["extra"]
        else:
            return None
        if not (isinstance(progress, dict) and {"step", "run"} <= progress.keys()):
            raise ValueError(
                f"{self.checkpoint} holds a checkpoint that `tp-attention train` did not write"
            )
        return progress

    def start_afresh(self) -> None:
        """Whatever looks like a run's files is no part of this one."""
        saves = [
            *self.checkpoint.glob(SHARDS),
            *self._steps("").values(),
            *self._steps(".json").values(),
        ]
        logs = [
            path
            for path in (self.path / "metrics.jsonl", self.path / "tensorboard")
            if path.exists()
        ]
        if saves or logs:
            names = ", ".join(str(path.relative_to(self.path)) for path in saves + logs)
            aside = move_aside(saves + logs, self.path)
            say(
                f"warning: {self.path} has no whole checkpoint, so this run starts anew; moved {names} to {aside}"
            )

    def prune(self, step: int, keep: int) -> None:
        """Leave the last `keep` checkpoints up to `step`, and nothing of killed saves."""
        if (
            keep > 1 and (self.checkpoint / MANIFEST).exists()
        ):  # a copy holds on to the shards through the next save
            with replacing(self.checkpoint / f"step-{step}.json") as draft:
                shutil.copyfile(self.checkpoint / MANIFEST, draft)
        ours = {path for path, _ in manifests(self.checkpoint)}
        saves = {number: path for number, path in self._steps(".json").items() if path in ours}
        for number, path in self._steps("").items():
            with suppress(ValueError, OSError):
                # Only a killed save gave format 1 a later tag than `latest`.
                if is_unfinished(path) or (read_layout(path)["version"] == 1 and number > step):
                    shutil.rmtree(path)
                elif (path / LAYOUT_FILE).exists():
                    saves[number] = path
        older = sorted((number for number in saves if number < step), reverse=True)
        for path in map(saves.__getitem__, older[keep - 1 :]):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                release(path)
                path.unlink()
        sweep(self.checkpoint)

    def claim_final(self, run_id: str) -> None:
        """A run may replace its own earlier result, and no other."""
        with suppress(ValueError, OSError):
            if read_versioned(self.final / _ORIGIN, "origin", 1).get("id") == run_id:
                return
        if self.final.is_file() or (self.final.exists() and any(self.final.iterdir())):
            say(
                f"warning: {self.final} was not written by this run; moved it to {move_aside([self.final], self.path)}"
            )
        write_manifest(self.final / _ORIGIN, {"version": 1, "id": run_id})

    def _steps(self, suffix: str) -> dict[int, Path]:
        names = (
            (re.fullmatch(rf"step-([1-9]\d*){re.escape(suffix)}", p.name), p)
            for p in self.checkpoint.glob("*")
        )
        return {int(match[1]): path for match, path in names if match}
