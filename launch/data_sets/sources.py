"""Read a source a row at a time: a file, a folder from `save_to_disk`, or a data set on the hub."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..text import PIECE
from .arrow import read_parquet, read_saved
from .columns import BadLine, has_known_columns
from .hub import HubSet, Rows
from .json_rows import read_json_rows
from .places import JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES, suffix_of
from .tables import columns_in, read_table

_COLUMN_NAME = re.compile(r"\w([\w -]{0,30}\w)?")


class Document(NamedTuple):
    """A whole file of text."""

    pieces: Iterator[str]


def version_of(source: str, as_released: bool = False) -> tuple:
    """Changes when the source does. `as_released` is how token files of formats 1 and 2 know a set on the hub."""
    path = Path(source)
    if path.is_absolute():
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return tuple((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    with _naming(source):
        hub_set = HubSet(source)
        splits = None if as_released else hub_set.text_files()
        if splits is None:
            return source, hub_set.fingerprint()
    return source, [version_of(str(file.absolute())) for files in splits.values() for file in files]


def read(source: str, may_be_document: bool = True) -> Rows:
    """Unless it `may_be_document`, a file whose name says nothing is read as JSON."""
    path = Path(source)
    if not path.is_absolute():
        with _naming(source):
            yield from HubSet(source).rows(_read_text_file)
    elif path.is_dir() or suffix_of(path) in PARQUET_SUFFIXES:
        with _naming(source):
            rows = read_saved(path) if path.is_dir() else read_parquet(path)
            yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))
    else:
        yield from _read_text_file(path, suffix_of(path), may_be_document)


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {source}: {error}") from None


def _read_text_file(path: Path, suffix: str, may_be_document: bool = False) -> Rows:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            if suffix not in JSON_SUFFIXES + TABLE_SUFFIXES:
                suffix = _suffix_by_content(file) if may_be_document else ".json"
            if suffix == ".txt":
                yield str(path), Document(iter(lambda: file.read(PIECE), ""))
                return
            rows = (
                read_json_rows(file)
                if suffix in JSON_SUFFIXES
                else read_table(file, "\t" if suffix == ".tsv" else ",")
            )
            yield from ((f"{path}, line {line}", row) for line, row in rows)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason})") from None
    except BadLine as error:
        raise ValueError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _suffix_by_content(file: TextIO) -> str:
    """For a file whose name says nothing. Rows with no column that we know are then refused, and not learned raw."""
    start = file.read(PIECE).lstrip()
    file.seek(0)
    if "\0" in start:
        raise BadLine(
            start.count("\n", 0, start.index("\0")) + 1,
            "this is no UTF-8 text, since it has a zero byte",
        )
    first: Any = None
    if re.match(r'(\[\s*)?\{\s*"|\[\s*["\[\d]', start):
        with suppress(BadLine):
            first = next(read_json_rows(file), (0, None))[1]
        file.seek(0)
    if isinstance(first, dict | list):
        return ".json"
    return ".csv" if _is_table(list(filter(str.strip, start.splitlines()))) else ".txt"


def _is_table(lines: list[str]) -> bool:
    """Whether the first has columns that we know, or is a row of bare names above rows of as many cells."""
    if len(lines) < 2:
        return False
    delimiter, names = columns_in(lines[0])
    if len(names) < 2 or has_known_columns(names):
        return len(names) > 1
    header, *rows = islice(csv.reader(lines[: max(3, len(lines) - 1)], delimiter=delimiter), 20)
    return (
        len(rows) > 1
        and all(map(_COLUMN_NAME.fullmatch, header))
        and all(len(row) == len(header) for row in rows)
    )
