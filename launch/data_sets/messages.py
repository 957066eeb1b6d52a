"""Messages in the formats of ShareGPT, OpenAI and others, as chat templates expect them."""

import json
from typing import Any

from ..chat_marks import Message
from .columns import OF_A_MESSAGE, Row, objects_in, structure_in, text_in, with_plain_names

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}


def messages_in(row: Row, name: str) -> list[Message]:
    """Read the list of messages in a column. Only in "messages" must roles be in lower case."""
    ignores_case = name != "messages"
    return [_read_message(given, ignores_case) for given in objects_in(row, name)]


def _read_message(given: Row, ignores_case: bool) -> Message:
    given = with_plain_names(given, OF_A_MESSAGE)
    message = {key: value for key, value in given.items() if value is not None}
    if "from" in message:  # ShareGPT
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", "")
        ignores_case = True

    role = str(message.get("role"))
    if role == "function_call":  # its content is one call, or a list of them
        content = structure_in(message, "content", dict | list)
        message["content"] = ""
        message["tool_calls"] = content if isinstance(content, list) else [content]
    if ignores_case:
        role = role.lower()
    role = _ROLE_ALIASES.get(role, role)

    if role not in _ROLES:
        raise ValueError(f"unknown role {message.get('role')!r}; use {', '.join(_ROLES)}")
    if given.keys().isdisjoint({"content", "value", "tool_calls"}):
        raise ValueError(f'a message of the {role} has no "content"')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'"weight" must be 0 or 1, got {message["weight"]!r}')

    calls = [_read_call(call) for call in objects_in(message, "tool_calls")]
    message.pop("tool_calls", None)
    message["role"] = role
    message["content"] = _read_content(message)
    if calls:
        message["tool_calls"] = calls
    return message


def _read_content(message: Message) -> str:
    """Return the content as one text. Parts are joined, and a tool's result may be any JSON."""
    content = message.get("content")
    if isinstance(content, list):
        texts = [_text_of_part(part) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    if message["role"] == "tool" and not isinstance(content, str | None):
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        raise ValueError('"content" has a part that is not text')
    return text_in(message, "content")


def _text_of_part(part: object) -> Any:
    """A part is a bare string, or an object such as {"type": "text", "text": ...}."""
    if isinstance(part, dict):
        return part.get("text")
    return part


def _read_call(given: Row) -> Row:
    """Return a tool call with its arguments as an object. OpenAI's format has them as a string."""
    function = given.get("function", given)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call has no "name"')
    call = {}
    if given.get("id"):
        call["id"] = given["id"]
    call["type"] = "function"
    call["function"] = {
        "name": function["name"],
        "arguments": structure_in(function, "arguments", dict),
    }
    return call
