"""The files that a `data` entry stands for."""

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

_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|_success", re.IGNORECASE)
_LEFTOVER = re.compile(
    r".*\.(bak|backup|old|orig|tmp|swp|part|crdownload|lock|pyc)|.*~|~\$.*|#.*#|desktop\.ini|thumbs\.db|.*:zone\.identifier",
    re.IGNORECASE,
)


def locate(name: str, key: str, *folders: Path) -> list[str]:
    """The files that `name` stands for, in the first of `folders` that has any; or itself, if it is a hub name."""
    given = Path(name).expanduser()
    for folder in (Path(), *folders):
        if (folder / given).is_file():
            return [str((folder / given).resolve())]
        matches = (
            [given]
            if (folder / given).exists()
            else sorted(glob.glob(str(given), root_dir=folder, recursive=True))
        )
        if found := list(
            dict.fromkeys(file for match in matches for file in _files_in(folder / match))
        ):
            return list(
                dict.fromkeys(
                    str(file.resolve()) for file in _data_among(found, f"{key} names {name}")
                )
            )
    if HUB_NAME.fullmatch(name):
        return [name]
    raise FileNotFoundError(
        f"{key} names {name}, which is no file; a data set on the hub is written as name:split"
    )


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files_in(path: Path) -> list[Path]:
    """A folder from `save_to_disk` counts as one."""
    if not path.is_dir() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        return [path]
    if (path / "dataset_dict.json").exists():
        raise ValueError(
            f"{path} holds several splits; name the folder of one, such as {path / 'train'}"
        )
    inside = [
        each for each in sorted(path.iterdir()) if not each.name.startswith((".", "__MACOSX"))
    ]
    return [file for each in inside for file in _files_in(each)]


def _data_among(files: list[Path], origin: str) -> list[Path]:
    """Backups and the system's own files are no data. Beside files of rows, only those and plain documents are."""
    kept = [file for file in files if not _LEFTOVER.fullmatch(file.name)]
    candidates = [file for file in kept if not _ABOUT.fullmatch(file.name)]
    if any(file.is_dir() or suffix_of(file) in _ROW_SUFFIXES for file in candidates):
        kept = [
            file
            for file in candidates
            if file.is_dir() or suffix_of(file) in _ROW_SUFFIXES + _DOCUMENT_SUFFIXES
        ]

    is_kept = set(kept)
    skipped = [file.name for file in files if file not in is_kept]
    listed = ", ".join(skipped[:8]) + (f" and {len(skipped) - 8} more" if len(skipped) > 8 else "")
    if not kept:
        raise ValueError(f"{origin}, which has only {listed}; name each file that is data")
    if skipped:
        say(f"{origin}; skipped {listed}. Name a file by itself if it is data")
    return kept
