"""The columns and fields that we read, however a file spells and stores them."""

import json
from collections.abc import Collection
from types import UnionType
from typing import Any

Row = dict[str, Any]

# The sets of columns that make a row one to learn from. A row with several is read by the first.
SHAPES: tuple[tuple[str, ...], ...] = (
    ("messages",),
    ("text",),
    ("input_ids",),
    ("conversations",),
    ("conversation",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
)
MASKS = ("labels", "completion_mask", "assistant_masks", "attention_mask")

# The names that we know in each kind of object.
OF_A_CHAT = ("system", "tools", "chat_template_kwargs")
OF_A_PROMPT = ("prompt", "messages", *OF_A_CHAT)
OF_A_ROW = (
    *(name for shape in SHAPES for name in shape),
    *MASKS,
    *OF_A_CHAT,
    "input",
    "context",
    "history",
)
OF_A_MESSAGE = (
    "role",
    "content",
    "from",
    "value",
    "weight",
    "tool_calls",
    "tool_call_id",
    "reasoning_content",
)

EMPTY = (None, "")  # a table's empty cell is "", and JSON's is null


class BadLine(Exception):
    """A reader's refusal of a line. The caller knows the file, and adds its name."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(number, problem)
        self.number = number
        self.problem = problem


def plain_name(name: str) -> str:
    return name.strip().lower()


def has_known_columns(names: Collection[str]) -> bool:
    """Return whether a row with these columns is one to learn from, or a prompt."""
    plain = {plain_name(name) for name in names}
    return "prompt" in plain or any(plain.issuperset(shape) for shape in SHAPES)


def with_plain_names(row: Row, known: Collection[str]) -> Row:
    """Return the row with `Input` renamed to `input`, if that is `known`. Other names stay."""
    renamed: Row = {}
    for given, value in row.items():
        name = plain_name(given)
        if name not in known:
            name = given
        if renamed.get(name) in EMPTY:
            renamed[name] = value
        elif value not in EMPTY and value != renamed[name]:
            raise ValueError(
                f'"{name}" stands twice with different values, once as "{given}"; keep one'
            )
    return renamed


def without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    """Make an object for JSON's reader, which by itself would keep the last of two values."""
    row: Row = {}
    for name, value in pairs:
        if row.setdefault(name, value) != value:
            raise ValueError(f'"{name}" stands twice with different values; keep one')
    return row


def text_in(row: Row, name: str) -> str:
    """Return a field as text. A whole number counts as text, and a missing field as ""."""
    value = row.get(name)
    if value is None:
        return ""
    if type(value) not in (str, int):
        raise ValueError(f'"{name}" must be a string')
    return str(value)


def objects_in(row: Row, name: str) -> list[Row]:
    """Return a field that must be a list of objects."""
    items = structure_in(row, name, list)
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f'"{name}" must be a list of objects')
    return items


def structure_in(row: Row, name: str, kind: type | UnionType) -> Any:
    """Return a field that must be a list or an object. A table's cell holds one as JSON."""
    value = row.get(name)
    if value in EMPTY:
        return [] if kind is list else {}
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f'"{name}" is a string, and not JSON ({error.msg})') from None
    if not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise ValueError(f'"{name}" must be {expected}')
    return value
