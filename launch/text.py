"""Users' text as tokens, in linear time and memory. What looks like a control token in it stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

PIECE, MARGIN = (
    1 << 16,
    1 << 10,
)  # characters tokenized at once, and those at its ends whose tokens are not trusted
_FILLER = "\ufdd0"  # one of Unicode's non-characters, which are kept for uses like this


class Encoder:
    """A copy of a tokenizer in which a control token acts only under its alias, a name of the same length.

    Users' text and a template's can then be tokenized as one string, with no seam at which a space could appear.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        controls = {
            number: token
            for number, token in backend.get_added_tokens_decoder().items()
            if token.special
        }
        self.ids: dict[str, int] = {token.content: number for number, token in controls.items()}
        aliases = {
            name: chr(0xF0000 + index).ljust(len(name), _FILLER)
            for index, name in enumerate(self.ids)
        }
        self._swaps = aliases | {alias: name for name, alias in aliases.items()}
        self.controls = re.compile(
            "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)"
        )
        self._either = re.compile(f"{self.controls.pattern}|[\U000f0000-\U000ffffd]{_FILLER}*")

        sample = backend.encode("a")
        self.opening: list[int] = sample.ids[
            : [*sample.special_tokens_mask, 0].index(0)
        ]  # such as BOS
        backend.encode_special_tokens = True
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                AddedToken(aliases[t.content], **{flag: getattr(t, flag) for flag in flags})
                for t in controls.values()
            ]
        )
        vocabulary = backend.get_vocab()
        self._real_ids = np.arange(max(vocabulary.values()) + 1, dtype=np.int32)
        self._real_ids[[vocabulary[alias] for alias in aliases.values()]] = list(self.ids.values())

    def swap(self, text: str) -> str:
        """Exchange each control token and its alias."""
        return self._either.sub(lambda found: self._swaps.get(found[0], found[0]), text)

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and where in `text` each token ends, white space aside."""
        ids, ends = zip(*self.stream([text]), strict=True)
        return np.concatenate(ids), np.concatenate(ends)

    def stream(self, pieces: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`encode` for a text of any length. Windows overlap, and meet where both begin a token."""
        window, origin, seam = (
            "",
            0,
            0,
        )  # the window's place in the text, and where in it the new tokens begin
        for piece in (
            text[at : at + PIECE] for text in pieces for at in range(0, len(text), PIECE)
        ):
            window += piece
            if len(window) < PIECE + 2 * MARGIN:
                continue
            ids, starts, ends = self._from_seam(window, seam)
            count = int(
                np.searchsorted(starts, starts[starts < len(window) - MARGIN].max(initial=0))
            )
            if count:
                yield ids[:count], ends[:count] + origin
                dropped = max(0, int(starts[count]) - MARGIN)
                window, origin, seam = (
                    window[dropped:],
                    origin + dropped,
                    int(starts[count]) - dropped,
                )
        ids, _, ends = self._from_seam(window, seam)
        yield ids, ends + origin

    def _from_seam(self, window: str, seam: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        encoded = self._backend.encode(window, add_special_tokens=False)
        offsets = encoded.offsets
        starts = np.array([start for start, _ in offsets], np.int64)
        if seam and seam not in starts:  # a long run of one character can be cut in two ways
            ids, starts, ends = self._from_seam(window[seam:], 0)
            return ids, starts + seam, ends + seam
        ends = np.array(
            [start + (len(window[start:end].rstrip()) or end - start) for start, end in offsets],
            np.int64,
        )
        new = starts >= seam
        return self._real_ids[encoded.ids][new], starts[new], ends[new]


@lru_cache(maxsize=2)
def encoder_for(tokenizer: PreTrainedTokenizerBase) -> Encoder:
    return Encoder(tokenizer)


def shared_length(first: Sequence, second: Sequence) -> int:
    """The length of the common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
