"""The shapes in which rows come, reduced to four: text, a prompt with its completion, a conversation, and tokens."""

import json
from typing import Any, NamedTuple

from ..chat import Message
from .columns import MASKS, OF_A_MESSAGE, OF_A_ROW, SHAPES, with_plain_names

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}
_OTHER_NAMES |= {"model": "assistant", "bot": "assistant", "function_call": "assistant"}
_OTHER_NAMES |= {"observation": "tool", "function": "tool", "ipython": "tool"}


class Text(NamedTuple):
    prompt: str  # not learned
    text: str


class Conversation(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]  # for the template


class Tokens(NamedTuple):
    ids: list[int]
    learned: list[bool]


def _shapes_of(row: dict[str, Any]) -> list[tuple[str, ...]]:
    """Those that the row has. An empty cell counts only where nothing else does."""
    shapes = [shape for shape in SHAPES if all(row.get(name) is not None for name in shape)]
    return [shape for shape in shapes if any(row[name] != "" for name in shape)] or shapes


def understand(given: object) -> Text | Conversation | Tokens:
    row = with_plain_names(given, OF_A_ROW) if isinstance(given, dict) else {}
    if not any(row.keys() >= set(shape) for shape in SHAPES):
        found = f"has {', '.join(map(repr, list(row)[:8]))}" if row else "has none"
        raise ValueError(
            'a row needs "text", "messages", "conversations", "prompt" and "completion", "instruction" and "output", '
            f'or "input_ids"; this one {found}'
        )
    _check_unicode(row)
    match (_shapes_of(row) or [()])[0]:
        case ("text",):
            if not isinstance(row["text"], str):
                raise ValueError('"text" must be a string')
            _check_text_loses_nothing(row)
            return Text("", row["text"])
        case ("input_ids",):
            return _tokens(row)
        case ("prompt", "completion") if not any(
            isinstance(row[name], list) for name in ("prompt", "completion")
        ):
            return Text(_text(row, "prompt"), _text(row, "completion"))
        case ("prompt", "completion"):
            prompt, reply = (
                _messages(row, name)
                if isinstance(row[name], list)
                else [{"role": role, "content": _text(row, name)}]
                for name, role in (("prompt", "user"), ("completion", "assistant"))
            )
            return _conversation(row, [message | {"weight": 0} for message in prompt] + reply)
        case ("instruction", answer):
            question = "\n\n".join(
                filter(str.strip, (_text(row, key) for key in ("instruction", "input", "context")))
            )
            pairs = [*_structure(row, "history", list), (question, _text(row, answer))]
            if not all(
                isinstance(p, list | tuple) and [type(text) for text in p] == [str, str]
                for p in pairs
            ):
                raise ValueError('"history" must be a list of pairs of strings')
            turns = [
                {"role": _ROLES[2 + side], "content": pair[side]}
                for pair in pairs
                for side in (0, 1)
            ]
            return _conversation(row, turns) if pairs[-1][1].strip() else Text("", "")
        case (name,) if row[name] != "":
            messages = _messages(row, name)
            if name == "messages" and not any(
                message["role"] == "assistant" for message in messages[1:]
            ):
                raise ValueError(
                    '"messages" has no reply, with the role "assistant", to learn from'
                )
            return _conversation(row, messages)
    return Text("", "")


def conversation_of(row: dict[str, Any]) -> Conversation:
    """Of a row with "messages", which need not end in a reply."""
    _check_unicode(row)
    return _conversation(row, _messages(row, "messages"))


def _check_text_loses_nothing(row: dict[str, Any]) -> None:
    """Many sets have a "text" that is made of their other columns. Any other leaves it open what to learn."""
    for shape in _shapes_of(row)[1:]:
        other = understand({name: value for name, value in row.items() if name != "text"})
        if isinstance(other, Tokens):
            is_covered = all(other.learned)
        elif isinstance(other, Text):
            is_covered = other.text.strip() in row["text"]
        else:
            replies = (
                message["content"] for message in other.messages if message["role"] == "assistant"
            )
            is_covered = all(reply.strip() in row["text"] for reply in replies)
        if not is_covered:
            raise ValueError(
                f'"text" and "{shape[-1]}" give different things to learn; rename or remove one'
            )


