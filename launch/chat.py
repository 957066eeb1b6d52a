"""A conversation as tokens, and which of them are the assistant's, under any chat template.

The tokens come from one rendering of the whole. Templates move and drop text, so no shorter rendering is taken for a
prefix of it. A second one, with a mark in every message, shows where each has gone. Renderings of one exchange show
what the template writes before and after a reply.
"""

import json
import re
from collections.abc import Callable
from datetime import date
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .text import encoder_for, shared_length

Message = dict[str, Any]
_MARK = re.compile("\ufdd1(\\d+)\ufdd2")  # between non-characters
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEXTS = ("reasoning_content", "reasoning", "thinking", "content")
_ADVICE = "so the model would not see it; name a tokenizer with another template with the key tokenizer, or remove it"
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "f",
        "parameters": {"type": "object", "properties": {}},
    },
}
_TAG, _WORD = re.compile(r"<[^<>\s]*>"), re.compile(r"[^\W_]")


class Labelled(NamedTuple):
    ids: np.ndarray
    learned: np.ndarray
    endings: set[int]  # the control tokens that end the replies
    is_whole: bool  # whether the template has kept all of the assistant's text


class Chat:
    """`day` is what a template takes for today. With `control_tokens`, those in the messages act."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, day: date, control_tokens: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._template = cache(partial(_Template, tokenizer, day, control_tokens))

    def prompt(self, messages: list[Message], options: dict[str, Any] | None = None) -> list[int]:
        """Up to where the assistant's reply would begin."""
        return self._template_for(options or {}).prompt(messages, options)

    def label(self, messages: list[Message], options: dict[str, Any]) -> Labelled:
        """Replies are learned with their end of turn, unless their `weight` is 0. `options` go to the template."""
        return self._template_for(options).label(messages, options)

    def _template_for(self, options: dict[str, Any]) -> "_Template":
        """A tokenizer may have several, and transformers picks one by the tools."""
        tools = options.get("tools")
        return self._template(
            self._tokenizer.get_chat_template(options.get("chat_template"), tools), bool(tools)
        )


