"""The rows of a CSV or TSV file, each with the number of its line. Every cell is text, but for a list of messages."""

import csv
import json
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from .columns import BadLine, has_known_columns, plain_name

_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*["'](role|from)["']\s*:.*\}\s*\]\s*""", re.DOTALL | re.IGNORECASE
)
_NEEDLESS_QUOTES = re.compile(r'(?:^|\t)("[^"\t,;]+")(?:\t|$)')
_TSV_ADVICE = "TSV has no one rule for quotes, so save the file as CSV or JSON Lines"


def read_table(file: TextIO, delimiter: str = ",") -> Iterator[tuple[int, Any]]:
    """The header shows the delimiter. `delimiter` serves where it has only one column."""
    csv.field_size_limit(sys.maxsize)
    number, header = _find_header(file)
    delimiter, names = columns_in(header, delimiter)
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise BadLine(number, "two columns have the same name")
    quotes_every_text = _NEEDLESS_QUOTES.search(header) is not None
    check_quotes = delimiter == "\t" and not quotes_every_text

    lines: list[str] = []  # of the row in hand

    def next_line() -> str:
        lines.append(file.readline())
        return lines[-1]

    number += 1
    try:
        for cells in csv.reader(
            iter(next_line, ""),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=f"{delimiter} " in header,
        ):
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(
                    f"{len(cells)} cells under {len(names)} names; put a text with {delimiter!r} in quotes"
                )
            if check_quotes:
                _refuse_ambiguous_quotes(lines, cells, len(names))
            if any(cell.strip() for cell in cells):
                padded = cells + [""] * len(names)
                yield (
                    number,
                    {name: _value(name, cell) for name, cell in zip(names, padded, strict=False)},
                )
            number += len(lines)
            lines.clear()
    except csv.Error as error:
        raise BadLine(
            number, f"not a table ({error})" + (f"; {_TSV_ADVICE}" if check_quotes else "")
        ) from None
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        raise BadLine(number, str(error)) from None


def columns_in(header: str, delimiter: str = ",") -> tuple[str, list[str]]:
    """The delimiter, and the names."""
    readings = [(mark, _names(header, mark)) for mark in delimiter + ",;\t|"]
    return max(readings, key=lambda reading: (has_known_columns(reading[1]), len(reading[1])))


def _names(header: str, delimiter: str) -> list[str]:
    return list(
        map(plain_name, next(csv.reader([header], delimiter=delimiter, skipinitialspace=True)))
    )


def _find_header(file: TextIO) -> tuple[int, str]:
    """Its number and its line, after any title or Excel's `sep=;`."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    first = next(lines, (0, "text"))
    for number, line in chain([first], islice(lines, 9)):
        if line.lstrip().startswith("```"):
            raise BadLine(
                number, "the table stands in a Markdown fence; remove the two lines with ```"
            )
        names = list(filter(None, columns_in(line)[1]))
        if len(names) > 1 or has_known_columns(names):
            return number, line
    raise BadLine(
        first[0],
        f"a table needs a header with columns such as text or prompt, got {first[1][:40]!r}",
    )


def _refuse_ambiguous_quotes(lines: list[str], cells: list[str], width: int) -> None:
    """Spreadsheets put quotes around a cell of a TSV file, and for most other programs a quote is only text."""
    if len(lines) == 1 and (found := _NEEDLESS_QUOTES.search(lines[0])):
        raise ValueError(
            f"the quotes in {found[1][:40]} may be a part of the text, or only enclose it. {_TSV_ADVICE}"
        )
    filled = [line for line in lines if line.strip()]
    fitting = [line for line in filled if line.count("\t") == width - 1]
    may_hold_rows = any("\n" in cell and ("\t" in cell or width == 1) for cell in cells)
    if may_hold_rows and 2 * len(fitting) >= len(filled):
        raise ValueError(
            f"a quote here and one {len(lines) - 1} lines on may enclose one cell, or be text in rows of their own. "
            + _TSV_ADVICE
        )


def _value(name: str, cell: str) -> Any:
    if name not in ("prompt", "completion", "messages") or not _MESSAGES.fullmatch(cell):
        return cell
    try:
        return json.loads(cell, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f'"{name}" looks like a list of messages, and is not JSON ({error.msg})'
        ) from None
