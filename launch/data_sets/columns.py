"""The names of the columns and fields that we read, however a file spells them."""

from collections.abc import Collection
from typing import Any

# A row with several of these is read by the first.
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


class BadLine(Exception):
    """A line's number, and what is wrong with it."""


def plain_name(name: str) -> str:
    return name.strip().lower()


def has_known_columns(names: Collection[str]) -> bool:
    """Whether a row with these is one to learn from, or a prompt."""
    plain = set(map(plain_name, names))
    return "prompt" in plain or any(plain.issuperset(shape) for shape in SHAPES)


def with_plain_names(row: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """`row`, in which `Input` has become `input` if that is among the `known`. Other names stay as they are."""
    renamed: dict[str, Any] = {}
    for given, value in row.items():
        name = plain_name(given) if plain_name(given) in known else given
        if renamed.get(name) in (None, ""):
            renamed[name] = value
        elif value not in (None, "", renamed[name]):
            raise ValueError(
                f'"{name}" stands twice with different values, once as "{given}"; keep one'
            )
    return renamed


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For JSON's reader, which would keep only the last of two values."""
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise ValueError(f'"{name}" stands twice with different values; keep one')
    return found
