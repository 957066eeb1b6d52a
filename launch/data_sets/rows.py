"""Reduce the shapes in which rows come to three: a text, a conversation, and tokens."""

import json
from typing import Any, NamedTuple

from ..chat_marks import Message
from .columns import (
    EMPTY,
    MASKS,
    OF_A_ROW,
    SHAPES,
    Row,
    objects_in,
    structure_in,
    text_in,
    with_plain_names,
)
from .messages import messages_in

IGNORED = -100  # the label of a token that is not learned


class Text(NamedTuple):
    prompt: str  # stands before the text, and is not learned
    text: str


class Conversation(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]  # for the chat template


class Tokens(NamedTuple):
    ids: list[int]
    learned: list[bool]


_NOTHING = Text("", "")


def understand(given: object) -> Text | Conversation | Tokens:
    """Say what a row of data teaches, or raise a ValueError that says what is wrong with it."""
    row = with_plain_names(given, OF_A_ROW) if isinstance(given, dict) else {}
    _check_has_a_shape(row)
    _check_unicode(row)
    shapes = _shapes_of(row)
    if not shapes:
        return _NOTHING
    match shapes[0]:
        case ("text",):
            return _read_text(row, other_shapes=shapes[1:])
        case ("input_ids",):
            return _read_tokens(row)
        case ("prompt", "completion"):
            return _read_completion(row)
        case ("instruction", answer_column):
            return _read_instruction(row, answer_column)
        case (column,) if row[column] != "":
            return _read_chat(row, column)
    return _NOTHING


def conversation_of(row: Row) -> Conversation:
    """Read a row with "messages" as a prompt, which need not end in a reply."""
    _check_unicode(row)
    return _conversation(row, messages_in(row, "messages"))


def has_reply(messages: list[Message]) -> bool:
    """Return whether the assistant answers something. A greeting that comes first is no reply."""
    return any(message["role"] == "assistant" for message in messages[1:])


def _check_has_a_shape(row: Row) -> None:
    if any(row.keys() >= set(shape) for shape in SHAPES):
        return
    names = ", ".join(repr(name) for name in list(row)[:8])
    raise ValueError(
        'a row needs "text", "messages", "conversations", "prompt" and "completion", '
        f'"instruction" and "output", or "input_ids"; this one has {names or "none"}'
    )


def _check_unicode(row: Row) -> None:
    """Refuse half a surrogate pair, which would crash the tokenizer."""
    json.dumps(row, ensure_ascii=False, default=str).encode()


def _shapes_of(row: Row) -> list[tuple[str, ...]]:
    """List the shapes that the row has. One with only empty cells counts if no other does."""
    present = [shape for shape in SHAPES if all(row.get(name) is not None for name in shape)]
    filled = [shape for shape in present if any(row[name] != "" for name in shape)]
    return filled or present


def _read_text(row: Row, other_shapes: list[tuple[str, ...]]) -> Text:
    text = row["text"]
    if not isinstance(text, str):
        raise ValueError('"text" must be a string')
    # Many sets have a "text" that is made of their other columns. Any other text leaves it open
    # what to learn.
    if other_shapes:
        rest = understand({name: value for name, value in row.items() if name != "text"})
        if not _is_covered_by(text, rest):
            column = other_shapes[0][-1]
            raise ValueError(
                f'"text" and "{column}" give different things to learn; rename or remove one'
            )
    return Text("", text)


def _is_covered_by(text: str, other: Text | Conversation | Tokens) -> bool:
    """Return whether learning `text` also teaches what `other` does."""
    if isinstance(other, Tokens):
        return all(other.learned)
    if isinstance(other, Text):
        return other.text.strip() in text
    replies = [message for message in other.messages if message["role"] == "assistant"]
    return all(reply["content"].strip() in text for reply in replies)


def _read_completion(row: Row) -> Text | Conversation:
    """Two texts are joined as they are. If either column has messages, the row is a chat."""
    if not isinstance(row["prompt"], list) and not isinstance(row["completion"], list):
        return Text(text_in(row, "prompt"), text_in(row, "completion"))
    prompt = _as_messages(row, "prompt", "user")
    completion = _as_messages(row, "completion", "assistant")
    unlearned_prompt = [message | {"weight": 0} for message in prompt]
    return _conversation(row, unlearned_prompt + completion)


def _as_messages(row: Row, column: str, role: str) -> list[Message]:
    if isinstance(row[column], list):
        return messages_in(row, column)
    return [{"role": role, "content": text_in(row, column)}]


def _read_instruction(row: Row, answer_column: str) -> Text | Conversation:
    """Read Alpaca's format, in which "history" may hold earlier questions and answers."""
    parts = [text_in(row, name) for name in ("instruction", "input", "context")]
    question = "\n\n".join(part for part in parts if part.strip())
    history = structure_in(row, "history", list)
    answer = text_in(row, answer_column)
    if not all(_is_pair_of_texts(pair) for pair in history):
        raise ValueError('"history" must be a list of pairs of strings')
    if not answer.strip():
        return _NOTHING

    messages: list[Message] = []
    for asked, answered in [*history, (question, answer)]:
        messages.append({"role": "user", "content": asked})
        messages.append({"role": "assistant", "content": answered})
    return _conversation(row, messages)


def _is_pair_of_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and [type(item) for item in value] == [str, str]


def _read_chat(row: Row, column: str) -> Conversation:
    messages = messages_in(row, column)
    if column == "messages" and not has_reply(messages):
        raise ValueError('"messages" has no reply, with the role "assistant", to learn from')
    return _conversation(row, messages)


def _conversation(row: Row, messages: list[Message]) -> Conversation:
    """Add the row's system message, tools and template arguments to its messages."""
    system = text_in(row, "system")
    has_own_system = bool(messages) and messages[0]["role"] == "system"
    if system.strip() and not has_own_system:
        messages = [{"role": "system", "content": system}, *messages]

    tools = []
    for tool in objects_in(row, "tools"):
        if "function" not in tool:
            tool = {"type": "function", "function": tool}
        tools.append(tool)
    options = dict(structure_in(row, "chat_template_kwargs", dict))
    if tools:
        options["tools"] = tools
    return Conversation(messages, options)


def _read_tokens(row: Row) -> Tokens:
    """Read a tokenized row without its padding. A token is learned if every mask says so."""
    columns = {
        name: structure_in(row, name, list)
        for name in ("input_ids", *MASKS)
        if row.get(name) not in EMPTY
    }
    ids = columns.get("input_ids", [])
    for name, values in columns.items():
        if len(values) != len(ids) or not all(isinstance(value, int) for value in values):
            raise ValueError(f'"{name}" must be a list of whole numbers, one for each token')
    labels = columns.get("labels", ids)
    if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        raise ValueError('each of "labels" must be its token or -100; do not shift them')

    masks = [[label != IGNORED for label in labels]]
    masks += [columns[name] for name in ("completion_mask", "assistant_masks") if name in columns]
    attention_mask = columns.get("attention_mask", [1] * len(ids))
    real = [index for index, is_real in enumerate(attention_mask) if is_real]
    return Tokens(
        ids=[ids[index] for index in real],
        learned=[all(mask[index] for mask in masks) for index in real],
    )
