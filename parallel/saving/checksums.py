"""Notice damage to the files that we wrote.

A file is either sealed, which means that it holds its own checksum, or listed in a sealed file.
"""

import json
import os
import re
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .files import read_json, replacing

SEAL = "tp-attention checksum"  # The JSON key under which a file holds its own checksum.
BLANK = "00000000"  # What stands there while the checksum is computed.
_SEAL_PATTERN = re.compile(rf'"{SEAL}": ?"([0-9a-f]{{8}})"'.encode())
_LONGEST_HEADER = 100_000_008  # The most bytes that safetensors allows before the tensors.
_CHUNK = 1 << 24
_THREADS = 4


def checksum(path: str | os.PathLike, blank: range = range(0)) -> str:
    """Return a file's checksum, for which the bytes at `blank` read as the digit 0.

    It is the CRC-32 of the CRC-32s of the file's chunks, so that threads can share the work.
    """
    with open(path, "rb") as file, ThreadPoolExecutor(_THREADS) as pool:

        def checksum_of_chunk(start: int) -> bytes:
            data = os.pread(file.fileno(), _CHUNK, start)
            blank_start = max(blank.start - start, 0)
            blank_stop = min(blank.stop - start, len(data))
            if blank_start < blank_stop:
                data = data[:blank_start] + b"0" * (blank_stop - blank_start) + data[blank_stop:]
            return zlib.crc32(data).to_bytes(4, "little")

        starts = range(0, os.path.getsize(path), _CHUNK)
        of_chunks = b"".join(pool.map(checksum_of_chunk, starts))
    return f"{zlib.crc32(of_chunks):08x}"


def check_files(folder: Path, checksums: Mapping[str, str]) -> None:
    """Raise unless each named file of `folder` exists and has its checksum."""
    for name, expected in checksums.items():
        path = folder / name
        if not path.exists():
            raise FileNotFoundError(f"the checkpoint is incomplete: {path} is missing")
        if checksum(path) != expected:
            raise _damage_error(path)


def seal(path: Path) -> None:
    """Fill in the checksum of a file that begins with JSON, whose first `SEAL` is `BLANK`."""
    match = _find_seal(path)
    assert match is not None
    with path.open("r+b") as file:
        file.seek(match.start(1))
        file.write(checksum(path).encode())


def _check_seal(path: str | os.PathLike) -> None:
    match = _find_seal(path)
    if match is None:
        raise _damage_error(path)
    if checksum(path, blank=range(match.start(1), match.end(1))) != match[1].decode():
        raise _damage_error(path)


def _find_seal(path: str | os.PathLike) -> re.Match[bytes] | None:
    with open(path, "rb") as file:
        return _SEAL_PATTERN.search(file.read(_LONGEST_HEADER))


def write_manifest(path: Path, manifest: Mapping[str, object]) -> None:
    """Write `manifest` as a sealed JSON file, which replaces any earlier one in one step."""
    with replacing(path) as draft:
        draft.write_text(json.dumps({SEAL: BLANK, **manifest}, indent=1))
        seal(draft)


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Read what `write_manifest` wrote, after `check_version`."""
    manifest = read_json(path)
    check_version(path, kind, manifest.get("version"), newest, has_seal=SEAL in manifest)
    manifest.pop(SEAL, None)
    return manifest


def check_version(
    path: str | os.PathLike, kind: str, version: object, newest: int, has_seal: bool
) -> None:
    """Raise a ValueError unless this release can read the file, and its seal is intact.

    Args:
        path: The file.
        kind: What the file should describe, for the error message.
        version: The format that the file says it has.
        newest: The newest format that this release reads.
        has_seal: Whether the file has a seal. Only format 1 may lack one.
    """
    if type(version) is not int:
        raise ValueError(f"{path} is damaged or describes no {kind}: it has no version")
    if version > newest:
        raise ValueError(f"{path} has {kind} format {version}; this release reads up to {newest}")
    if has_seal or version != 1:
        _check_seal(path)


def _damage_error(path: str | os.PathLike) -> ValueError:
    return ValueError(f"{path} is damaged: its checksum is not the one that it was written with")
