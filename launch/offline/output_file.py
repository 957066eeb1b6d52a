"""The file that `generate --prompts` writes, and how the same command goes on in it."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO

from ...inference.identity import difference
from ...inference.requests import Completion
from ...parallel.saving.files import read_json, replacing, writing
from ..lock import lock

FORMAT = 1
_OURS = ("text", "token_ids", "finish_reason")
_IF_UNRECORDED = {"--repetition-penalty": 1.0, "--min-p": 0.0, "--suppress-tokens": []}  # then they were not applied


def line_of(fields: dict[str, Any], completion: Completion) -> bytes:
    return _encoded(fields, {name: getattr(completion, name) for name in _OURS}) + b"\n"


def _encoded(fields: dict[str, Any], ours: dict[str, Any]) -> bytes:
    renamed = {}
    for name, value in fields.items():  # a row's own `text` becomes `input_text`
        while name in _OURS or (name.startswith("input_") and name in renamed):
            name = f"input_{name}"
        renamed[name] = value
    return json.dumps(renamed | ours, ensure_ascii=False, default=str).encode(errors="backslashreplace")


class OutputFile:
    """A hidden file beside it records which command writes it, so that no other continues it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._record = path, file, path.with_name(f".{path.name}.tp-attention")
        self.known: dict[str, Any] = {}
        if os.fstat(file.fileno()).st_size and self._record.exists():
            self.known = read_json(self._record)
            if self.known.get("format") != FORMAT:
                raise ValueError(f"{self._record} has format {self.known.get('format')}; this release reads {FORMAT}")
        self.day = date.fromisoformat(self.known["day"]) if self.known else date.today()  # for the chat template

    def resume(self, settings: dict[str, Any], digests: dict[int, str], expected: Iterable[dict[str, Any]]) -> int:
        """How many whole lines it has; one that a kill has cut short goes.

        `digests` are those of the first rows, by their number, and `expected` has the row's fields for each line.
        """
        advice = "delete it, or use another --output"
        if self.known and (reason := difference(_IF_UNRECORDED | self.known.get("settings", {}), settings)):
            raise ValueError(f"{self._path} was written by another command ({reason}); {advice}")
        if self.known and digests.get(self.known["rows"]) != self.known["digest"]:
            raise ValueError(f"{self._path} was written for other prompts; {advice}")
        count, size, expected = 0, 0, iter(expected)
        self._file.seek(0)
        for line in self._file:
            fields, is_whole = next(expected, None), line.endswith(b"\n")
            start = None if fields is None else _encoded(fields, {"text": ""})[:-2]
            if start is None or not (line.startswith(start) or (not is_whole and start.startswith(line.rstrip(b"\0")))):
                raise ValueError(f"line {count + 1} of {self._path} is no completion of these prompts; {advice}")
            if is_whole and b'"finish_reason"' not in line:
                raise ValueError(f"line {count + 1} of {self._path} is no completion; {advice}")
            count, size = count + is_whole, size + len(line) * is_whole
        record = {"format": FORMAT, "settings": settings, "day": self.day.isoformat(), "rows": max(digests)}
        with replacing(self._record) as draft:
            draft.write_text(json.dumps(record | {"digest": digests[max(digests)]}))
        self._file.truncate(size)
        return count

    def write(self, lines: bytes) -> None:
        with writing(self._path):
            self._file.write(lines)
            self._file.flush()


@contextmanager
def opened(path: Path) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise ValueError(f"--output needs a file, got {path}; without --output the lines go to stdout")
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not path.exists()
    with writing(path), path.open("a+b") as file:
        lock(file, f"on {path}")
        try:
            yield OutputFile(path, file)
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
