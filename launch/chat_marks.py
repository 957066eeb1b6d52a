"""Marks in a conversation's messages, which show where a chat template has put each text.

A mark is a number between two of Unicode's non-characters, so no real text has one.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .text import shared_length

Message = dict[str, Any]

_MARK = re.compile("\ufdd1(\\d+)\ufdd2")
_TAG = re.compile(r"<[^<>\s]*>")
_LETTER = re.compile(r"[^\W_]")
_TEXT_FIELDS = ("reasoning_content", "reasoning", "thinking", "content")


def mark(number: int) -> str:
    return f"\ufdd1{number}\ufdd2"


def with_changed_calls(message: Message, key: str, change: Callable[[Any], str]) -> Message:
    """Return the message with that field of each tool call's function changed."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        calls.append(call | {"function": function | {key: change(function[key])}})
    if not calls:
        return message
    return message | {"tool_calls": calls}


class MarkedMessages:
    """A copy of a conversation with marks in each of its texts and in each called tool's name."""

    def __init__(self, messages: list[Message]) -> None:
        self.owners: list[int] = []  # for each mark, the index of its message
        self.messages = [self._mark_message(each, index) for index, each in enumerate(messages)]

    def _mark_message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        for key in _TEXT_FIELDS:
            if isinstance(message.get(key), str):
                marked[key] = self._mark_text(message[key], index)
        return with_changed_calls(marked, "name", lambda name: self._mark_text(name, index))

    def _mark_text(self, text: str, index: int) -> str:
        for position in sorted(_positions_for_marks(text), reverse=True):
            text = text[:position] + mark(len(self.owners)) + text[position:]
            self.owners.append(index)
        return text


def _positions_for_marks(text: str) -> set[int]:
    """Return the positions after the first and the last letter outside tags.

    Templates strip a text's ends and look for its tags, and a mark must disturb neither.
    """
    without_tags = _TAG.sub(lambda tag: " " * len(tag[0]), text)
    first = _LETTER.search(without_tags)
    last = _LETTER.search(without_tags[::-1])
    if first and last:
        return {first.end(), len(text) - last.start()}
    if text.strip():
        return {len(text.rstrip())}
    return set()


@dataclass
class Rendering:
    """A conversation's real text, and where in it each mark that the template kept would stand."""

    text: str
    positions: dict[int, int]  # by the mark's number

    @classmethod
    def align(cls, text: str, marked_text: str) -> "Rendering":
        """Find each mark's first position by the text before it.

        The two renderings differ by more than the marks if those have changed what the template
        does. Then only the end of the text before a mark is found.
        """
        positions: dict[int, int] = {}
        parts = _MARK.split(marked_text)  # text, a mark's number, text, and so on
        position = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            found = text.find(before, position)
            while found < 0:
                before = before[(len(before) + 1) // 2 :]
                found = text.find(before, position)
            position = found + len(before)
            positions.setdefault(int(number), position)
        return cls(text, positions)

    def positions_of(self, marked_text: str) -> list[int]:
        """Return where the marks of `marked_text` stand, leaving out those that were dropped."""
        numbers = map(int, _MARK.findall(marked_text))
        return [self.positions[number] for number in numbers if number in self.positions]

    def follow(self, exchange: str) -> tuple[int, bool]:
        """Follow the text for as long as it goes on as `exchange` does after its last mark.

        `exchange` is a marked rendering of a few of the messages. Returns the position that was
        reached, and whether all of `exchange` has matched.
        """
        position = 0
        rest = exchange
        kept = [each for each in _MARK.finditer(exchange) if int(each[1]) in self.positions]
        if kept:
            last = max(kept, key=lambda each: self.positions[int(each[1])])
            position = self.positions[int(last[1])]
            rest = exchange[last.end() :]
        rest = _MARK.sub("", rest)
        length = shared_length(self.text[position : position + len(rest)], rest)
        return position + length, length == len(rest)
