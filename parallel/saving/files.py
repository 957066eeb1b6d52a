"""Files that are whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

DRAFT = ".tp-attention-draft"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path, and once the draft is on disk move it onto `path` in one step."""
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
    """Yield an empty folder. What `folder` holds stays until all files in that one are on disk, and they move in."""
    draft = Path(folder, DRAFT)
    shutil.rmtree(draft, ignore_errors=True)  # a killed save's
    draft.mkdir(parents=True)
    try:
        with writing(draft.parent):
            yield draft
            files = sorted(path for path in draft.rglob("*") if path.is_file())
            for path in files:
                sync(path)
        for path in files:
            (target := draft.parent / path.relative_to(draft)).parent.mkdir(
                exist_ok=True, parents=True
            )
            path.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def writing(path: str | os.PathLike) -> Iterator[None]:
    """A failed write, such as to a full disk, becomes an `OSError` with the file's name, whichever library made it."""
    try:
        yield
    except Exception as error:
        cause = (
            error.__context__ if isinstance(error, RuntimeError) else error
        )  # torch.save hides it
        if isinstance(cause, OSError) and cause.errno and not cause.filename:
            raise OSError(f"cannot write {path}: {cause.strerror}") from None
        if type(error) in (Exception, SafetensorError):  # from Rust
            raise OSError(f"cannot write {path}: {error}") from None
        raise


def move_aside(paths: list[Path], parent: Path) -> Path:
    """Move what is in the way into a new folder under `parent`, and return that."""
    aside = next(path for number in count(1) if not (path := parent / f"earlier-{number}").exists())
    for path in paths:
        target = aside / path.relative_to(parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    return aside


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, would survive a power cut."""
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
    with (
        replacing(path) as draft,
        draft.open("wb") as file,
    ):  # given a path, torch would not say why it failed
        torch.save(value, file)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds no JSON object")
    return value
