"""What a `data` entry names, read a row at a time: files, folders, globs, and data sets on the hub."""

import csv
import glob
import gzip
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ...optional import require
from ..text import PIECE
from .rows import has_known_columns

_JSON, _TABLES, _ARROW = (".json", ".jsonl", ".ndjson", ".jl"), (".csv", ".tsv"), (".parquet", ".pq")
_HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?::([\w.-]+))?:(\w[\w.+-]*(?:\[[-\d%:]*\])?)")
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|_success", re.IGNORECASE)
_GAP = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # pandas writes NaN for an empty cell
Rows = Iterator[tuple[str, object]]  # each with its place, for messages


class Document(NamedTuple):
    """A whole file of text."""

    pieces: Iterator[str]


def locate(name: str, key: str, *folders: Path) -> list[str]:
    """The files that `name` stands for, in the first of `folders` that has any; or itself, if it is a hub name."""
    for folder in (Path(), *folders):
        path = folder / Path(name).expanduser()
        found = (
            [name]
            if path.exists()
            else sorted(glob.glob(str(Path(name).expanduser()), root_dir=folder, recursive=True))
        )
        if files := [file for each in found for file in _files_in(folder / Path(each).expanduser())]:
            return list(dict.fromkeys(str(file.resolve()) for file in files))
    if _HUB_NAME.fullmatch(name):
        return [name]
    raise FileNotFoundError(f"{key} names {name}, which is no file; a data set on the hub is written as name:split")


