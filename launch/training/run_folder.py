"""Look after a run's output folder.

One job at a time works in it, and nothing in it is deleted unless it is ours and outdated.
"""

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

_ORIGIN = ".tp-attention-run"  # a file in final/ that says which run wrote it


class RunFolder:
    """A run's output folder. One process uses it, which during training is the first rank.

    In `checkpoint/`, a kept step is a copy of the manifest, `step-N.json`, or under DeepSpeed a
    folder, `step-N/`.
    """

    def __init__(self, output: str | Path) -> None:
        self.path = Path(output)
        self.checkpoint = self.path / "checkpoint"
        self.final = self.path / "final"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out of the folder, or raise if one is in it."""
        with (self.path / ".lock").open("a") as file, locked(file, f"in {self.path}"):
            yield

    def progress(self) -> dict[str, Any] | None:
        """Return what `find_progress` describes, as of the last checkpoint, if there is one."""
        if tag := latest_tag(self.checkpoint):
            progress = StoredEngine(self.checkpoint / tag).state().get("progress")
        elif (self.checkpoint / MANIFEST).exists():
            progress = read_manifest(self.checkpoint / MANIFEST)["extra"]
        else:
            return None
        if not (isinstance(progress, dict) and "step" in progress and "run" in progress):
            raise ValueError(
                f"{self.checkpoint} holds a checkpoint that `tp-attention train` did not write"
            )
        return progress

    def start_afresh(self) -> None:
        """Move aside whatever looks like a run's files, since it is no part of this run."""
        earlier = [
            *self.checkpoint.glob(SHARDS),
            *self._paths_by_step(suffix="").values(),
            *self._paths_by_step(suffix=".json").values(),
        ]
        for log in (self.path / "metrics.jsonl", self.path / "tensorboard"):
            if log.exists():
                earlier.append(log)
        if not earlier:
            return
        names = ", ".join(str(path.relative_to(self.path)) for path in earlier)
        aside = move_aside(earlier, self.path)
        say(
            f"warning: {self.path} has no whole checkpoint, so this run starts anew; "
            f"moved {names} to {aside}"
        )

    def prune(self, step: int, keep: int) -> None:
        """Leave the last `keep` checkpoints up to `step`, and nothing of killed saves."""
        manifest = self.checkpoint / MANIFEST
        if keep > 1 and manifest.exists():  # a copy holds on to the shards through the next save
            with replacing(self.checkpoint / f"step-{step}.json") as draft:
                shutil.copyfile(manifest, draft)

        saves = self._kept_manifests() | self._sort_out_deepspeed_saves(step)
        older = sorted((number for number in saves if number < step), reverse=True)
        for number in older[keep - 1 :]:
            path = saves[number]
            if path.is_dir():
                shutil.rmtree(path)
            else:
                release(path)
                path.unlink()
        sweep(self.checkpoint)

    def claim_final(self, run_id: str) -> None:
        """Make `final/` this run's. A run may replace its own earlier result, and no other."""
        with suppress(ValueError, OSError):
            if read_versioned(self.final / _ORIGIN, "origin", 1).get("id") == run_id:
                return
        is_taken = self.final.is_file() or (self.final.exists() and any(self.final.iterdir()))
        if is_taken:
            aside = move_aside([self.final], self.path)
            say(f"warning: {self.final} was not written by this run; moved it to {aside}")
        write_manifest(self.final / _ORIGIN, {"version": 1, "id": run_id})

    def _kept_manifests(self) -> dict[int, Path]:
        """Return each `step-N.json` that really is a manifest, by its step."""
        ours = {path for path, _ in manifests(self.checkpoint)}
        candidates = self._paths_by_step(suffix=".json")
        return {number: path for number, path in candidates.items() if path in ours}

    def _sort_out_deepspeed_saves(self, latest_step: int) -> dict[int, Path]:
        """Delete what killed saves have left, and return the whole checkpoints by their step."""
        whole = {}
        for number, path in self._paths_by_step(suffix="").items():
            with suppress(ValueError, OSError):  # then it is the user's, and stays
                if is_unfinished(path):
                    shutil.rmtree(path)
                elif read_layout(path)["version"] == 1 and number > latest_step:
                    shutil.rmtree(path)  # only a killed save gave format 1 a later tag
                elif (path / LAYOUT_FILE).exists():
                    whole[number] = path
        return whole

    def _paths_by_step(self, suffix: str) -> dict[int, Path]:
        """Return whatever is named `step-N` and `suffix` in `checkpoint/`, by N."""
        pattern = re.compile(rf"step-([1-9]\d*){re.escape(suffix)}")
        paths = {}
        for path in self.checkpoint.glob("*"):
            if match := pattern.fullmatch(path.name):
                paths[int(match[1])] = path
        return paths
