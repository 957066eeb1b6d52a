"""A conversation as tokens, and which of them are the assistant's, under any chat template.

The tokens come from one rendering of the whole. Templates move and drop text, so no shorter
rendering is taken for a prefix of it. A second rendering, with marks in every message, shows where
each message has gone. Renderings of single exchanges show what the template writes before and after
a reply.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .chat_marks import MarkedMessages, Message, Rendering, mark, with_changed_calls
from .text import encoder_for

Options = dict[str, Any]  # further arguments of the template, such as the tools

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*$")
_LONGEST_TAG = 32
_SHORT_SYSTEM_MESSAGE = 64  # characters
_ADVICE = (
    "so the model would not see it; "
    "name a tokenizer with another template with the key tokenizer, or remove it"
)
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "f",
        "parameters": {"type": "object", "properties": {}},
    },
}


@dataclass
class Labelled:
    """A conversation's tokens, and what is learned of them."""

    ids: np.ndarray
    learned: np.ndarray  # a boolean for each token
    endings: set[int]  # the control tokens that end the replies
    is_whole: bool  # whether the template has kept all of the assistant's text


class _Reply(NamedTuple):
    """Where a reply stands in the rendered text."""

    start: int
    stop: int
    ending: str | None  # the control token that ends it


class Chat:
    """Turns conversations into tokens with a tokenizer's chat template.

    `day` is what the template takes for today. A control token in a message is plain text, unless
    `control_tokens` is set.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, day: date, control_tokens: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._day = day
        self._control_tokens = control_tokens
        self._templates: dict[tuple[str, bool], _Template] = {}

    def prompt(self, messages: list[Message], options: Options | None = None) -> list[int]:
        """Return the tokens up to where the assistant's reply would begin."""
        options = options or {}
        return self._template_for(options).prompt(messages, options)

    def label(self, messages: list[Message], options: Options) -> Labelled:
        """Tokenize for training. A reply is learned with its end of turn, unless `weight` is 0."""
        return self._template_for(options).label(messages, options)

    def _template_for(self, options: Options) -> "_Template":
        """A tokenizer may have several templates, and transformers picks one by the tools."""
        tools = options.get("tools")
        source = self._tokenizer.get_chat_template(options.get("chat_template"), tools)
        key = (source, bool(tools))
        if key not in self._templates:
            dated = _TODAY.sub(lambda call: repr(self._day.strftime(call[2])), source)
            self._templates[key] = _Template(
                self._tokenizer, dated, self._control_tokens, has_tools=bool(tools)
            )
        return self._templates[key]


