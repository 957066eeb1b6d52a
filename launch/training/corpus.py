"""Text and JSON Lines files as packed rows of tokens, in one file that all ranks map.

Each token is an int32: its id, and the flags below. A checksum follows the last row.
"""

import hashlib
import json
import os
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...parallel.saving.files import replacing
from ..text import encode_chat, encode_text

STARTS, LEARNED, ID = 1 << 30, 1 << 29, (1 << 29) - 1
_ROLES = ("system", "developer", "user", "assistant", "tool")
_PIECE = 1 << 18  # characters of a text file that are tokenized at once


class Run(NamedTuple):
    """Tokens, with their flags."""

    words: np.ndarray
    keep_whole: bool = False


class Corpus:
    def __init__(self, path: Path, length: int) -> None:
        words = np.memmap(path, np.int32, "r")
        self.rows, self.checksum = words[:-1].reshape(-1, length), int(words[-1])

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
        return {"input_ids": ids, "position_ids": positions, "labels": ids.where(words & ~ID == LEARNED, -100)}


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(rows)  # the one generator that numpy never changes


def pack(files: list[str], tokenizer: PreTrainedTokenizerBase, length: int, folder: Path) -> Path:
    """The packed file for these inputs. The first caller writes it, a document at a time, and others wait for it."""
    inputs = [(file, Path(file).stat().st_size, Path(file).stat().st_mtime_ns) for file in files]
    identity = (inputs, length, tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token_id)
    path = folder / f"tokens-1-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.bin"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if path.exists() and os.environ.get("LOCAL_RANK", "0") == "0" and not _is_intact(path):  # once a host
            print(f"warning: {path} is damaged: its checksum is wrong, so it is made anew", file=sys.stderr)
            path.unlink()
        if not path.exists():
            with replacing(path) as draft, draft.open("wb") as out:
                checksum = 0
                for words in _fill_rows((run for file in files for run in _read(file, tokenizer)), length):
                    out.write(words)
                    checksum = zlib.crc32(words, checksum)
                if not out.tell():
                    raise ValueError(f"{', '.join(files)}: there is no text to learn from")
                out.write(np.uint32(checksum).tobytes())
    return path


def _is_intact(path: Path) -> bool:
    if path.stat().st_size <= 4:
        return False
    data = np.memmap(path, np.uint8, "r")
    return np.uint32(zlib.crc32(data[:-4].data)).tobytes() == data[-4:].tobytes()


def _fill_rows(runs: Iterator[Run], length: int) -> Iterator[bytes]:
    """Text flows over the end of a row. A conversation that fits in one moves to the next, keeping its question."""
    room = 0
    for words, keep_whole in runs:
        if keep_whole and 0 < room < len(words) <= length:
            yield _padding(room)
            room = 0
        yield words.astype(np.int32).tobytes()
        room = (room - len(words)) % length
    yield _padding(room)


def _padding(count: int) -> bytes:
    return (STARTS * (np.arange(count) == 0)).astype(np.int32).tobytes()


def _read(file: str, tokenizer: PreTrainedTokenizerBase) -> Iterator[Run]:
    """A file whose name ends in .jsonl, .ndjson or .json has a document a line, and any other is one document."""
    try:
        with open(file, encoding="utf-8-sig") as lines:
            if Path(file).suffix.lower() not in (".jsonl", ".ndjson", ".json"):
                yield from _document(iter(lambda: "".join(lines.readlines(_PIECE)), ""), tokenizer)
                return
            for number, line in enumerate(lines, 1):
                try:
                    yield from _row(json.loads(line), tokenizer) if line.strip() else ()
                except json.JSONDecodeError as error:
                    raise ValueError(f"{file}, line {number}: not JSON ({error.msg}, column {error.colno})") from None
                except (ValueError, RecursionError) as error:
                    raise ValueError(f"{file}, line {number}: {error}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error.reason})") from None


def _document(pieces: Iterator[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[Run]:
    started, gap = False, ""
    for piece in pieces:
        text = gap + piece if started else piece.lstrip("\n")
        body = text.rstrip("\n")
        if body.strip():  # blank lines count only between text
            words = np.array(encode_text(tokenizer, body, not started)) | LEARNED
            words[0] |= 0 if started else STARTS
            yield Run(words)
            started, gap = True, text[len(body) :]
        else:
            gap = text
    if started and tokenizer.eos_token_id is not None:
        yield Run(np.array([tokenizer.eos_token_id | LEARNED]))


def _row(row: object, tokenizer: PreTrainedTokenizerBase) -> Iterator[Run]:
    json.dumps(row, ensure_ascii=False).encode()  # refuses half a surrogate pair, on which the tokenizer would crash
    messages = row.get("messages") if isinstance(row, dict) else None
    if messages is None:
        if not isinstance(row, dict) or not isinstance(row.get("text"), str):
            raise ValueError('expected an object with a "text" string or a "messages" list')
        yield from _document(iter([row["text"]]), tokenizer)
        return
    if not isinstance(messages, list) or not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str) for m in messages
    ):
        raise ValueError('"messages" must be a list of objects with "role" and "content" strings')
    if unknown := {message["role"] for message in messages} - set(_ROLES):
        raise ValueError(f"unknown role {unknown.pop()!r}; use {', '.join(_ROLES)}")
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError('"messages" has no reply, with the role "assistant", to learn from')
    if not tokenizer.chat_template:
        raise ValueError('"messages" need a tokenizer with a chat template; use "text"')
    ids, is_reply = encode_chat(tokenizer, messages, wants_reply=False)
    words = np.array(ids) | LEARNED * np.array(is_reply)
    words[0] |= STARTS
    yield Run(words, keep_whole=True)
