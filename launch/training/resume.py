"""Find where a run goes on, and refuse a checkpoint that belongs to another run."""

import os
import uuid
from pathlib import Path
from typing import Any

from ...inference.identity import difference
from ...parallel.communication.agreement import raise_on_all_ranks
from ...parallel.communication.mesh import Mesh
from ..data_sets.corpus import Corpus
from .run_folder import RunFolder
from .settings import Settings


def find_progress(
    mesh: Mesh, settings: Settings, corpus: Corpus, model_identity: dict[str, Any]
) -> dict[str, Any]:
    """Return the run's progress, which is saved with each checkpoint. Every rank must call it.

    It has these keys:
        id: The run's name with its trackers, and in the folder of its result.
        step: The number of steps done, which is 0 for a new run.
        run: What must stay the same when the run is resumed.
        settings: All settings, for `export`.
        chats: The day that the chat template saw, and the tokens that end a turn.
    """
    run = {
        # The first four decide which tokens a step sees, so that a step is a position in the data.
        "seed": settings.seed,
        "batch_size": settings.batch_size,
        "sequence_length": settings.sequence_length,
        "data": corpus.checksum,
        "model": model_identity,
    }
    progress = {"id": uuid.uuid4().hex, "step": 0, "run": run}
    folder = RunFolder(settings.output)
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0:
            if saved := folder.progress():
                _check_same_run(saved["run"], run, settings, folder.checkpoint)
                progress |= saved
            else:
                folder.start_afresh()
    progress = mesh.world.gather_objects(progress)[0]
    progress["settings"] = _with_absolute_paths(settings)
    progress["chats"] = {"day": corpus.notes["day"], "endings": corpus.notes["endings"]}
    return progress


def _with_absolute_paths(settings: Settings) -> dict[str, Any]:
    """Return the settings as `export` needs them, which may be run from another folder."""
    values = dict(vars(settings))
    for key in ("model", "tokenizer"):
        if values[key] and os.path.exists(values[key]):
            values[key] = os.path.abspath(values[key])
    return values


def _check_same_run(
    saved: dict[str, Any], run: dict[str, Any], settings: Settings, folder: Path
) -> None:
    saved_by_deepspeed = (folder / "latest").exists()
    if saved_by_deepspeed != bool(settings.deepspeed):
        how = "by" if saved_by_deepspeed else "without"
        raise ValueError(
            f"{folder} was saved {how} DeepSpeed; set deepspeed as before, or use another output"
        )
    if isinstance(saved["model"], str):  # a run of the first release knows only its name
        run = run | {"model": Path(settings.model).name}

    advice = "restore it, or use another output"
    for key, value in run.items():
        problem = f"{key} differs from that of the run in {folder}"
        if isinstance(value, dict):
            if reason := difference(saved[key], value):
                raise ValueError(f"{problem}: {reason}; {advice}")
        elif saved[key] != value:
            raise ValueError(f"{problem}; {advice}")
