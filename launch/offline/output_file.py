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
_COMPLETION_FIELDS = ("text", "token_ids", "finish_reason")
_CHECKSUM_DIGITS = 8
# The record's last value is the lines' checksums, as one string. It grows in place, before this.
_RECORD_END = b'"}'
# A record that lacks one of these settings is from a run that did not apply it.
_IF_UNRECORDED = {"--repetition-penalty": 1.0, "--min-p": 0.0, "--suppress-tokens": []}


@dataclass
class Origin:
    """All that decides the lines."""

    settings: dict[str, Any]
    prompt_digests: dict[int, str]  # of the first rows, by how many they are
    model_checksum: str
    model_files: Sequence[Path]
    model_names: dict[str, str | None]  # by which format 1 knows the model and the adapter


class OutputFile:
    """An open output, with its record: a hidden file beside it that says where its lines are from.

    Only the same work may go on in an output. Call `resume` once, and then `write`.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._record_path = path.with_name(f".{path.name}.tp-attention")
        self._record = self._read_record()  # as an earlier job left it, or else empty

        self.recorded_rows: int | None = self._record.get("rows")  # of that job's prompts
        self.day = date.today()  # what the chat template takes for today
        if self._record:
            self.day = date.fromisoformat(self._record["day"])

    def resume(self, origin: Origin, expected: Iterable[dict[str, Any]]) -> int:
        """Check the lines that are there, and drop one that a kill has left incomplete.

        Args:
            origin: What this job's lines come from.
            expected: For each line of the finished file, the fields of its row.

        Returns:
            The number of lines that are kept.
        """
        if self._record:
            self._check_origin(origin)
        expected = iter(expected)
        checksums = []
        kept_bytes = 0
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            self._check_line(number, line, next(expected, None))
            if line.endswith(b"\n"):
                checksums.append(_checksum(line))
                kept_bytes += len(line)
        self._write_record(origin, checksums)
        self._file.truncate(kept_bytes)
        return len(checksums)

    def write(self, lines: Sequence[bytes]) -> None:
        """Append lines. The record gets them first, so that a kill leaves none that it lacks."""
        if not lines:
            return
        checksums = "".join(map(_checksum, lines)).encode()
        with writing(self._record_path), self._record_path.open("r+b", buffering=0) as record:
            record.seek(-len(_RECORD_END), os.SEEK_END)
            record.write(checksums + _RECORD_END)
        with writing(self._path):
            self._file.write(b"".join(lines))
            self._file.flush()

    def _read_record(self) -> dict[str, Any]:
        if _is_empty(self._file) or not self._record_path.exists():
            return {}
        record = read_json(self._record_path)
        if record.get("format") not in (1, FORMAT):
            raise ValueError(
                f"{self._record_path} has format {record.get('format')}; this release reads "
                f"{FORMAT}"
            )
        return record

    def _write_record(self, origin: Origin, checksums: list[str]) -> None:
        rows = max(origin.prompt_digests)
        record = {
            "format": FORMAT,
            "settings": origin.settings,
            "model": origin.model_checksum,
            "day": self.day.isoformat(),
            "rows": rows,
            "digest": origin.prompt_digests[rows],
            "lines": "".join(checksums),  # it must be last; see `_RECORD_END`
        }
        with replacing(self._record_path) as draft:
            draft.write_text(json.dumps(record))

    def _check_origin(self, origin: Origin) -> None:
        saved_settings = _IF_UNRECORDED | self._record.get("settings", {})
        if reason := difference(saved_settings, origin.settings | origin.model_names):
            raise ValueError(f"{self._path} was written by another command ({reason}); {_ADVICE}")
        if origin.prompt_digests.get(self._record["rows"]) != self._record["digest"]:
            raise ValueError(f"{self._path} was written for other prompts; {_ADVICE}")
        if not self._is_from_same_model(origin):
            raise ValueError(
                f"{self._path} was written by another model, or before its files changed; {_ADVICE}"
            )

    def _is_from_same_model(self, origin: Origin) -> bool:
        if self._record["format"] == 1:  # it has no checksum, and was written as its last job began
            recorded_at = self._record_path.stat().st_mtime
            return all(file.stat().st_mtime <= recorded_at for file in origin.model_files)
        return self._record["model"] == origin.model_checksum

    def _check_line(self, number: int, line: bytes, fields: dict[str, Any] | None) -> None:
        """Refuse a line that this work has not written. `fields` is None past the last row."""
        place = f"line {number} of {self._path}"
        is_complete = line.endswith(b"\n")
        if fields is None or not _begins_with(line, fields):
            raise ValueError(f"{place} is no completion of these prompts; {_ADVICE}")
        if is_complete and b'"finish_reason"' not in line:
            raise ValueError(f"{place} is no completion; {_ADVICE}")
        if not self._record:
            raise ValueError(
                f"{self._record_path} is missing, so nothing says what {self._path} answers; "
                f"{_ADVICE}"
            )
        if is_complete and "lines" in self._record:  # format 1 has no checksums
            end = number * _CHECKSUM_DIGITS
            if self._record["lines"][end - _CHECKSUM_DIGITS : end] != _checksum(line):
                raise ValueError(
                    f"{place} is not what this command wrote there; delete the lines from that "
                    "one on"
                )


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    """Open and lock an output. If this makes the file and nothing is written, it is removed."""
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
            if is_new and _is_empty(file):
                path.unlink(missing_ok=True)


def line_of(fields: dict[str, Any], completion: Completion) -> bytes:
    """Return the line for a completion of the row that has these other `fields`."""
    completion_fields = {name: getattr(completion, name) for name in _COMPLETION_FIELDS}
    return _encoded(fields, completion_fields) + b"\n"


def _encoded(row_fields: dict[str, Any], completion_fields: dict[str, Any]) -> bytes:
    renamed: dict[str, Any] = {}
    for name, value in row_fields.items():
        # A row's own `text` becomes `input_text`, and so on until the name is free.
        while name in _COMPLETION_FIELDS or (name.startswith("input_") and name in renamed):
            name = f"input_{name}"
        renamed[name] = value
    text = json.dumps(renamed | completion_fields, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace")


def _begins_with(line: bytes, fields: dict[str, Any]) -> bool:
    """Say whether `line` begins as a line of that row does, for as far as it was written."""
    start = _encoded(fields, {"text": ""}).removesuffix(b'"}')
    if line.startswith(start):
        return True
    # After a crash, zeros may stand for what never reached the disk.
    return not line.endswith(b"\n") and start.startswith(line.rstrip(b"\0"))


def _checksum(line: bytes) -> str:
    return f"{zlib.crc32(line.rstrip()):0{_CHECKSUM_DIGITS}x}"


def _is_empty(file: BinaryIO) -> bool:
    return os.fstat(file.fileno()).st_size == 0
