"""Tokenize rows of data, and pack the tokens into rows of one length.

A token and its two flags make one int32, which we call a word.
"""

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

STARTS = 1 << 30  # the flag of a document's first token
LEARNED = 1 << 29  # the flag of a token that is learned
ID = LEARNED - 1  # the bits of the token's id

_LONGEST_CONTROL_TOKEN = 256  # characters


@dataclass
class Recipe:
    """Everything but the data that decides the tokens."""

    tokenizer: PreTrainedTokenizerBase
    length: int
    control_tokens: bool = False  # whether those in the data act, or are plain text
    # What a chat template takes for today. None is the day on which the data is first packed.
    day: date | None = None


class Packer:
    """Turns sources into the bytes of packed rows, and notes what it has seen on the way.

    Plain text flows over the end of a row. Whatever has a prompt starts a new row if it does not
    fit, so that it stays with its prompt.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._tokenizer = recipe.tokenizer
        self._encoder = encoder_for(recipe.tokenizer)
        self._day = recipe.day or date.today()
        self._chat = Chat(recipe.tokenizer, self._day, recipe.control_tokens)

        self._room = 0  # the tokens that still fit into the current packed row
        self._place = ""  # where the row in hand stands in its source
        self._token_count = 0
        self._largest_id = 0
        self._endings: set[int] = set()
        self._warnings: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}  # for each warning

    def pack(self, names: list[str]) -> Iterator[bytes]:
        """Yield the words of these sources, and pad the last row."""
        for name in names:
            for place, row in sources.read(name):
                self._place = place
                try:
                    yield from self._pack_row(row)
                except UnicodeDecodeError:
                    raise ValueError(f"{name} is not UTF-8 text") from None
                except (ValueError, RecursionError) as error:
                    raise ValueError(f"{place}: {error}") from None
        yield self._pad_row()

    def notes(self) -> dict[str, Any]:
        """Return what the token file records beside the rows. Call it after `pack`."""
        warnings = [
            f"{count} {what} (the first: {self._first_places[what]})"
            for what, count in self._warnings.items()
        ]
        return {
            "tokens": self._token_count,
            "largest_id": self._largest_id,
            "endings": sorted(self._endings),
            "day": self._day.isoformat(),
            "warnings": warnings,
        }

    def _warn(self, what: str) -> None:
        self._warnings[what] += 1
        self._first_places.setdefault(what, self._place)

    def _pack_row(self, given: object) -> Iterator[bytes]:
        if isinstance(given, sources.Document):
            yield from self._pack_document(given.pieces)
            return

        row = rows.understand(given)
        count_before = self._token_count
        if isinstance(row, rows.Conversation):
            yield from self._pack_conversation(row)
        elif isinstance(row, rows.Tokens):
            yield from self._pack_tokens(row)
        elif not row.prompt:
            pieces = (row.text[start : start + PIECE] for start in range(0, len(row.text), PIECE))
            yield from self._pack_document(pieces)
        elif row.text:
            yield from self._pack_completion(row)
        if self._token_count == count_before:
            self._warn("rows have nothing to learn, and are left out")

    def _pack_conversation(self, row: rows.Conversation) -> Iterator[bytes]:
        if not self._tokenizer.chat_template:
            raise ValueError(
                "conversations need a tokenizer with a chat template; "
                'name one with the key tokenizer, or use "text"'
            )
        if not rows.has_reply(row.messages):
            return
        labelled = self._chat.label(row.messages, row.options)
        self._endings |= labelled.endings
        if not labelled.is_whole:
            self._warn(
                "conversations have reasoning or other text of the assistant's "
                "that the chat template drops"
            )
        yield from self._keep_together(_as_words(labelled.ids, labelled.learned))

    def _pack_tokens(self, row: rows.Tokens) -> Iterator[bytes]:
        if not all(0 <= token <= ID for token in row.ids):
            raise ValueError('"input_ids" has a number that is no token')
        words = _as_words(np.array(row.ids, np.int32), np.array(row.learned, bool))
        if row.ids and all(row.learned):  # it has no prompt, so it flows as text does
            yield self._emit(words, starts_document=True)
        else:
            yield from self._keep_together(words)

    def _pack_completion(self, row: rows.Text) -> Iterator[bytes]:
        text = row.prompt + row.text
        self._warn_of_control_tokens(text)
        ids, ends = self._encoder.encode(self._for_encoder(text))
        body = _as_words(ids, learned=ends > len(row.prompt))
        words = np.concatenate([self._opening(ids), body, self._ending(ids) | LEARNED])
        yield from self._keep_together(words)

    def _pack_document(self, pieces: Iterator[str]) -> Iterator[bytes]:
        """Pack a text of any length without holding all of it."""
        last_ids = None
        for ids, _ in self._encoder.stream(self._trimmed(pieces)):
            if len(ids) == 0:
                continue
            if last_ids is None:
                opened = np.concatenate([self._opening(ids), ids])
                yield self._emit(opened | LEARNED, starts_document=True)
            else:
                yield self._emit(ids | LEARNED, starts_document=False)
            last_ids = ids
        if last_ids is not None:
            yield self._emit(self._ending(last_ids) | LEARNED, starts_document=False)

    def _trimmed(self, pieces: Iterator[str]) -> Iterator[str]:
        """Yield a document's text for the encoder, and warn of control tokens once at most."""
        has_warned = False
        for text in self._without_blank_ends(pieces):
            if not has_warned:
                has_warned = self._warn_of_control_tokens(text)
            yield self._for_encoder(text)

    def _without_blank_ends(self, pieces: Iterator[str]) -> Iterator[str]:
        """Yield the text without empty lines at its ends, in pieces that split no control token."""
        held = ""
        has_text = False
        for piece in pieces:
            held += piece
            if not has_text:
                held = held.lstrip("\n")
                has_text = bool(piece.strip())
            if has_text and len(held) >= 2 * PIECE:
                length = self._safe_length(held)
                yield held[:length]
                held = held[length:]
        if has_text:
            yield held.rstrip("\n")

    def _safe_length(self, text: str) -> int:
        """Return how much of `text` can be handed on, whatever comes after it."""
        length = max(0, len(text.rstrip("\n")) - _LONGEST_CONTROL_TOKEN)
        search_from = max(0, length - _LONGEST_CONTROL_TOKEN)
        for control in self._encoder.controls.finditer(text, search_from):
            if control.end() > length:
                return control.start()
        return length

    def _for_encoder(self, text: str) -> str:
        """The encoder lets a control token act only under its alias."""
        if self._recipe.control_tokens:
            return self._encoder.swap(text)
        return text

    def _warn_of_control_tokens(self, text: str) -> bool:
        """Warn if the text has control tokens that will not act, and return whether it has."""
        if self._recipe.control_tokens:
            return False
        names = self._encoder.controls.findall(text)
        if all(name == self._tokenizer.unk_token for name in names):
            return False
        self._warn(
            "texts look chat-formatted, and their control tokens are learned as plain text; "
            "control_tokens: true lets them act"
        )
        return True

    def _opening(self, ids: np.ndarray) -> np.ndarray:
        """Return what the tokenizer puts before a document, unless `ids` begin with it."""
        opening = self._encoder.opening
        if ids[: len(opening)].tolist() == opening:
            opening = []
        return np.array(opening, np.int32)

    def _ending(self, ids: np.ndarray) -> np.ndarray:
        """Return the token that ends a document, unless `ids` end with it."""
        eos = self._tokenizer.eos_token_id
        if eos is None or ids[-1:].tolist() == [eos]:
            return np.array([], np.int32)
        return np.array([eos], np.int32)

    def _keep_together(self, words: np.ndarray) -> Iterator[bytes]:
        """Put the words into one row, or split them if they are longer than any row."""
        if not (words[1:] & LEARNED).any():  # nothing predicts the first token
            return
        parts = [words]
        if len(words) > self._recipe.length:
            parts = list(split(words, self._recipe.length))
        last_learned = np.flatnonzero(words & LEARNED)[-1]
        if len(parts[0]) <= last_learned:
            self._warn("conversations or prompts are longer than sequence_length, and are split")
        for part in parts:
            if len(part) > self._room:
                yield self._pad_row()
            yield self._emit(part, starts_document=True)

    def _emit(self, words: np.ndarray, starts_document: bool) -> bytes:
        """Count the words, and return their bytes."""
        words = words.astype(np.int32)
        if starts_document:
            words[:1] |= STARTS
        self._room = (self._room - len(words)) % self._recipe.length
        self._token_count += len(words)
        self._largest_id = int((words & ID).max(initial=self._largest_id))
        return words.tobytes()

    def _pad_row(self) -> bytes:
        """Fill the current row with a document of zeros, of which nothing is learned."""
        padding = np.zeros(self._room, np.int32)
        padding[:1] = STARTS
        self._room = 0
        return padding.tobytes()


