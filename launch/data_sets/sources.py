"""Read a source a row at a time: a file, a folder from `save_to_disk`, or a data set on the hub.

A source is an absolute path or a name on the hub, as `places.locate` returns them.
"""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from ..text import PIECE
from .arrow import read_parquet, read_saved
from .columns import BadLine, has_known_columns
from .hub import HubSet, Rows
from .json_rows import read_json_rows
from .places import JSON_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES, suffix_of
from .tables import columns_in, read_table

_COLUMN_NAME = re.compile(r"\w([\w -]{0,30}\w)?")
_START_OF_JSON = re.compile(r'(\[\s*)?\{\s*"|\[\s*["\[\d]')
_SAMPLE_ROWS = 20  # that must look like a table


class Document(NamedTuple):
    """A whole file of text, which stands in for a row."""

    pieces: Iterator[str]


def version_of(source: str, as_released: bool = False) -> tuple:
    """Return a value that changes when the source does.

    With `as_released`, a set on the hub is known as token files of formats 1 and 2 know it.
    """
    path = Path(source)
    if path.is_absolute():
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return tuple((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)

    with _naming_errors(source):
        hub_set = HubSet(source)
        if as_released:
            return source, hub_set.fingerprint()
        splits = hub_set.text_files()
        if splits is None:
            return source, hub_set.fingerprint()
    files = [file for split in splits.values() for file in split]
    return source, [version_of(str(file.absolute())) for file in files]


def read(source: str, may_be_document: bool = True) -> Rows:
    """Yield each row of the source with its place.

    A file whose name says nothing is judged by its content if it `may_be_document`, and is
    otherwise read as JSON.
    """
    path = Path(source)
    if not path.is_absolute():
        with _naming_errors(source):
            yield from HubSet(source).rows(_read_text_file)
    elif path.is_dir() or suffix_of(path) in PARQUET_SUFFIXES:
        with _naming_errors(source):
            rows = read_saved(path) if path.is_dir() else read_parquet(path)
            for number, row in enumerate(rows, 1):
                yield f"{source}, row {number}", row
    else:
        yield from _read_text_file(path, suffix_of(path), may_be_document)


@contextmanager
def _naming_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {source}: {error}") from None


def _read_text_file(path: Path, suffix: str, may_be_document: bool = False) -> Rows:
    try:
        with _open_text(path) as file:
            if suffix not in JSON_SUFFIXES + TABLE_SUFFIXES:
                suffix = _suffix_by_content(file) if may_be_document else ".json"
            if suffix == ".txt":
                yield str(path), Document(_pieces_of(file))
                return
            for line, row in _read_rows(file, suffix):
                yield f"{path}, line {line}", row
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason})") from None
    except BadLine as error:
        raise ValueError(f"{path}, line {error.number}: {error.problem}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return open(path, encoding="utf-8-sig")


def _pieces_of(file: TextIO) -> Iterator[str]:
    while piece := file.read(PIECE):
        yield piece


def _read_rows(file: TextIO, suffix: str) -> Iterator[tuple[int, object]]:
    if suffix in JSON_SUFFIXES:
        return read_json_rows(file)
    if suffix == ".tsv":
        return read_table(file, "\t")
    return read_table(file, ",")


def _suffix_by_content(file: TextIO) -> str:
    """Choose how to read a file whose name says nothing, and rewind it.

    Rows with no column that we know are then refused, and not learned as raw text.
    """
    start = file.read(PIECE).lstrip()
    file.seek(0)
    if "\0" in start:
        line = start.count("\n", 0, start.index("\0")) + 1
        raise BadLine(line, "this is no UTF-8 text, since it has a zero byte")
    if _START_OF_JSON.match(start) and _begins_with_json_row(file):
        return ".json"
    if _is_table([line for line in start.splitlines() if line.strip()]):
        return ".csv"
    return ".txt"


def _begins_with_json_row(file: TextIO) -> bool:
    try:
        _, first = next(read_json_rows(file), (0, None))
    except BadLine:
        first = None
    file.seek(0)
    return isinstance(first, dict | list)


def _is_table(lines: list[str]) -> bool:
    """Return whether the first line has known columns, or bare names above rows of that width."""
    if len(lines) < 2:
        return False
    delimiter, names = columns_in(lines[0])
    if len(names) < 2:
        return False
    if has_known_columns(names):
        return True

    if len(lines) > 3:
        lines = lines[:-1]  # the last one may have been cut short
    header, *rows = islice(csv.reader(lines, delimiter=delimiter), _SAMPLE_ROWS)
    has_bare_names = all(_COLUMN_NAME.fullmatch(name) for name in header)
    return len(rows) > 1 and has_bare_names and all(len(row) == len(header) for row in rows)
