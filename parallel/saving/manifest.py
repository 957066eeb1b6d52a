"""A checkpoint's folder: the manifest that names its shards, and which shards may be deleted.

Each save writes its shards into a new folder. Replacing the manifest then switches to them in one
step, and only after that do the old shards go.
"""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Any

from .boxes import INDEX
from .checksums import read_versioned, write_manifest
from .files import move_aside, sync

FORMAT = "tp-attention checkpoint"
VERSION = 2
MANIFEST = "checkpoint.json"
SHARDS = "shards-" + "[0-9a-f]" * 8  # The glob pattern for folders of shards.
DISPOSABLE = ".disposable"  # A folder of shards with this file may go once no manifest names it.

_REQUIRED_FIELDS: dict[str, type | UnionType] = {
    "frozen": bool,
    "shards": str,
    "files": dict,
    "optimizer": dict | None,
    "extra": object,
}


def read_manifest(path: Path) -> dict[str, Any]:
    """Read a checkpoint's manifest, and refuse a file that is missing, damaged or another kind."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path.parent} holds no complete checkpoint: it has no {path.name}"
        )
    manifest = read_versioned(path, "checkpoint", VERSION)
    has_all_fields = all(
        name in manifest and isinstance(manifest[name], kind)
        for name, kind in _REQUIRED_FIELDS.items()
    )
    if manifest.get("format") != FORMAT or not has_all_fields:
        raise ValueError(f"{path} does not describe a {FORMAT}")
    return manifest


def manifests(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the current manifest and its copies under other names. Each keeps its shards alive."""
    for path in sorted(folder.glob("*.json")):
        with suppress(ValueError, OSError):
            yield path, read_manifest(path)


def begin(shards_folder: Path) -> None:
    """Make a folder for new shards, after deleting those that are no longer needed."""
    sweep(shards_folder.parent)
    shards_folder.mkdir(parents=True)
    (shards_folder / DISPOSABLE).touch()


def commit(shards_folder: Path, manifest: dict[str, Any]) -> None:
    """Make these shards the checkpoint of the folder around them, in one step."""
    folder = shards_folder.parent
    path = folder / MANIFEST
    sync(shards_folder / INDEX)  # torch syncs this file before it has flushed it.
    sync(shards_folder)
    if path.exists():
        try:
            release(path)
        except ValueError as error:
            aside = move_aside([path], folder)
            warnings.warn(f"{error}; it was moved to {aside}", stacklevel=3)
    header = {"format": FORMAT, "version": VERSION, "shards": shards_folder.name}
    write_manifest(path, header | manifest)
    sweep(folder)


def release(path: Path) -> None:
    """Allow the shards of the manifest at `path` to be deleted once that manifest has gone."""
    with suppress(FileNotFoundError):
        name = Path(read_manifest(path)["shards"]).name
        (path.parent / name / DISPOSABLE).touch()


def sweep(folder: Path) -> None:
    """Delete the shards that were replaced or never finished. Others stay, even if unnamed."""
    in_use = {manifest["shards"] for _, manifest in manifests(folder)}
    for shards_folder in folder.glob(SHARDS):
        marker = shards_folder / DISPOSABLE
        if shards_folder.name in in_use:
            marker.unlink(missing_ok=True)
        elif marker.exists() or _is_unfinished(shards_folder):
            shutil.rmtree(shards_folder, ignore_errors=True)


def _is_unfinished(shards_folder: Path) -> bool:
    """Return whether the folder has only shards and no index, so that nothing could read it."""
    return all(path.suffix in (".distcp", ".tmp") for path in shards_folder.iterdir())
