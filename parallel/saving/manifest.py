"""A checkpoint's folder: the manifest that names its shards, and which other shards may be deleted."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .checksums import read_versioned, write_manifest
from .files import move_aside, sync

FORMAT, VERSION, MANIFEST = "tp-attention checkpoint", 2, "checkpoint.json"
SHARDS = "shards-" + "[0-9a-f]" * 8
DISPOSABLE = ".disposable"  # in a folder of shards: it may go once no manifest names it
_KEYS = {"frozen": bool, "shards": str, "files": dict, "optimizer": dict | None, "extra": object}


def read_manifest(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise FileNotFoundError(
            f"{path.parent} holds no complete checkpoint: it has no {path.name}"
        )
    manifest = read_versioned(path, "checkpoint", VERSION)
    fits = all(key in manifest and isinstance(manifest[key], kind) for key, kind in _KEYS.items())  # type: ignore[arg-type]
    if manifest.get("format") != FORMAT or not fits:
        raise ValueError(f"{path} does not describe a {FORMAT}")
    return manifest


def manifests(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The current one, and its copies under other names, each of which keeps its shards."""
    for path in sorted(folder.glob("*.json")):
        with suppress(ValueError, OSError):
            yield path, read_manifest(path)


def begin(data: Path) -> None:
    """Make a folder for new shards, and room for them."""
    sweep(data.parent)
    data.mkdir(parents=True)
    (data / DISPOSABLE).touch()


def commit(data: Path, manifest: dict[str, Any]) -> None:
    """Make `data` the checkpoint of its folder, in one step."""
    path = data.parent / MANIFEST
    sync(data / ".metadata")  # torch syncs it before it has flushed it
    sync(data)
    if path.exists():
        try:
            release(path)
        except ValueError as error:
            warnings.warn(
                f"{error}; it was moved to {move_aside([path], data.parent)}", stacklevel=3
            )
    write_manifest(path, {"format": FORMAT, "version": VERSION, "shards": data.name} | manifest)
    sweep(data.parent)


def release(path: Path) -> None:
    """Let the shards of this manifest go once it has gone."""
    with suppress(FileNotFoundError):
        (path.parent / Path(read_manifest(path)["shards"]).name / DISPOSABLE).touch()


def sweep(folder: Path) -> None:
    """Delete the shards that were replaced or never finished. Any others stay, even without a manifest."""
    named = {manifest["shards"] for _, manifest in manifests(folder)}
    for data in folder.glob(SHARDS):
        if data.name in named:
            (data / DISPOSABLE).unlink(missing_ok=True)
        elif (data / DISPOSABLE).exists() or all(
            path.suffix in (".distcp", ".tmp") for path in data.iterdir()
        ):
            shutil.rmtree(data, ignore_errors=True)  # without `.metadata`, nothing could read it
