"""Convert between users' text and an engine's tokens."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..chat import Chat
from ..data_sets.rows import conversation_of

_CONTEXT_CHARACTERS = 64  # that decide how the text after them is tokenized
_MAX_CHARACTER_BYTES = 4


class Prompter:
    """Turns prompts into token ids.

    Text gets the chat template unless it is `raw`, and only in raw text do control tokens act as
    such. `day` is what the template takes for today.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, day: date, raw: bool, system: str | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._system = system
        self._chat = Chat(tokenizer, day) if tokenizer.chat_template else None
        self._is_raw = raw or self._chat is None
        if system is not None and raw:
            raise ValueError("--system needs a chat template, and --raw uses none")
        if system is not None and self._chat is None:
            raise ValueError("--system needs a chat template, and this model has none")

    def ids(self, prompt: Any, row: dict[str, Any] | None = None) -> Any:
        """Return the ids of text or of chat messages, with the `row`'s system text and tools.

        Anything else is taken for ids and returned as it is, for the caller to check.
        """
        if isinstance(prompt, str):
            if not prompt.strip():
                raise ValueError("the prompt is empty")
            check_encodable(prompt)
            if self._is_raw:
                return self._tokenizer(prompt)["input_ids"]
            prompt = [{"role": "user", "content": prompt}]
        if not is_chat(prompt):
            return prompt

        if self._chat is None:
            raise ValueError("messages need a chat template, and this model has none; give text")
        given = {key: value for key, value in (row or {}).items() if value is not None}
        fields = {"system": self._system} | given | {"messages": list(prompt)}
        messages, options = conversation_of(fields)
        return self._chat.prompt(messages, options)

    def continuation(self, text: str, context: Any) -> list[int]:
        """Return the ids of `text` as it follows `context`.

        They have no opening token, and no space that a tokenizer would put at the start of a text.
        """
        tail = context[-_CONTEXT_CHARACTERS:] if isinstance(context, str) else ""
        encoded = self._tokenizer([tail, tail + text, text], add_special_tokens=False)
        tail_ids, joined_ids, text_ids = encoded["input_ids"]
        if joined_ids[: len(tail_ids)] == tail_ids:
            return joined_ids[len(tail_ids) :]
        return text_ids  # a token spans the border, and the context's own tokens must stay


def is_chat(prompt: object) -> bool:
    """Say whether `prompt` is a list of chat messages."""
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], dict)


def check_encodable(text: str) -> None:
    """Raise a `ValueError` for half a surrogate pair, which would crash the tokenizer."""
    text.encode()


class StopStrings:
    """Finds the user's stop strings in new tokens, and gives those tokens' text without them."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop: str | Iterable[str] | None
    ) -> None:
        self._tokenizer = tokenizer
        self.strings = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(string, str) and string for string in self.strings):
            raise ValueError(f"stop takes strings that are not empty, got {stop!r}")
        # A token is a byte or more, so a string that has just appeared lies in this many tokens.
        longest = max((len(string.encode()) for string in self.strings), default=0)
        self._recent_tokens = longest + _MAX_CHARACTER_BYTES

    def __call__(self, ids: Sequence[int]) -> bool:
        """Say whether the last of `ids` has completed a stop string."""
        # The recent tokens are quick to decode, but may read otherwise without those before them.
        return self._occurs_in(ids[-self._recent_tokens :]) and self._occurs_in(ids)

    def text(self, ids: Sequence[int]) -> str:
        """Decode `ids` up to the first stop string."""
        return self.before_first(self._tokenizer.decode(ids, skip_special_tokens=True))

    def before_first(self, text: str) -> str:
        """Return `text` up to the first stop string, or all of it."""
        starts = [text.index(string) for string in self.strings if string in text]
        return text[: min(starts, default=len(text))]

    def _occurs_in(self, ids: Sequence[int]) -> bool:
        for skips_special in (True, False):  # a stop string may be a special token's name
            text = self._tokenizer.decode(ids, skip_special_tokens=skips_special)
            if any(string in text for string in self.strings):
                return True
        return False