class _Template:
    """One template, which makes every rendering of a conversation, its parts and our samples."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str, control_tokens: bool, has_tools: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder_for(tokenizer)
        self._source = source
        self._control_tokens = control_tokens
        self._sample_options: Options = {}
        if has_tools:  # some templates for tools fail without any
            self._sample_options["tools"] = [_SAMPLE_TOOL]

    def prompt(self, messages: list[Message], options: Options) -> list[int]:
        text = self._render(self._escape(messages), self._escape(options), opens_reply=True)
        ids, _ = self._encode(text)
        return ids.tolist()

    def label(self, messages: list[Message], options: Options) -> Labelled:
        has_calls = any(message.get("tool_calls") for message in messages)
        if has_calls and self._needs_arguments_as_text:
            as_json = partial(json.dumps, ensure_ascii=False)
            messages = [with_changed_calls(message, "arguments", as_json) for message in messages]
        messages = self._escape(messages)
        options = self._escape(options)

        marked = MarkedMessages(messages)
        text = self._render(messages, options)
        whole = Rendering.align(text, self._render(marked.messages, options))
        dropped = set(marked.owners) - {marked.owners[number] for number in whole.positions}
        _check_nothing_needed_is_lost(marked.messages, dropped, whole)

        replies: list[_Reply] = []
        eos = self._tokenizer.eos_token
        for index, exchange in _exchanges(messages, marked.messages):
            if not messages[index].get("weight", 1) or index in dropped:
                continue
            earliest = replies[-1].stop if replies else 0
            reply = self._find_reply(whole, exchange, options, earliest)
            if reply.ending is None and index == len(messages) - 1 and eos:
                text = text[: reply.stop] + eos  # or the model would never learn to stop
                reply = _Reply(reply.start, len(text), eos)
            replies.append(reply)

        ids, ends = self._encode(text)
        # A token is in a reply if an odd number of edges lie at or before its last character.
        edges = [edge for reply in replies for edge in (reply.start, reply.stop)]
        learned = np.searchsorted(edges, ends - 1, "right") % 2 == 1
        control_ids = self._encoder.ids
        endings = {control_ids[reply.ending] for reply in replies if reply.ending in control_ids}
        self._check_shows_tools(messages, options)
        return Labelled(ids, learned, endings, is_whole=len(whole.positions) == len(marked.owners))

    def _find_reply(
        self, whole: Rendering, exchange: list[Message], options: Options, earliest: int
    ) -> _Reply:
        """Find the last message of a marked `exchange` in the whole text, from `earliest` on."""
        prompt = self._render(exchange[:-1], options, opens_reply=True)
        start, prompt_matches = whole.follow(prompt)
        if not prompt_matches:
            # The prompt may have opened another tag than the reply does, such as <think>.
            tag = _UNFINISHED_TAG.search(whole.text[max(0, start - _LONGEST_TAG) : start])
            if tag:
                start -= len(tag[0])
        start = max(start, earliest)

        with_reply = self._render(exchange, options)
        stop, _ = whole.follow(with_reply)
        stop = max(start, stop)
        last_mark = max([start, *whole.positions_of(with_reply)])
        ending = self._find_ending(whole.text, last_mark, stop)
        if ending is None:
            return _Reply(start, stop, None)
        return _Reply(start, ending.end(), ending[0])

    def _find_ending(self, text: str, start: int, stop: int) -> re.Match[str] | None:
        """Find the usual end of turn, which may begin at `stop`, or else the last control token."""
        controls = list(self._encoder.controls.finditer(text, start, stop + len(self._end_of_turn)))
        for control in controls:
            if control[0] == self._end_of_turn:
                return control
        for control in reversed(controls):
            if control.start() < stop:
                return control
        return None

    def _check_shows_tools(self, messages: list[Message], options: Options) -> None:
        """Refuse a template whose prompt stays the same when there are more tools."""
        tools = options.get("tools")
        if not tools:
            return
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        opening = messages[: max(questions, default=0) + 1]
        as_given = self._render(opening, options, opens_reply=True)
        doubled = self._render(opening, options | {"tools": tools + tools}, opens_reply=True)
        if as_given == doubled:
            raise ValueError(f'the chat template drops "tools", {_ADVICE}')

    @cached_property
    def _end_of_turn(self) -> str:
        """The first control token after a plain reply, or "" if the next question comes first."""
        sample = [
            {"role": "user", "content": mark(0)},
            {"role": "assistant", "content": mark(1)},
            {"role": "user", "content": mark(2)},
        ]
        text = self._render(sample, self._sample_options, opens_reply=True)
        after_reply = text.partition(mark(1))[2]
        before_question = after_reply.partition(mark(2))[0]
        control = self._encoder.controls.search(before_question)
        return control[0] if control else ""

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Most templates turn a call's arguments into JSON. Others fail, or print a Python dict."""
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
            return "{'a': 'b'}" in self._render(sample, self._sample_options)
        except ValueError as error:
            return isinstance(error.__context__, TypeError)

    def _render(self, messages: list[Message], options: Options, opens_reply: bool = False) -> str:
        ours = {
            "add_generation_prompt": opens_reply,
            "tokenize": False,
            "chat_template": self._source,
        }
        try:
            return self._tokenizer.apply_chat_template(messages, **(options | ours))
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from None

    def _escape(self, value: Any) -> Any:
        """Swap the control tokens in every text of `value`. `_encode` swaps them back into text."""
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, str) and not self._control_tokens:
            return self._encoder.swap(value)
        return value

    def _encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a rendering's ids, and where in the text each token ends."""
        return self._encoder.encode(self._encoder.swap(text))


def _exchanges(
    messages: list[Message], marked: list[Message]
) -> Iterator[tuple[int, list[Message]]]:
    """Yield each reply's index, with a short marked conversation that ends in that reply.

    It holds the last question and what has come since the previous reply. Rendering all earlier
    messages for each reply would take quadratic time.
    """
    # A template may count on a system message, and may move it. So it is there, but is short and
    # has no marks.
    system = []
    if messages and messages[0]["role"] in ("system", "developer"):
        system.append(messages[0] | {"content": messages[0]["content"][:_SHORT_SYSTEM_MESSAGE]})

    question = [0]  # the indices of the messages by which the last question is found
    previous_reply = 0
    for index, message in enumerate(messages):
        if message["role"] == "user":
            has_marks = marked[index] != message
            if has_marks or not previous_reply:
                question = [index]
            else:  # an empty question is found from the exchange before it
                question = [question[0], previous_reply, index]
        elif message["role"] == "assistant" and index > 0:
            since = range(max(question[-1], previous_reply), index)
            before = [marked[each] for each in sorted({*question, *since}) if each >= len(system)]
            yield index, [*system, *before, marked[index]]
            previous_reply = index


def _check_nothing_needed_is_lost(
    marked: list[Message], dropped: set[int], whole: Rendering
) -> None:
    """A template may drop the assistant's reasoning. Any other loss changes the conversation."""
    for index, message in enumerate(marked):
        if index in dropped and message["role"] != "assistant":
            raise ValueError(
                f"the chat template drops the message of the {message['role']}, {_ADVICE}"
            )
        for call in message.get("tool_calls", ()):
            if not whole.positions_of(call["function"]["name"]):
                raise ValueError(f"the chat template drops a tool call, {_ADVICE}")
