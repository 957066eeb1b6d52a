"""Users' text as tokens. What looks like a control token in it stays text."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

_BREAK = "\U0010fffd"  # a private-use character, at which text is cut before it is tokenized


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str, starts_document: bool = True) -> list[int]:
    return tokenizer(text, add_special_tokens=starts_document, split_special_tokens=True)["input_ids"]


def encode_chat(
    tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], wants_reply: bool
) -> tuple[list[int], list[bool]]:
    """The tokens of a conversation, and which of them are the assistant's, up to and including its end of turn."""
    controls = _control_tokens(tokenizer)
    messages = [m | {"content": controls.sub(lambda found: _BREAK.join(found[0]), m["content"])} for m in messages]

    def render(count: int, opening: bool) -> str:
        try:
            return tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=opening)
        except TemplateError as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from None

    whole, replies = render(len(messages), wants_reply), []
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index:
            start, stop = shared_length(whole, render(index, True)), len(render(index + 1, False))
            end_of_turn = controls.search(whole, start, stop)
            replies.append(range(start, end_of_turn.end() if end_of_turn else stop))
    ids, is_reply, offset = [], [], 0
    for piece in whole.split(_BREAK):
        encoded = tokenizer(piece, add_special_tokens=False, split_special_tokens=False, return_offsets_mapping=True)
        ids += encoded["input_ids"]
        is_reply += [any(offset + end - 1 in reply for reply in replies) for _, end in encoded["offset_mapping"]]
        offset += len(piece) + 1
    return ids, is_reply


def shared_length(first: Sequence, second: Sequence) -> int:
    """The length of the common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@cache
def _control_tokens(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    names = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
