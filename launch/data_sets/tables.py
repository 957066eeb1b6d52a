"""The rows of a CSV or TSV file, each with the number of its line.

Every cell is text, except for one that holds a list of messages.
"""

import csv
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from .columns import BadLine, Row, has_known_columns, plain_name

_DELIMITERS = ",;\t|"
_MOST_LINES_TO_HEADER = 10
_COLUMNS_OF_MESSAGES = ("prompt", "completion", "messages")
_LIST_OF_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*["'](role|from)["']\s*:.*\}\s*\]\s*""", re.DOTALL | re.IGNORECASE
)
_NEEDLESS_QUOTES = re.compile(r'(?:^|\t)("[^"\t,;]+")(?:\t|$)')
_TSV_ADVICE = "TSV has no one rule for quotes, so save the file as CSV or JSON Lines"


def read_table(file: TextIO, delimiter: str = ",") -> Iterator[tuple[int, Row]]:
    """Read a table whose header shows the delimiter. `delimiter` serves if it has one column."""
    csv.field_size_limit(sys.maxsize)
    header_number, header = _find_header(file)
    delimiter, names = columns_in(header, delimiter)
    given_names = [name for name in names if name]
    if len(set(given_names)) < len(given_names):
        raise BadLine(header_number, "two columns have the same name")
    quotes_every_text = _NEEDLESS_QUOTES.search(header) is not None
    checks_quotes = delimiter == "\t" and not quotes_every_text

    lines: list[str] = []  # of the row in hand, since a quoted cell may span several

    def recorded_lines() -> Iterator[str]:
        while line := file.readline():
            lines.append(line)
            yield line

    reader = csv.reader(
        recorded_lines(),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in header,
    )
    number = header_number + 1
    try:
        for cells in reader:
            if _has_text(cells[len(names) :]):
                raise ValueError(
                    f"{len(cells)} cells under {len(names)} names; "
                    f"put a text with {delimiter!r} in quotes"
                )
            if checks_quotes:
                _refuse_ambiguous_quotes(lines, cells, len(names))
            if _has_text(cells):
                yield number, _as_row(names, cells)
            number += len(lines)
            lines.clear()
    except csv.Error as error:
        problem = f"not a table ({error})"
        if checks_quotes:
            problem += f"; {_TSV_ADVICE}"
        raise BadLine(number, problem) from None
    except UnicodeDecodeError:  # a ValueError too, but one about the whole file
        raise
    except ValueError as error:
        raise BadLine(number, str(error)) from None


def columns_in(header: str, delimiter: str = ",") -> tuple[str, list[str]]:
    """Return the delimiter that gives known columns, or else the most, and the columns' names."""
    names = {each: _split_header(header, each) for each in delimiter + _DELIMITERS}
    best = max(names, key=lambda each: (has_known_columns(names[each]), len(names[each])))
    return best, names[best]


def _split_header(header: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
    return [plain_name(cell) for cell in cells]


def _find_header(file: TextIO) -> tuple[int, str]:
    """Read up to the header, past any title or Excel's `sep=;`, and return its number and line."""
    filled_lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    skipped = []
    for number, line in islice(filled_lines, _MOST_LINES_TO_HEADER):
        if line.lstrip().startswith("```"):
            problem = "the table stands in a Markdown fence; remove the two lines with ```"
            raise BadLine(number, problem)
        _, names = columns_in(line)
        names = [name for name in names if name]
        if len(names) > 1 or has_known_columns(names):
            return number, line
        skipped.append((number, line))

    if not skipped:  # an empty file is a table without rows
        return 0, "text"
    number, line = skipped[0]
    raise BadLine(
        number, f"a table needs a header with columns such as text or prompt, got {line[:40]!r}"
    )


def _refuse_ambiguous_quotes(lines: list[str], cells: list[str], width: int) -> None:
    """Spreadsheets put quotes around a TSV cell. For most other programs a quote is only text."""
    if len(lines) == 1:
        quoted = _NEEDLESS_QUOTES.search(lines[0])
        if quoted:
            raise ValueError(
                f"the quotes in {quoted[1][:40]} may be a part of the text, or only enclose it. "
                f"{_TSV_ADVICE}"
            )

    filled = [line for line in lines if line.strip()]
    as_wide_as_a_row = [line for line in filled if line.count("\t") == width - 1]
    may_hold_rows = any("\n" in cell and ("\t" in cell or width == 1) for cell in cells)
    if may_hold_rows and 2 * len(as_wide_as_a_row) >= len(filled):
        raise ValueError(
            f"a quote here and one {len(lines) - 1} lines on may enclose one cell, "
            f"or be text in rows of their own. {_TSV_ADVICE}"
        )


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _as_row(names: list[str], cells: list[str]) -> Row:
    """Put the cells under their names. Those that a short row lacks are empty."""
    padded = cells + [""] * len(names)
    return {name: _read_cell(name, cell) for name, cell in zip(names, padded, strict=False)}


def _read_cell(name: str, cell: str) -> str | list:
    if name not in _COLUMNS_OF_MESSAGES or not _LIST_OF_MESSAGES.fullmatch(cell):
        return cell
    try:
        return json.loads(cell, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f'"{name}" looks like a list of messages, and is not JSON ({error.msg})'
        ) from None
