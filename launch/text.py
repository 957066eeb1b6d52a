"""Tokenize users' text in linear time and memory. What looks like a control token stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

PIECE = 1 << 16  # characters that are tokenized at once
MARGIN = 1 << 10  # characters at each end of a window, whose tokens are not trusted

# An alias is one character of a private use area, and filler up to the length of the name.
_FIRST_ALIAS = 0xF0000
_FILLER = "\ufdd0"  # one of Unicode's non-characters, which are kept for uses like this
_ANY_ALIAS = f"[\U000f0000-\U000ffffd]{_FILLER}*"
_NO_MATCH = "(?!)"


class _Tokens(NamedTuple):
    """Tokens, and where each lies in the text that they came from."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray  # without white space at a token's end, unless that is all it has


class Encoder:
    """A copy of a tokenizer in which a control token acts only under an alias of the same length.

    Users' text and a template's can then be tokenized as one string, with no seam at which a space
    could appear.

    Attributes:
        ids: The id of each control token, by its name.
        controls: A pattern that matches those names.
        opening: The tokens that the tokenizer puts before a text, such as BOS.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self.opening = _opening_tokens(self._backend)

        added = self._backend.get_added_tokens_decoder()
        controls = {number: token for number, token in added.items() if token.special}
        self.ids: dict[str, int] = {token.content: number for number, token in controls.items()}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.controls = re.compile("|".join(map(re.escape, longest_first)) or _NO_MATCH)

        aliases = {}
        for index, name in enumerate(self.ids):
            aliases[name] = chr(_FIRST_ALIAS + index).ljust(len(name), _FILLER)
        self._swaps = aliases | {alias: name for name, alias in aliases.items()}
        self._name_or_alias = re.compile(f"{self.controls.pattern}|{_ANY_ALIAS}")

        self._backend.encode_special_tokens = True  # as plain text, from now on
        self._backend.add_tokens(
            [_renamed(token, aliases[token.content]) for token in controls.values()]
        )
        # The aliases have got new ids. This table leads from those back to the control tokens'.
        vocabulary = self._backend.get_vocab()
        self._real_ids = np.arange(max(vocabulary.values()) + 1, dtype=np.int32)
        for name, alias in aliases.items():
            self._real_ids[vocabulary[alias]] = self.ids[name]

    def swap(self, text: str) -> str:
        """Exchange each control token and its alias."""
        return self._name_or_alias.sub(lambda found: self._swaps.get(found[0], found[0]), text)

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, and where in `text` each token ends, white space aside."""
        ids, ends = zip(*self.stream([text]), strict=True)
        return np.concatenate(ids), np.concatenate(ends)

    def stream(self, pieces: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield what `encode` returns, part by part, for a text of any length.

        The text is tokenized in windows that overlap. Two windows meet at a seam, where both begin
        a token.
        """
        window = ""
        origin = 0  # where the window begins in the text
        seam = 0  # where in the window the tokens begin that have not been yielded
        for piece in _short_pieces(pieces):
            window += piece
            if len(window) < PIECE + 2 * MARGIN:
                continue
            tokens = self._tokens_from(window, seam)
            trusted_starts = tokens.starts[tokens.starts < len(window) - MARGIN]
            count = int(np.searchsorted(tokens.starts, trusted_starts.max(initial=0)))
            if count == 0:
                continue
            yield tokens.ids[:count], tokens.ends[:count] + origin

            next_seam = int(tokens.starts[count])
            dropped = max(0, next_seam - MARGIN)
            window = window[dropped:]
            origin += dropped
            seam = next_seam - dropped
        tokens = self._tokens_from(window, seam)
        yield tokens.ids, tokens.ends + origin

    def _tokens_from(self, window: str, seam: int) -> _Tokens:
        """Tokenize all of `window`, and return the tokens from `seam` on."""
        encoded = self._backend.encode(window, add_special_tokens=False)
        offsets = encoded.offsets
        starts = np.array([start for start, _ in offsets], np.int64)
        if seam and seam not in starts:  # a long run of one character can be split in two ways
            rest = self._tokens_from(window[seam:], 0)
            return _Tokens(rest.ids, rest.starts + seam, rest.ends + seam)

        lengths = [len(window[start:end].rstrip()) or end - start for start, end in offsets]
        ends = starts + np.array(lengths, np.int64)
        is_new = starts >= seam
        return _Tokens(self._real_ids[encoded.ids][is_new], starts[is_new], ends[is_new])


@lru_cache(maxsize=2)
def encoder_for(tokenizer: PreTrainedTokenizerBase) -> Encoder:
    """Return the tokenizer's `Encoder`, which is slow to make and therefore kept."""
    return Encoder(tokenizer)


def shared_length(first: Sequence, second: Sequence) -> int:
    """Return the length of the common prefix."""
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def _opening_tokens(backend: Tokenizer) -> list[int]:
    sample = backend.encode("a")
    opening = []
    for token, is_special in zip(sample.ids, sample.special_tokens_mask, strict=True):
        if not is_special:
            break
        opening.append(token)
    return opening


def _renamed(token: AddedToken, name: str) -> AddedToken:
    return AddedToken(
        name,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )


def _short_pieces(pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        for start in range(0, len(piece), PIECE):
            yield piece[start : start + PIECE]
