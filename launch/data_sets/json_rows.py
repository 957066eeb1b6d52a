"""The rows of a JSON file, each with the number of its line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .columns import BadLine, has_known_columns, without_repeats

_NOT_SPACE = re.compile(r"\S")
_OBJECT_ON_ONE_LINE = re.compile(r"\s*\{.*\}\s*")
_DECODER = json.JSONDecoder(
    strict=False,
    parse_constant=lambda _: None,  # pandas writes NaN for an empty cell
    object_pairs_hook=without_repeats,
)


def read_json_rows(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Stream a file with an object on each line. Arrays and other layouts are read at once."""
    number, first = _first_filled_line(file)
    if not _OBJECT_ON_ONE_LINE.fullmatch(first):
        yield from _values(first + file.read(), number, unwraps=True)
        return
    yield from _values(first, number, unwraps=True)
    for later, line in enumerate(file, number + 1):
        yield from _values(line, later, unwraps=False)


def _first_filled_line(file: TextIO) -> tuple[int, str]:
    for number, line in enumerate(file, 1):
        if line.strip():
            return number, line
    return 0, ""


def _values(text: str, first_line: int, unwraps: bool) -> Iterator[tuple[int, Any]]:
    """Yield the JSON values in `text`, whose first line has the number `first_line`.

    If it `unwraps`, an outer array or an object around the rows gives its items one by one.
    """
    position = 0
    line = first_line
    counted = 0  # the line breaks before this position are in `line`
    in_array = False
    while character := _NOT_SPACE.search(text, position):
        position = character.start()
        opens_array = not in_array and character[0] == "["
        ends_item = in_array and character[0] in ",]"
        if unwraps and (opens_array or ends_item):
            in_array = character[0] != "]"
            position += 1
            continue

        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            filled_lines = text.rstrip().count("\n") + 1
            bad_line = first_line + min(error.lineno, filled_lines) - 1
            raise BadLine(bad_line, f"not JSON ({error.msg}, column {error.colno})") from None
        except (RecursionError, ValueError) as error:
            raise BadLine(line, str(error)) from None

        if in_array and isinstance(value, str):
            yield line, {"text": value}
        elif unwraps and not in_array:
            for row in _unwrap(value):
                yield line, row
        else:
            yield line, value
    if in_array:
        raise BadLine(line, "the file ends inside an array")


def _unwrap(value: object) -> list:
    """Return the rows inside {"version": 1, "data": [...]}, or else the value as the one row."""
    if isinstance(value, dict) and not has_known_columns(value):
        lists = [item for item in value.values() if _is_list_of_rows(item)]
        if len(lists) == 1:
            return lists[0]
    return [value]


def _is_list_of_rows(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and has_known_columns(value[0])