def version_of(source: str) -> tuple:
    """Changes when the source does."""
    if not Path(source).is_absolute():
        return source, _load(source)._fingerprint
    files = sorted(Path(source).iterdir()) if Path(source).is_dir() else [Path(source)]
    return tuple((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def read(source: str, warn: Callable[[str, str], None] | None) -> Rows:
    """Without `warn`, a file is never taken for a document: what is no table by its name is JSON."""
    path = Path(source)
    if not path.is_absolute() or path.is_dir() or _suffix(path) in _ARROW:
        for number, row in enumerate(_load(source), 1):
            yield f"{source}, row {number}", _without_gaps(row)
        return
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            for line, row in _reader(path, file, warn)(file):
                yield f"{source}, line {line}" if line else source, row
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text ({error.reason})") from None
    except _BadLine as error:
        raise ValueError(f"{source}, line {error.args[0]}: {error.args[1]}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{source} is damaged: {error}") from None


class _BadLine(Exception):
    """Its number, and what is wrong."""


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):  # from `save_to_disk`
        return [path]
    if (path / "dataset_dict.json").exists():
        raise ValueError(f"{path} holds several splits; name the folder of one, such as {path / 'train'}")
    inside = [each for each in sorted(path.iterdir()) if not each.name.startswith((".", "__MACOSX"))]
    files = [file for each in inside for file in _files_in(each)]
    has_rows = any(_suffix(file) in _JSON + _TABLES + _ARROW and not _ABOUT.fullmatch(file.name) for file in files)
    return [file for file in files if not (has_rows and _ABOUT.fullmatch(file.name))]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _reader(
    path: Path, file: TextIO, warn: Callable[[str, str], None] | None
) -> Callable[[TextIO], Iterator[tuple[int, Any]]]:
    """By the name, or else by the first lines."""
    if _suffix(path) in _JSON + _TABLES or warn is None:
        return _table if _suffix(path) in _TABLES else _json
    start, first = file.read(PIECE).lstrip(), None
    file.seek(0)
    if re.match(r'(\[\s*)?\{\s*"|\[\s*["\[\d]', start):
        with suppress(_BadLine):
            first = next(_json(file), (0, None))[1]
        file.seek(0)
    lines = list(filter(str.strip, start.splitlines()))
    if isinstance(first, dict) and has_known_columns(first):
        return _json
    if len(lines) > 1 and _columns(lines[0])[1][1:] and has_known_columns(_columns(lines[0])[1]):
        return _table
    widths = [
        {len(row) for row in islice(csv.reader(lines[: max(3, len(lines) - 1)], delimiter=mark), 20)} for mark in ",;\t"
    ]
    is_table = len(lines) > 2 and any(len(each) == 1 and each != {1} for each in widths)
    if isinstance(first, dict | list) or (first is not None and start.rstrip().endswith("]")) or is_table:
        warn("files look like JSON or a table, with no column that we know, and are learned as raw text", str(path))
    return lambda file: iter([(0, Document(iter(lambda: file.read(PIECE), "")))])


def _json(file: TextIO) -> Iterator[tuple[int, Any]]:
    """An object a line, which is streamed; or else arrays and objects in any layout."""
    number, first = next(((number, line) for number, line in enumerate(file, 1) if line.strip()), (0, ""))
    if not re.fullmatch(r"\s*\{.*\}\s*", first):
        yield from _values(first + file.read(), number, True)
        return
    yield from _values(first, number, True)
    for later, line in enumerate(file, number + 1):
        yield from _values(line, later, False)


def _values(text: str, line: int, unwraps: bool) -> Iterator[tuple[int, Any]]:
    """The values of `text`, which begins in that `line`; if it `unwraps`, the items of an outer array, one by one."""
    at, counted, first_line, in_array = 0, 0, line, False
    while (at := _GAP.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if unwraps and text[at] in (",]" if in_array else "["):
            at, in_array = at + 1, text[at] != "]"
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            place = min(error.lineno, text.rstrip().count("\n") + 1)
            raise _BadLine(first_line + place - 1, f"not JSON ({error.msg}, column {error.colno})") from None
        except (RecursionError, ValueError) as error:
            raise _BadLine(line, str(error)) from None
        if in_array:
            yield line, {"text": value} if isinstance(value, str) else value
        else:
            yield from ((line, row) for row in (_wrapped(value) if unwraps else [value]))
    if in_array:
        raise _BadLine(line, "the file ends inside an array")


def _wrapped(value: Any) -> list:
    """The rows of {"version": 1, "data": [...]}."""
    if isinstance(value, dict) and not has_known_columns(value) and "prompt" not in value:
        lists = [x for x in value.values() if x and type(x) is list and type(x[0]) is dict and has_known_columns(x[0])]
        return lists[0] if len(lists) == 1 else [value]
    return [value]


def _columns(header: str) -> tuple[str, list[str]]:
    """The delimiter, and the names."""
    readings = [(mark, [n.strip().lower() for n in next(csv.reader([header], delimiter=mark))]) for mark in ",;\t|"]
    return max(readings, key=lambda reading: (has_known_columns(reading[1]), len(reading[1])))


def _header(file: TextIO) -> tuple[int, str]:
    """Its number and its line, after any title or Excel's `sep=;`."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    first = next(lines, (0, "text"))
    for number, line in chain([first], islice(lines, 9)):
        names = list(filter(None, _columns(line)[1]))
        if len(names) > 1 or (has_known_columns(names) and number == first[0]):
            return number, line
    raise _BadLine(first[0], f"a table needs a header with columns such as text or instruction, got {first[1][:40]!r}")


def _table(file: TextIO) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(sys.maxsize)
    skipped, header = _header(file)
    mark, names = _columns(header)
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise _BadLine(skipped, "two columns have the same name")
    rows, line = csv.reader(file, delimiter=mark, strict=True, skipinitialspace=f"{mark} " in header), skipped + 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise _BadLine(line, f"{len(cells)} cells under {len(names)} names; put a text with {mark!r} in quotes")
            if any(cell.strip() for cell in cells):
                yield line, dict(zip(names, cells + [""] * len(names), strict=False))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise _BadLine(line, f"not a table ({error})") from None


def _load(source: str) -> Any:
    datasets = require("datasets")
    try:
        if hub := _HUB_NAME.fullmatch(source):
            return datasets.load_dataset(hub[1], hub[2], split=hub[3])
        if Path(source).is_dir():
            return datasets.load_from_disk(source)
        batches = require("pyarrow.parquet", "datasets").ParquetFile(source).iter_batches(256)
        return (row for batch in batches for row in batch.to_pylist())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {source}: {error}") from None


def _without_gaps(value: Any) -> Any:
    """Arrow gives every object the fields of all, as None."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return [_without_gaps(item) for item in value] if isinstance(value, list) else value
