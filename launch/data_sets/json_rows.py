"""The rows of a JSON file, each with the number of its line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .columns import BadLine, has_known_columns, without_repeats

_GAP = re.compile(r"\s*")
# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(
    strict=False, parse_constant=lambda _: None, object_pairs_hook=without_repeats
)


def read_json_rows(file: TextIO) -> Iterator[tuple[int, Any]]:
    """An object a line, which is streamed; or else arrays and objects in any layout."""
    number, first = next(
        ((number, line) for number, line in enumerate(file, 1) if line.strip()), (0, "")
    )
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
            raise BadLine(
                first_line + place - 1, f"not JSON ({error.msg}, column {error.colno})"
            ) from None
        except (RecursionError, ValueError) as error:
            raise BadLine(line, str(error)) from None
        if in_array:
            yield line, {"text": value} if isinstance(value, str) else value
        else:
            yield from ((line, row) for row in (_wrapped(value) if unwraps else [value]))
    if in_array:
        raise BadLine(line, "the file ends inside an array")


def _wrapped(value: Any) -> list:
    """The rows of {"version": 1, "data": [...]}."""
    if isinstance(value, dict) and not has_known_columns(value):
        lists = [
            x
            for x in value.values()
            if x and type(x) is list and type(x[0]) is dict and has_known_columns(x[0])
        ]
        return lists[0] if len(lists) == 1 else [value]
    return [value]
