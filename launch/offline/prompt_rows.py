"""Read and check the rows of the file that `generate --prompts` is given."""

import hashlib
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...inference.limits import Limits
from ..data_sets.columns import OF_A_PROMPT, with_plain_names
from ..data_sets.sources import read
from .texts import Prompter

_PROMPT_FIELDS = ("prompt", "messages")
_END_OF_ROW = -1  # no token has this id


class Row(NamedTuple):
    """A row whose prompt has been tokenized."""

    place: str  # the file and line, for messages
    fields: dict[str, Any]  # all but the prompt; they are copied to the output
    tokens: np.ndarray


class Survey(NamedTuple):
    """What one pass through all rows finds."""

    num_rows: int
    digests: dict[int, str]  # of the tokens of the first rows, by how many they are
    longest: Row


class PromptRows:
    """The rows of a file. Each method reads it anew, so that it need not fit in memory."""

    def __init__(self, path: str, prompter: Prompter, limits: Limits) -> None:
        self._path = path
        self._prompter = prompter
        self._limits = limits

    def tokenized(self, start: int = 0) -> Iterator[Row]:
        """Yield the rows from index `start` on."""
        for place, fields, prompt in islice(self._read(), start, None):
            try:
                ids = self._prompter.ids(prompt, fields)
                tokens = self._limits.checked_tokens(ids, "the prompt")
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            yield Row(place, fields, tokens)

    def fields_by_line(self, lines_per_row: int) -> Iterator[dict[str, Any]]:
        """Yield the row's fields for each line of the output."""
        for _, fields, _ in self._read():
            yield from repeat(fields, lines_per_row)

    def survey(self, earlier_rows: int | None) -> Survey:
        """Check every row. Take a digest of all, and of the first `earlier_rows`."""
        digest = hashlib.sha256()
        digests = {}
        longest = None
        count = 0
        for row in self.tokenized():
            count += 1
            digest.update(np.append(row.tokens, _END_OF_ROW).tobytes())
            if count == earlier_rows:
                digests[count] = digest.hexdigest()
            if longest is None or len(row.tokens) > len(longest.tokens):
                longest = row
        if longest is None:
            raise ValueError("the file of --prompts has no rows")
        digests[count] = digest.hexdigest()
        return Survey(count, digests, longest)

    def _read(self) -> Iterator[tuple[str, dict[str, Any], str | list]]:
        """Yield each row's place, its other fields, and its prompt."""
        source = str(Path(self._path).absolute())  # a relative one would name a data set on the Hub
        for place, given in read(source, may_be_document=False):
            try:
                row = with_plain_names(given, OF_A_PROMPT) if isinstance(given, dict) else {}
                prompt = _prompt_in(row)
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            fields = {name: value for name, value in row.items() if name not in _PROMPT_FIELDS}
            yield place, fields, prompt


def _prompt_in(row: dict[str, Any]) -> str | list:
    present = [name for name in _PROMPT_FIELDS if row.get(name) is not None]
    filled = [name for name in present if row[name] != ""]  # a table has "" for an empty cell
    if len(filled) > 1:
        raise ValueError('a row needs "prompt" or "messages"; this one has both')
    if not present:
        found = ", ".join(map(repr, list(row)[:8])) or "neither"
        raise ValueError(f'a row needs "prompt" or "messages"; this one has {found}')

    name = filled[0] if filled else present[0]
    prompt = row[name]
    if name == "messages" and not isinstance(prompt, list):
        raise ValueError('"messages" must be a list')
    if not isinstance(prompt, str | list):
        raise ValueError('"prompt" must be a string')
    return prompt
