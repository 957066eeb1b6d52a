"""The token file: packed rows that all ranks map.

Each token is an int32: its id and two flags. After the last row come notes in JSON, their size, and a checksum of all.
Format 1 had the checksum alone. Format 2 has this layout, and was made by readers that misread some files.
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
from .sources import version_of


class Corpus:
    def __init__(self, path: Path, length: int) -> None:
        words = np.memmap(path, np.int32, "r")
        self.notes: dict[str, Any] = {
            "checksum": int(words[-1]),
            "tokens": len(words) - 1,
            "warnings": [],
        }
        self.notes |= {"day": None, "largest_id": 0, "endings": []}
        end = -1 if path.name.startswith("tokens-1-") else -2 - int(words[-2])
        self.notes |= json.loads(words[end:-2].tobytes() or "{}")
        self.path, self.rows, self.checksum = (
            path,
            words[:end].reshape(-1, length),
            self.notes["checksum"],
        )

    def __len__(self) -> int:
        return len(self.rows)

    def shuffled(self, start: int, count: int, seed: int) -> list[int]:
        """The rows at these places of an endless order, which visits each row once an epoch."""
        places = (divmod(place, len(self)) for place in range(start, start + count))
        return [int(_order(len(self), seed, epoch)[index]) for epoch, index in places]

    def batch(self, rows: list[int]) -> dict[str, Tensor]:
        """Positions restart with each document, and no token is predicted from another document."""
        words = torch.from_numpy(self.rows[rows].astype(np.int64))
        words[:, 0] |= STARTS
        columns, ids = torch.arange(words.shape[1]), words & ID
        positions = columns - (columns * (words & STARTS > 0)).cummax(1).values
        return {
            "input_ids": ids,
            "position_ids": positions,
            "labels": ids.where(words & ~ID == LEARNED, -100),
        }

    def counts(self, batch_size: int) -> dict[str, int]:
        blocks = (self.rows[start : start + 256, 1:] for start in range(0, len(self), 256))
        learned = sum(int((block & ~ID == LEARNED).sum()) for block in blocks)
        found = {"rows": len(self), "tokens": self.notes["tokens"], "learned_tokens": learned}
        return found | {"steps_per_epoch": -(-len(self) // batch_size)}

    def summary(self, batch_size: int) -> str:
        return "{} rows, {} tokens, {} learned tokens, {} steps in an epoch".format(
            *self.counts(batch_size).values()
        )


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(
        rows
    )  # the one generator that numpy never changes


def pack(sources: list[str], recipe: Recipe, folder: Path, resumed: int | None = None) -> Path:
    """The token file for these inputs. The first caller writes it, a document at a time, and others wait for it.

    `resumed` is the checksum of the tokens that the run has had so far.
    """
    path = _named(folder, 3, sources, recipe)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        # Earlier formats learned other tokens of some files, and a run that began on those goes on with them.
        for version in (1, 2):
            if resumed is not None and any(folder.glob(f"tokens-{version}-*.bin")):
                earlier = _named(folder, version, sources, recipe)
                if (
                    earlier.exists()
                    and _is_intact(earlier)
                    and Corpus(earlier, recipe.length).checksum == resumed
                ):
                    return earlier
        if (
            path.exists() and os.environ.get("LOCAL_RANK", "0") == "0" and not _is_intact(path)
        ):  # once a host
            print(
                f"warning: {path} is damaged: its checksum is wrong, so it is made anew",
                file=sys.stderr,
            )
            path.unlink()
        if not path.exists():
            _write(path, sources, recipe)
    return path


def _named(folder: Path, version: int, sources: list[str], recipe: Recipe) -> Path:
    """After all that decides the tokens."""
    versions = [version_of(source, as_released=version < 3) for source in sources]
    tokenizer = recipe.tokenizer
    shared = (
        recipe.length,
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.chat_template,
        tokenizer.eos_token_id,
    )
    identity = (
        ([each[0] for each in versions], *shared)
        if version == 1
        else (versions, recipe.control_tokens, *shared)
    )
    return (
        folder / f"tokens-{version}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.bin"
    )


def _write(path: Path, sources: list[str], recipe: Recipe) -> None:
    packer, checksum = Packer(recipe), 0
    with replacing(path) as draft, draft.open("wb") as out:
        for words in packer.pack(sources):
            out.write(words)
            checksum = zlib.crc32(words, checksum)
        if not out.tell():
            raise ValueError(f"{', '.join(sources[:3])}: there is no text to learn from")
        notes = json.dumps(
            packer.notes() | {"checksum": int(np.uint32(checksum).view(np.int32))}
        ).encode()
        notes += b" " * (-len(notes) % 4)
        notes += np.int32(len(notes) // 4).tobytes()
        out.write(notes + np.uint32(zlib.crc32(notes, checksum)).tobytes())


def _is_intact(path: Path) -> bool:
    if path.stat().st_size <= 4:
        return False
    data = np.memmap(path, np.uint8, "r")
    return np.uint32(zlib.crc32(data[:-4].data)).tobytes() == data[-4:].tobytes()
