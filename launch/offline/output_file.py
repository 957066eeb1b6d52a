"""The file that `generate --prompts` writes, and how the same command goes on in it."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO

from ...inference.identity import difference
from ...inference.requests import Completion
from ...parallel.saving.files import read_json, replacing, writing
from ..lock import locked

FORMAT = 2
_ADVICE = "delete it, or use another --output"
_RECORD_END = b'"}'  # after the checksums of the lines, which grow in place
_OURS = ("text", "token_ids", "finish_reason")
_IF_UNRECORDED = {
    "--repetition-penalty": 1.0,
    "--min-p": 0.0,
    "--suppress-tokens": [],
}  # then they were not applied


def line_of(fields: dict[str, Any], completion: Completion) -> bytes:
    return _encoded(fields, {name: getattr(completion, name) for name in _OURS}) + b"\n"


def _encoded(fields: dict[str, Any], ours: dict[str, Any]) -> bytes:
    renamed = {}
    for name, value in fields.items():  # a row's own `text` becomes `input_text`
        while name in _OURS or (name.startswith("input_") and name in renamed):
            name = f"input_{name}"
        renamed[name] = value
    return json.dumps(renamed | ours, ensure_ascii=False, default=str).encode(
        errors="backslashreplace"
    )


@dataclass
class Origin:
    """All that decides the lines."""

    settings: dict[str, Any]
    prompts: dict[int, str]  # digests of the first rows, by their number
    model_checksum: str
    model_files: Sequence[Path]
    model_names: dict[str, str | None]  # by which format 1 knows the model and the adapter


class OutputFile:
    """A hidden file beside it records where its lines come from, so that only the same work goes on in it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._record = (
            path,
            file,
            path.with_name(f".{path.name}.tp-attention"),
        )
        self.known: dict[str, Any] = {}
        if os.fstat(file.fileno()).st_size and self._record.exists():
            self.known = read_json(self._record)
            if self.known.get("format") not in (1, FORMAT):
                raise ValueError(
                    f"{self._record} has format {self.known.get('format')}; this release reads {FORMAT}"
                )
        self.day = (
            date.fromisoformat(self.known["day"]) if self.known else date.today()
        )  # for the chat template

    def resume(self, origin: Origin, expected: Iterable[dict[str, Any]]) -> int:
        """How many whole lines it has; one that a kill has cut short goes. `expected` has each line's row's fields."""
        if self.known:
            self._check_origin(origin)
        checksums, size, expected = [], 0, iter(expected)
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            self._check_line(number, line, next(expected, None))
            if line.endswith(b"\n"):
                checksums.append(_checksum(line))
                size += len(line)
        rows = max(origin.prompts)
        record = {
            "format": FORMAT,
            "settings": origin.settings,
            "model": origin.model_checksum,
            "day": self.day.isoformat(),
            "rows": rows,
            "digest": origin.prompts[rows],
            "lines": "".join(checksums),
        }
        with replacing(self._record) as draft:
            draft.write_text(json.dumps(record))
        self._file.truncate(size)
        return len(checksums)

    def write(self, lines: Sequence[bytes]) -> None:
        """The record comes first, so that a kill leaves no line that it does not know."""
        if not lines:
            return
        with writing(self._record), self._record.open("r+b", buffering=0) as record:
            record.seek(-len(_RECORD_END), os.SEEK_END)
            record.write("".join(map(_checksum, lines)).encode() + _RECORD_END)
        with writing(self._path):
            self._file.write(b"".join(lines))
            self._file.flush()

    def _check_origin(self, origin: Origin) -> None:
        saved = _IF_UNRECORDED | self.known.get("settings", {})
        if reason := difference(saved, origin.settings | origin.model_names):
            raise ValueError(f"{self._path} was written by another command ({reason}); {_ADVICE}")
        if origin.prompts.get(self.known["rows"]) != self.known["digest"]:
            raise ValueError(f"{self._path} was written for other prompts; {_ADVICE}")
        if self.known["format"] == 1:  # it has no checksum, and was written as its last job began
            is_same_model = all(
                file.stat().st_mtime <= self._record.stat().st_mtime for file in origin.model_files
            )
        else:
            is_same_model = self.known["model"] == origin.model_checksum
        if not is_same_model:
            raise ValueError(
                f"{self._path} was written by another model, or before its files changed; {_ADVICE}"
            )

    def _check_line(self, number: int, line: bytes, fields: dict[str, Any] | None) -> None:
        place, is_whole = f"line {number} of {self._path}", line.endswith(b"\n")
        start = None if fields is None else _encoded(fields, {"text": ""})[:-2]
        if start is None or not (
            line.startswith(start) or (not is_whole and start.startswith(line.rstrip(b"\0")))
        ):
            raise ValueError(f"{place} is no completion of these prompts; {_ADVICE}")
        if is_whole and b'"finish_reason"' not in line:
            raise ValueError(f"{place} is no completion; {_ADVICE}")
        if not self.known:
            raise ValueError(
                f"{self._record} is missing, so nothing says what {self._path} answers; {_ADVICE}"
            )
        if (
            is_whole
            and "lines" in self.known
            and self.known["lines"][8 * number - 8 : 8 * number] != _checksum(line)
        ):
            raise ValueError(
                f"{place} is not what this command wrote there; delete the lines from that one on"
            )


def _checksum(line: bytes) -> str:
    return f"{zlib.crc32(line.rstrip()):08x}"


@contextmanager
def opened(path: Path) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise ValueError(
            f"--output needs a file, got {path}; without --output the lines go to stdout"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not path.exists()
    with writing(path), path.open("a+b") as file, locked(file, f"on {path}"):
        try:
            yield OutputFile(path, file)
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
