"""Write files so that they are whole or absent, and name the file when reading or writing fails."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

DRAFT = ".tp-attention-draft"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path for a draft. Once the draft is on disk, it moves onto `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with writing(path):
            yield draft
            sync(draft)
            draft.replace(path)
            sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def drafting(folder: str | os.PathLike) -> Iterator[Path]:
    """Yield an empty folder for drafts. Once all of them are on disk, they move into `folder`.

    Until then, `folder` keeps what it holds.
    """
    folder = Path(folder)
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # A save that was killed may have left one.
    draft.mkdir(parents=True)
    try:
        with writing(folder):
            yield draft
            files = sorted(path for path in draft.rglob("*") if path.is_file())
            for path in files:
                sync(path)
        for path in files:
            target = folder / path.relative_to(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def writing(path: str | os.PathLike) -> Iterator[None]:
    """Turn any library's failure to write, as on a full disk, into an OSError that names `path`."""
    try:
        yield
    except Exception as error:
        # torch.save hides the OSError behind a RuntimeError.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, OSError) and cause.errno and not cause.filename:
            raise OSError(f"cannot write {path}: {cause.strerror}") from None
        if type(error) in (Exception, SafetensorError):  # Libraries in Rust raise these.
            raise OSError(f"cannot write {path}: {error}") from None
        raise


def move_aside(paths: list[Path], parent: Path) -> Path:
    """Move `paths`, which are in the way, into a new folder under `parent`, and return that."""
    number = 1
    while (parent / f"earlier-{number}").exists():
        number += 1
    aside = parent / f"earlier-{number}"
    for path in paths:
        target = aside / path.relative_to(parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    return aside


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, would survive a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_safetensors(path: str | os.PathLike) -> safe_open:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is no safetensors file ({error})") from None


def write_safetensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    with writing(path):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)


def write_pickle(value: object, path: Path) -> None:
    # torch gets an open file, because given a path it would not say why a write failed.
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(value, file)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise a ValueError that names the file."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds no JSON object")
    return value
