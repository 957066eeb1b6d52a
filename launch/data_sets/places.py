"""Find the files that a `data` entry stands for."""

import glob
import re
from pathlib import Path

from ..ranks import say
from .hub import HUB_NAME

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jl")
TABLE_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq")
_ROW_SUFFIXES = JSON_SUFFIXES + TABLE_SUFFIXES + PARQUET_SUFFIXES
_DOCUMENT_SUFFIXES = (".txt", ".md")

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|_success", re.IGNORECASE)
_LEFTOVER = re.compile(
    r".*\.(bak|backup|old|orig|tmp|swp|part|crdownload|lock|pyc)"
    r"|.*~|~\$.*|#.*#"  # from editors
    r"|desktop\.ini|thumbs\.db|.*:zone\.identifier",  # from Windows
    re.IGNORECASE,
)
_MOST_LISTED = 8  # names in one message


def locate(name: str, key: str, *folders: Path) -> list[str]:
    """Return the absolute paths that a file's name, a folder's name or a pattern stands for.

    They come from the working directory, or else from the first of `folders` that has any. A name
    on the hub is returned as it is. `key` is the setting that holds the name, for messages.
    """
    given = Path(name).expanduser()
    for folder in (Path(), *folders):
        if (folder / given).is_file():
            return [str((folder / given).resolve())]
        files = _files_matching(given, folder)
        if files:
            data = _data_among(files, origin=f"{key} names {name}")
            resolved = [str(file.resolve()) for file in data]
            return list(dict.fromkeys(resolved))
    if HUB_NAME.fullmatch(name):
        return [name]
    raise FileNotFoundError(
        f"{key} names {name}, which is no file; a data set on the hub is written as name:split"
    )


def suffix_of(path: Path) -> str:
    """Return the suffix that says how to read the file: in lower case, and before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_matching(given: Path, folder: Path) -> list[Path]:
    """List each file once. A name that exists is no pattern, even if it has brackets."""
    if (folder / given).exists():
        return _files_in(folder / given)
    files = []
    for match in sorted(glob.glob(str(given), root_dir=folder, recursive=True)):
        files += _files_in(folder / match)
    return list(dict.fromkeys(files))


def _files_in(path: Path) -> list[Path]:
    """List the files at or under `path`. A folder from `save_to_disk` counts as one file."""
    if not path.is_dir():
        return [path]
    if (path / "state.json").exists() and any(path.glob("*.arrow")):
        return [path]
    if (path / "dataset_dict.json").exists():
        raise ValueError(
            f"{path} holds several splits; name the folder of one, such as {path / 'train'}"
        )
    files = []
    for child in sorted(path.iterdir()):
        if not child.name.startswith((".", "__MACOSX")):
            files += _files_in(child)
    return files


def _data_among(files: list[Path], origin: str) -> list[Path]:
    """Keep the files that are data, and name the others.

    Backups and the system's own files are never data. Where some files hold rows, only those and
    plain documents are.
    """
    kept = [file for file in files if not _LEFTOVER.fullmatch(file.name)]
    candidates = [file for file in kept if not _ABOUT_THE_DATA.fullmatch(file.name)]
    if any(_holds_rows(file) for file in candidates):
        kept = [
            file
            for file in candidates
            if _holds_rows(file) or suffix_of(file) in _DOCUMENT_SUFFIXES
        ]

    kept_set = set(kept)
    skipped = [file.name for file in files if file not in kept_set]
    listed = ", ".join(skipped[:_MOST_LISTED])
    if len(skipped) > _MOST_LISTED:
        listed += f" and {len(skipped) - _MOST_LISTED} more"
    if not kept:
        raise ValueError(f"{origin}, which has only {listed}; name each file that is data")
    if skipped:
        say(f"{origin}; skipped {listed}. Name a file by itself if it is data")
    return kept


def _holds_rows(path: Path) -> bool:
    return path.is_dir() or suffix_of(path) in _ROW_SUFFIXES
