"""A run goes on only as itself."""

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
    mesh: Mesh, settings: Settings, corpus: Corpus, model: dict[str, Any]
) -> dict[str, Any]:
    """The `step` to go on from, and all that is saved with a checkpoint. `model` is the starting model's identity."""
    # These decide which tokens a step sees, so that a step is a position in the data.
    run = {key: getattr(settings, key) for key in ("seed", "batch_size", "sequence_length")}
    run |= {"data": corpus.checksum, "model": model}
    progress, folder = {"id": uuid.uuid4().hex, "step": 0, "run": run}, RunFolder(settings.output)
    with raise_on_all_ranks(mesh.world):
        if mesh.rank == 0 and (saved := folder.progress()):
            _check_same(saved["run"], run, settings, folder.checkpoint)
            progress |= saved
        elif mesh.rank == 0:
            folder.start_afresh()
    # `export` may be run from another folder.
    paths = {
        key: os.path.abspath(x)
        for key in ("model", "tokenizer")
        if os.path.exists(x := vars(settings)[key] or "")
    }
    chats = {key: corpus.notes[key] for key in ("day", "endings")}
    return mesh.world.gather_objects(progress)[0] | {
        "settings": vars(settings) | paths,
        "chats": chats,
    }


def _check_same(
    saved: dict[str, Any], run: dict[str, Any], settings: Settings, folder: Path
) -> None:
    advice = "restore it, or use another output"
    if (folder / "latest").exists() != bool(settings.deepspeed):
        how = "without" if settings.deepspeed else "by"
        raise ValueError(
            f"{folder} was saved {how} DeepSpeed; set deepspeed as before, or use another output"
        )
    if isinstance(saved["model"], str):  # a run of the first release knows only its name
        run = run | {"model": Path(settings.model).name}
    for key in run:
        if isinstance(run[key], dict):
            if reason := difference(saved[key], run[key]):
                raise ValueError(
                    f"{key} differs from that of the run in {folder}: {reason}; {advice}"
                )
        elif saved[key] != run[key]:
            raise ValueError(f"{key} differs from that of the run in {folder}; {advice}")
