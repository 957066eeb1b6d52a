"""The token file, whose packed rows all ranks map into memory.

Each token is one int32 word with its id and two flags. After the last row come notes in JSON, their
size in words, and a checksum of all that. Format 1 has only the checksum after its rows. Format 2
has today's layout, and was made by readers that misread some files.
"""

import hashlib
import json
import os
import sys
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ...parallel.saving.files import replacing
from .packing import ID, LEARNED, STARTS, Packer, Recipe
from .rows import IGNORED
from .sources import version_of

_FORMAT = 3
_EARLIER_FORMATS = (1, 2)
_WORD_BYTES = 4
_ROWS_AT_ONCE = 256  # when counting, to bound the memory


class Corpus:
    """A token file that is open for reading, as rows of `length` tokens."""

    def __init__(self, path: Path, length: int) -> None:
        words = np.memmap(path, np.int32, "r")
        # These stand for the notes that a file of format 1 lacks.
        self.notes: dict[str, Any] = {
            "checksum": int(words[-1]),
            "tokens": len(words) - 1,
            "warnings": [],
            "day": None,
            "largest_id": 0,
            "endings": [],
        }
        if path.name.startswith("tokens-1-"):
            rows_end = -1
        else:
            notes_size = int(words[-2])
            rows_end = -2 - notes_size
            self.notes |= json.loads(words[rows_end:-2].tobytes() or "{}")
        self.path = path
        self.rows = words[:rows_end].reshape(-1, length)
        self.checksum: int = self.notes["checksum"]

    def __len__(self) -> int:
        return len(self.rows)

    def shuffled(self, start: int, count: int, seed: int) -> list[int]:
        """Return `count` rows' numbers from an endless order that has each row once an epoch."""
        numbers = []
        for position in range(start, start + count):
            epoch, index = divmod(position, len(self))
            numbers.append(int(_order_of_epoch(len(self), seed, epoch)[index]))
        return numbers

    def batch(self, rows: list[int]) -> dict[str, Tensor]:
        """Return a model's inputs for these rows, each of shape (rows, length).

        Positions restart with each document, and no token is predicted from another document.
        """
        words = torch.from_numpy(self.rows[rows].astype(np.int64))
        words[:, 0] |= STARTS  # a document that flows over from the last row begins anew
        ids = words & ID
        columns = torch.arange(words.shape[1])
        starts_document = (words & STARTS) != 0
        document_start = torch.where(starts_document, columns, 0).cummax(1).values
        return {
            "input_ids": ids,
            "position_ids": columns - document_start,
            "labels": ids.where(_is_label(words), IGNORED),
        }

    def counts(self, batch_size: int) -> dict[str, int]:
        learned = 0
        for start in range(0, len(self), _ROWS_AT_ONCE):
            block = self.rows[start : start + _ROWS_AT_ONCE, 1:]
            learned += int(_is_label(block).sum())
        return {
            "rows": len(self),
            "tokens": self.notes["tokens"],
            "learned_tokens": learned,
            "steps_per_epoch": (len(self) + batch_size - 1) // batch_size,
        }

    def summary(self, batch_size: int) -> str:
        counts = self.counts(batch_size)
        return (
            f"{counts['rows']} rows, {counts['tokens']} tokens, "
            f"{counts['learned_tokens']} learned tokens, "
            f"{counts['steps_per_epoch']} steps in an epoch"
        )


def _is_label(words: Tensor | np.ndarray) -> Any:
    """Return a mask of the tokens that are learned and are not the first of their document."""
    flags = words & ~ID
    return flags == LEARNED


@lru_cache(maxsize=2)
def _order_of_epoch(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState is the one generator whose numbers numpy never changes.
    return np.random.RandomState([seed, epoch]).permutation(rows)


def pack(sources: list[str], recipe: Recipe, folder: Path, resumed: int | None = None) -> Path:
    """Return the token file in `folder` for these inputs, and write it if there is none.

    The first caller writes it, a document at a time, and the others wait. `resumed` is the checksum
    of the tokens that the run has had so far.
    """
    path = _path_for(folder, _FORMAT, sources, recipe)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if resumed is not None:
            earlier = _find_in_earlier_format(folder, sources, recipe, resumed)
            if earlier:
                return earlier
        is_first_on_host = os.environ.get("LOCAL_RANK", "0") == "0"
        if is_first_on_host and path.exists() and not _is_intact(path):
            warning = f"warning: {path} is damaged: its checksum is wrong, so it is made anew"
            print(warning, file=sys.stderr)
            path.unlink()
        if not path.exists():
            _write(path, sources, recipe)
    return path


def _find_in_earlier_format(
    folder: Path, sources: list[str], recipe: Recipe, checksum: int
) -> Path | None:
    """Earlier formats learned other tokens of some files. A run that began on one keeps it."""
    for version in _EARLIER_FORMATS:
        if not any(folder.glob(f"tokens-{version}-*.bin")):
            continue
        path = _path_for(folder, version, sources, recipe)
        if path.exists() and _is_intact(path) and Corpus(path, recipe.length).checksum == checksum:
            return path
    return None


def _path_for(folder: Path, version: int, sources: list[str], recipe: Recipe) -> Path:
    """Name the token file of that format after all that decides its tokens."""
    as_released = version in _EARLIER_FORMATS
    source_versions = [version_of(source, as_released) for source in sources]
    identity: list[object] = [source_versions, recipe.control_tokens]
    if version == 1:
        identity = [[each[0] for each in source_versions]]
    tokenizer = recipe.tokenizer
    identity += [
        recipe.length,
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.chat_template,
        tokenizer.eos_token_id,
    ]
    digest = hashlib.sha256(repr(tuple(identity)).encode()).hexdigest()
    return folder / f"tokens-{version}-{digest[:16]}.bin"


def _write(path: Path, sources: list[str], recipe: Recipe) -> None:
    packer = Packer(recipe)
    checksum = 0
    with replacing(path) as draft, draft.open("wb") as out:
        for words in packer.pack(sources):
            out.write(words)
            checksum = zlib.crc32(words, checksum)
        if out.tell() == 0:
            raise ValueError(f"{', '.join(sources[:3])}: there is no text to learn from")

        signed_checksum = int(np.uint32(checksum).view(np.int32))
        notes = json.dumps(packer.notes() | {"checksum": signed_checksum}).encode()
        notes += b" " * (-len(notes) % _WORD_BYTES)
        trailer = notes + np.int32(len(notes) // _WORD_BYTES).tobytes()
        out.write(trailer)
        out.write(np.uint32(zlib.crc32(trailer, checksum)).tobytes())


def _is_intact(path: Path) -> bool:
    """Return whether the file's last word is the checksum of all before it."""
    if path.stat().st_size <= _WORD_BYTES:
        return False
    data = np.memmap(path, np.uint8, "r")
    checksum = np.uint32(zlib.crc32(data[:-_WORD_BYTES].data))
    return checksum.tobytes() == data[-_WORD_BYTES:].tobytes()