class _Template:
    """Every rendering for one conversation, also of a part or of a sample, takes the same template."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        day: date,
        control_tokens: bool,
        source: str,
        has_tools: bool,
    ) -> None:
        self.tokenizer, self.encoder = tokenizer, encoder_for(tokenizer)
        self._source = _TODAY.sub(lambda call: repr(day.strftime(call[2])), source)
        self._as_text: Callable[[str], str] = str if control_tokens else self.encoder.swap
        self._sample_options = (
            {"tools": [_SAMPLE_TOOL]} if has_tools else {}
        )  # some templates fail without any

    def prompt(self, messages: list[Message], options: dict[str, Any] | None = None) -> list[int]:
        text = self._render(
            _each_text(self._as_text, messages), True, _each_text(self._as_text, options)
        )
        return self.encoder.encode(self.encoder.swap(text))[0].tolist()

    def label(self, messages: list[Message], options: dict[str, Any]) -> Labelled:
        if any(message.get("tool_calls") for message in messages) and self._needs_arguments_as_text:
            messages = [
                _with_functions(message, "arguments", partial(json.dumps, ensure_ascii=False))
                for message in messages
            ]
        messages, options = _each_text(self._as_text, [messages, options])
        owners: list[int] = []  # for each mark, its message
        marked = [_with_marks(message, index, owners) for index, message in enumerate(messages)]
        text = self._render(messages, False, options)
        places = _carry_over(self._render(marked, False, options), text)
        dropped = set(owners) - {owners[mark] for mark in places}
        _check_nothing_needed_is_lost(marked, dropped, places)

        spans, endings, asked, reply, floor = [], set(), [0], 0, 0
        # A template may count on a system message, and may move it: so it is there, but short and unmarked.
        system = [
            m | {"content": m["content"][:64]}
            for m in messages[:1]
            if m["role"] in ("system", "developer")
        ]
        for index, message in enumerate(messages):
            if (
                message["role"] == "user"
            ):  # an empty question has no mark, and is found from the exchange before it
                asked = (
                    [index] if marked[index] != message or not reply else [asked[0], reply, index]
                )
            if message["role"] != "assistant" or not index:
                continue
            exchange, reply = sorted({*asked, *range(max(asked[-1], reply), index)}), index
            if message.get("weight", 1) and index not in dropped:
                before = system + [marked[each] for each in exchange if each >= len(system)]
                start, stop, ending = self._reply(
                    text, places, before, marked[index], options, floor
                )
                if ending is None and index == len(messages) - 1 and self.tokenizer.eos_token:
                    ending = self.tokenizer.eos_token  # or the model would never stop
                    text = text[:stop] + self.tokenizer.eos_token
                    stop = len(text)
                spans.append((start, floor := stop))
                endings |= {self.encoder.ids[ending]} if ending in self.encoder.ids else set()

        ids, ends = self.encoder.encode(self.encoder.swap(text))
        learned = np.searchsorted(np.array(spans).reshape(-1), ends - 1, "right") % 2 == 1
        self._check_shows_tools(messages[: asked[-1] + 1], options)
        return Labelled(ids, learned, endings, len(places) == len(owners))

    def _check_shows_tools(self, opening: list[Message], options: dict[str, Any]) -> None:
        if tools := options.get("tools"):
            doubled = options | {"tools": tools + tools}
            if self._render(opening, True, options) == self._render(opening, True, doubled):
                raise ValueError(f'the chat template drops "tools", {_ADVICE}')

    def _reply(
        self,
        text: str,
        places: dict[int, int],
        before: list[Message],
        reply: Message,
        options: dict,
        floor: int,
    ) -> tuple[int, int, str | None]:
        """Where it starts and stops in `text`, and the token that ends it."""
        start, is_whole = _follow(text, places, self._render(before, True, options))
        if not is_whole and (tag := re.search(r"<[^<>\s]*$", text[max(0, start - 32) : start])):
            start -= len(tag[0])  # the prompt would have opened another tag, such as <think>
        start = max(start, floor)
        rendered = self._render([*before, reply], False, options)
        stop = max(start, _follow(text, places, rendered)[0])
        last = max(
            [start, *(places[int(mark)] for mark in _MARK.findall(rendered) if int(mark) in places)]
        )
        found = list(self.encoder.controls.finditer(text, last, stop + len(self._end_of_turn)))
        ending = next((each for each in found if each[0] == self._end_of_turn), None)
        ending = ending or next((each for each in reversed(found) if each.start() < stop), None)
        return (start, ending.end(), ending[0]) if ending else (start, stop, None)

    @cached_property
    def _end_of_turn(self) -> str:
        """The first control token after a plain reply, if any comes before the next question."""
        roles = ("user", "assistant", "user")
        text = self._render(
            [{"role": role, "content": _mark(n)} for n, role in enumerate(roles)],
            True,
            self._sample_options,
        )
        found = self.encoder.controls.search(text.partition(_mark(1))[2].partition(_mark(2))[0])
        return found[0] if found else ""

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Most templates turn a call's arguments into JSON. The others fail, or print them as Python does."""
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "f", "arguments": {"a": "b"}},
        }
        sample: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return "{'a': 'b'}" in self._render(sample, False, self._sample_options)
        except ValueError as error:
            return isinstance(error.__context__, TypeError)

    def _render(
        self, messages: list[Message], opens_reply: bool, options: dict[str, Any] | None = None
    ) -> str:
        options = (options or {}) | {"add_generation_prompt": opens_reply, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(
                messages, **options | {"chat_template": self._source}
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from None


def _check_nothing_needed_is_lost(
    marked: list[Message], dropped: set[int], places: dict[int, int]
) -> None:
    """A template may drop the assistant's earlier reasoning. Any other loss makes it another conversation."""
    for index, message in enumerate(marked):
        if index in dropped and message["role"] != "assistant":
            raise ValueError(
                f"the chat template drops the message of the {message['role']}, {_ADVICE}"
            )
        for call in message.get("tool_calls", ()):
            if not any(int(mark) in places for mark in _MARK.findall(call["function"]["name"])):
                raise ValueError(f"the chat template drops a tool call, {_ADVICE}")


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_each_text(change, key): _each_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _mark(number: int) -> str:
    return f"\ufdd1{number}\ufdd2"


def _with_marks(message: Message, index: int, owners: list[int]) -> Message:
    """After the first and last letter outside tags, since templates strip a text's ends and look for its tags."""

    def marked(text: str) -> str:
        bare = _TAG.sub(lambda tag: " " * len(tag[0]), text)
        first, last = _WORD.search(bare), _WORD.search(bare[::-1])
        cuts = (
            {first.end(), len(text) - last.start()}
            if first and last
            else {len(text.rstrip())} - {0}
        )
        for cut in sorted(cuts, reverse=True):
            text = text[:cut] + _mark(len(owners)) + text[cut:]
            owners.append(index)
        return text

    texts = {key: marked(message[key]) for key in _TEXTS if isinstance(message.get(key), str)}
    return _with_functions(message | texts, "name", marked)


def _with_functions(message: Message, key: str, change: Callable[[Any], str]) -> Message:
    """With that field of each tool call changed."""
    calls = [
        c | {"function": c["function"] | {key: change(c["function"][key])}}
        for c in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _carry_over(marked: str, text: str) -> dict[int, int]:
    """Where each mark would first stand in `text`, which differs if the marks have changed what the template does."""
    places: dict[int, int] = {}
    parts, at = _MARK.split(marked), 0
    for before, mark in zip(parts[::2], parts[1::2], strict=False):
        while (found := text.find(before, at)) < 0:
            before = before[(len(before) + 1) // 2 :]
        at = found + len(before)
        places.setdefault(int(mark), at)
    return places


def _follow(text: str, places: dict[int, int], exchange: str) -> tuple[int, bool]:
    """How far `text` goes on as `exchange` does after its last mark, and whether to the end of that."""
    known = [mark for mark in _MARK.finditer(exchange) if int(mark[1]) in places]
    last = max(known, key=lambda mark: (places[int(mark[1])], -mark.start()), default=None)
    at, rest = (places[int(last[1])], exchange[last.end() :]) if last else (0, exchange)
    rest = _MARK.sub("", rest)
    length = shared_length(text[at : at + len(rest)], rest)
    return at + length, length == len(rest)