def _check_unicode(row: dict[str, Any]) -> None:
    json.dumps(
        row, ensure_ascii=False, default=str
    ).encode()  # half a surrogate pair would crash the tokenizer


def _conversation(row: dict[str, Any], messages: list[Message]) -> Conversation:
    if (system := _text(row, "system")).strip() and not any(
        m["role"] == "system" for m in messages[:1]
    ):
        messages = [{"role": "system", "content": system}, *messages]
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in _objects(row, "tools")
    ]
    return Conversation(
        messages,
        _structure(row, "chat_template_kwargs", dict) | ({"tools": tools} if tools else {}),
    )


def _messages(row: dict[str, Any], name: str) -> list[Message]:
    return [_message(given, name != "messages") for given in _objects(row, name)]


def _message(given: dict[str, Any], takes_other_names: bool) -> Message:
    given = with_plain_names(given, OF_A_MESSAGE)
    message = {key: value for key, value in given.items() if value is not None}
    if "from" in message:  # ShareGPT
        message["role"], message["content"], takes_other_names = (
            message.pop("from"),
            message.pop("value", ""),
            True,
        )
    role = str(message.get("role"))
    if role == "function_call":
        calls = _structure(message, "content", dict | list)
        message |= {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if takes_other_names or role in _OTHER_NAMES:
        role = _OTHER_NAMES.get(role.lower(), role.lower())
    if role not in _ROLES:
        raise ValueError(f"unknown role {message.get('role')!r}; use {', '.join(_ROLES)}")
    if not {"content", "value", "tool_calls"} & given.keys():
        raise ValueError(f'a message of the {role} has no "content"')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'"weight" must be 0 or 1, got {message["weight"]!r}')
    calls = list(map(_call, _objects(message, "tool_calls")))
    message.pop("tool_calls", None)
    return (
        message
        | {"role": role, "content": _content(message, role)}
        | ({"tool_calls": calls} if calls else {})
    )


def _content(message: Message, role: str) -> str:
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [None]
    if all(
        type(part) is str or (type(part) is dict and type(part.get("text")) is str)
        for part in parts
    ):
        return "".join(part if isinstance(part, str) else part["text"] for part in parts)
    if role == "tool" and not isinstance(content, str | None):
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        raise ValueError('"content" has a part that is not text')
    return _text(message, "content")


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take the arguments as an object, and the OpenAI format has them as a string."""
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call has no "name"')
    function = {"name": function["name"], "arguments": _structure(function, "arguments", dict)}
    return {key: call[key] for key in ("id",) if call.get(key)} | {
        "type": "function",
        "function": function,
    }


def _tokens(row: dict[str, Any]) -> Tokens:
    names = ("input_ids", *MASKS)
    columns = {
        name: _structure(row, name, list) for name in names if row.get(name) not in (None, "")
    }
    ids = columns.get("input_ids", [])
    for name, values in columns.items():
        if len(values) != len(ids) or not all(isinstance(value, int) for value in values):
            raise ValueError(f'"{name}" must be a list of whole numbers, one for each token')
    if any(
        label not in (token, -100)
        for token, label in zip(ids, columns.get("labels", ids), strict=True)
    ):
        raise ValueError('each of "labels" must be its token or -100; do not shift them')
    masks = [
        [label != -100 for label in columns.get("labels", ids)],
        *filter(None, map(columns.get, names[2:4])),
    ]
    real = [
        index for index, kept in enumerate(columns.get("attention_mask", [1] * len(ids))) if kept
    ]
    return Tokens(
        [ids[index] for index in real], [all(mask[index] for mask in masks) for index in real]
    )


def _text(row: dict[str, Any], name: str) -> str:
    if type(value := row.get(name)) not in (str, int, type(None)):
        raise ValueError(f'"{name}" must be a string')
    return "" if value is None else str(value)


def _objects(row: dict[str, Any], name: str) -> list[dict[str, Any]]:
    items = _structure(row, name, list)
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f'"{name}" must be a list of objects')
    return items


def _structure(row: dict[str, Any], name: str, kind: Any) -> Any:
    """A list or an object, which a table's cell holds as JSON."""
    if (value := row.get(name)) in (None, ""):
        return [] if kind is list else {}
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'"{name}" is a string, and not JSON ({error.msg})') from None
    if not isinstance(value, kind):
        raise ValueError(f'"{name}" must be {"a list" if kind is list else "an object"}')
    return value
