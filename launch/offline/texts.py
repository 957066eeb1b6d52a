"""Between users' text and an engine's tokens."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..chat import Chat
from ..data_sets.rows import conversation_of

_CONTEXT = 64  # characters that decide how the text after them begins


class Prompter:
    """Text gets the chat template unless it is `raw`, and only then do control tokens in it act as such."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, day: date, raw: bool, system: str | None = None
    ) -> None:
        self.tokenizer, self._system = tokenizer, system
        self._chat = Chat(tokenizer, day) if tokenizer.chat_template else None
        self._raw = raw or not self._chat
        if system is not None and self._raw:
            raise ValueError(
                f"--system needs a chat template, and {'--raw uses' if raw else 'this model has'} none"
            )

    def ids(self, prompt: Any, row: dict[str, Any] | None = None) -> Any:
        """Of text or chat messages, with the `row`'s system text and tools. Ids stay as they are."""
        if isinstance(prompt, str):
            if not prompt.strip():
                raise ValueError("the prompt is empty")
            prompt.encode()  # half a surrogate pair would crash the tokenizer
            if self._raw:
                return self.tokenizer(prompt)["input_ids"]
            prompt = [{"role": "user", "content": prompt}]
        if not is_chat(prompt):
            return prompt
        if self._chat is None:
            raise ValueError("messages need a chat template, and this model has none; give text")
        given = {key: value for key, value in (row or {}).items() if value is not None}
        return self._chat.prompt(
            *conversation_of({"system": self._system} | given | {"messages": list(prompt)})
        )

    def continuation(self, text: str, context: Any) -> list[int]:
        """With no opening token, and no space that a tokenizer would put at the start of a text."""
        tail = context[-_CONTEXT:] if isinstance(context, str) else ""
        before, both, alone = self.tokenizer([tail, tail + text, text], add_special_tokens=False)[
            "input_ids"
        ]
        return both[len(before) :] if both[: len(before)] == before else alone


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, dict) for item in prompt[:1])


class StopStrings:
    """Says whether new tokens have reached one of the strings, and gives their text without it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop: str | Iterable[str] | None
    ) -> None:
        self._tokenizer, self.strings = (
            tokenizer,
            [stop] if isinstance(stop, str) else list(stop or ()),
        )
        if not all(isinstance(each, str) and each for each in self.strings):
            raise ValueError(f"stop takes strings that are not empty, got {stop!r}")
        self._reach = (
            max((len(each.encode()) for each in self.strings), default=0) + 4
        )  # tokens; each is a byte or more

    def __call__(self, ids: Sequence[int]) -> bool:
        return self._found(ids[-self._reach :]) and self._found(ids)

    def text(self, ids: Sequence[int]) -> str:
        return self.cut(self._tokenizer.decode(ids, skip_special_tokens=True))

    def cut(self, text: str) -> str:
        return text[
            : min((text.index(each) for each in self.strings if each in text), default=len(text))
        ]

    def _found(self, ids: Sequence[int]) -> bool:
        texts = [self._tokenizer.decode(ids, skip_special_tokens=skips) for skips in (True, False)]
        return any(each in text for each in self.strings for text in texts)
