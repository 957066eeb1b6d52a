"""Rows of data as tokens with their flags, packed into rows of one length."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..chat import Chat
from ..text import PIECE, encoder_for
from . import rows, sources

STARTS, LEARNED, ID = 1 << 30, 1 << 29, (1 << 29) - 1


@dataclass
class Recipe:
    """All but the data that decides the tokens."""

    tokenizer: PreTrainedTokenizerBase
    length: int
    control_tokens: bool = False
    day: date | None = (
        None  # what a chat template takes for today; None: the day on which the data was first packed
    )


class Packer:
    """Text flows over the end of a row. Whatever has a prompt starts a new row if it does not fit, and so keeps it."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.tokenizer, self.encoder = (
            recipe,
            recipe.tokenizer,
            encoder_for(recipe.tokenizer),
        )
        self.day = recipe.day or date.today()
        self.chat = Chat(self.tokenizer, self.day, recipe.control_tokens)
        self.end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        self.room, self.tokens, self.largest_id = 0, 0, 0
        self.place = ""  # of the row in hand
        self.endings: set[int] = set()
        self.warnings: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}

    def pack(self, names: list[str]) -> Iterator[bytes]:
        for name in names:
            for place, row in sources.read(name):
                self.place = place
                try:
                    yield from self._row(row)
                except UnicodeDecodeError:
                    raise ValueError(f"{name} is not UTF-8 text") from None
                except (ValueError, RecursionError) as error:
                    raise ValueError(f"{self.place}: {error}") from None
        yield self._padding()

    def notes(self) -> dict[str, Any]:
        warnings = [
            f"{n} {what} (the first: {self.first_places[what]})"
            for what, n in self.warnings.items()
        ]
        facts = {
            "tokens": self.tokens,
            "largest_id": self.largest_id,
            "endings": sorted(self.endings),
        }
        return facts | {"day": self.day.isoformat(), "warnings": warnings}

    def warn(self, what: str) -> None:
        self.warnings[what] += 1
        self.first_places.setdefault(what, self.place)

    def _row(self, given: object) -> Iterator[bytes]:
        if isinstance(given, sources.Document):
            yield from self._document(given.pieces)
            return
        row, before = rows.understand(given), self.tokens
        if isinstance(row, rows.Conversation):
            yield from self._conversation(row)
        elif isinstance(row, rows.Tokens):
            if not all(0 <= token <= ID for token in row.ids):
                raise ValueError('"input_ids" has a number that is no token')
            words = np.array(row.ids, np.int32) | LEARNED * np.array(row.learned, np.int32)
            yield from (
                [self._emit(words, True)]
                if row.ids and all(row.learned)
                else self._keep_together(words)
            )
        elif not row.prompt:
            yield from self._document(
                row.text[at : at + PIECE] for at in range(0, len(row.text), PIECE)
            )
        elif row.text:
            self._note_controls(text := row.prompt + row.text)
            ids, ends = self.encoder.encode(
                self.encoder.swap(text) if self.recipe.control_tokens else text
            )
            opening = self._opening(ids)
            words = np.concatenate(
                [opening, ids | LEARNED * (ends > len(row.prompt)), self._ending(ids) | LEARNED]
            )
            yield from self._keep_together(words)
        if self.tokens == before:
            self.warn("rows have nothing to learn, and are left out")

    def _conversation(self, row: rows.Conversation) -> Iterator[bytes]:
        if not self.tokenizer.chat_template:
            raise ValueError(
                'conversations need a tokenizer with a chat template; name one with the key tokenizer, or use "text"'
            )
        if not any(message["role"] == "assistant" for message in row.messages[1:]):
            return
        ids, learned, endings, is_whole = self.chat.label(*row)
        self.endings |= endings
        if not is_whole:
            self.warn(
                "conversations have reasoning or other text of the assistant's that the chat template drops"
            )
        yield from self._keep_together(ids | LEARNED * learned)

    def _document(self, pieces: Iterator[str]) -> Iterator[bytes]:
        last = None
        for ids, _ in self.encoder.stream(self._trimmed(pieces)):
            if len(ids):
                words = ids if last is not None else np.concatenate([self._opening(ids), ids])
                yield self._emit(words | LEARNED, last is None)
                last = ids
        if last is not None:
            yield self._emit(self._ending(last) | LEARNED, False)

    def _trimmed(self, pieces: Iterator[str]) -> Iterator[str]:
        """Without blank lines at the ends, and cut at no control token."""
        held, started, noted = "", False, False
        for piece in pieces:
            held = held + piece if started else (held + piece).lstrip("\n")
            if not (started := started or bool(piece.strip())) or len(held) < 2 * PIECE:
                continue
            cut = max(0, len(held.rstrip("\n")) - 256)
            cut = next(
                (
                    m.start()
                    for m in self.encoder.controls.finditer(held, max(0, cut - 256))
                    if m.end() > cut
                ),
                cut,
            )
            noted = noted or self._note_controls(held[:cut])
            yield self.encoder.swap(held[:cut]) if self.recipe.control_tokens else held[:cut]
            held = held[cut:]
        if started:
            held = held.rstrip("\n")
            noted = noted or self._note_controls(held)
            yield self.encoder.swap(held) if self.recipe.control_tokens else held

    def _note_controls(self, text: str) -> bool:
        found = not self.recipe.control_tokens and any(
            name != self.tokenizer.unk_token for name in self.encoder.controls.findall(text)
        )
        if found:
            self.warn(
                "texts look chat-formatted, and their control tokens are learned as plain text; "
                "control_tokens: true lets them act"
            )
        return found

    def _opening(self, ids: np.ndarray) -> np.ndarray:
        """What the tokenizer puts before a document, unless the text has it."""
        opening = self.encoder.opening
        return np.array([] if ids[: len(opening)].tolist() == opening else opening, np.int32)

    def _ending(self, ids: np.ndarray) -> np.ndarray:
        return np.array([] if ids[-1:].tolist() == self.end else self.end, np.int32)

    def _keep_together(self, words: np.ndarray) -> Iterator[bytes]:
        if not (words[1:] & LEARNED).any():
            return
        parts = (
            [words] if len(words) <= self.recipe.length else list(split(words, self.recipe.length))
        )
        if sum(map(len, parts[:1])) <= np.flatnonzero(words & LEARNED)[-1]:
            self.warn("conversations or prompts are longer than sequence_length, and are split")
        for part in parts:
            if len(part) > self.room:
                yield self._padding()
            yield self._emit(part, True)

    def _emit(self, words: np.ndarray, starts: bool) -> bytes:
        words = words.astype(np.int32)
        words[:1] |= STARTS * starts
        self.room, self.tokens = (
            (self.room - len(words)) % self.recipe.length,
            self.tokens + len(words),
        )
        self.largest_id = int((words & ID).max(initial=self.largest_id))
        return words.tobytes()

    def _padding(self) -> bytes:
        count, self.room = self.room, 0
        return (STARTS * (np.arange(count) == 0)).astype(np.int32).tobytes()


def split(words: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Parts of at most `length` in which each learned token is learned once, after as much of its prompt as fits.

    A part ends with a reply where one ends in it. Otherwise a quarter of it, at least, is what came before.
    """
    learned = np.flatnonzero(words[1:] & LEARNED) + 1
    stops, context = learned[np.diff(learned, append=len(words) + 1) > 1] + 1, max(1, length // 4)
    start = done = 0
    while done < stops[-1]:
        first, stop = (
            learned[np.searchsorted(learned, done)],
            stops[np.searchsorted(stops, done, "right")],
        )
        start = max(0, min(max(start, stop - length), max(first - context, min(start, first - 1))))
        within = stops[max(0, np.searchsorted(stops, start + length, "right") - 1)]
        stop = within if stop <= start + length else start + length
        part = words[start:stop].copy()
        part[: max(0, done - start)] &= ID
        yield part
        start, done = stop if stop == within else stop - context, stop