def _as_words(ids: np.ndarray, learned: np.ndarray) -> np.ndarray:
    return np.where(learned, ids | LEARNED, ids)


def split(words: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Split the words into parts of at most `length`, which may overlap.

    Each learned token is learned in one part, after as much of its prompt as fits. A part ends with
    a reply if one ends in it. Otherwise the next part repeats its last quarter as context.
    """
    learned = np.flatnonzero(words[1:] & LEARNED) + 1
    is_last_of_reply = np.diff(learned, append=len(words) + 1) > 1
    reply_ends = learned[is_last_of_reply] + 1
    context = max(1, length // 4)

    start = 0
    done = 0  # the tokens before this position have been learned
    while done < reply_ends[-1]:
        first_learned = learned[np.searchsorted(learned, done)]
        reply_end = reply_ends[np.searchsorted(reply_ends, done, "right")]

        # Start late enough for the whole reply to fit, unless that leaves it too little context.
        fits_reply = max(start, reply_end - length)
        keeps_context = max(first_learned - context, min(start, first_learned - 1))
        start = max(0, min(fits_reply, keeps_context))

        if reply_end <= start + length:  # take all replies that fit
            stop = reply_ends[np.searchsorted(reply_ends, start + length, "right") - 1]
            next_start = stop
        else:
            stop = start + length
            next_start = stop - context

        part = words[start:stop].copy()
        part[: max(0, done - start)] &= ID  # an earlier part has taught these
        yield part
        start = next_start
        done = stop
