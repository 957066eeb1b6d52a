"""Notice damage to files that we wrote. A file is listed in a sealed one, or is sealed: it holds its own checksum."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .files import read_json, replacing

SEAL, BLANK = "tp-attention checksum", "00000000"
_SEAL = re.compile(rf'"{SEAL}": ?"([0-9a-f]{{8}})"'.encode())
_CHUNK = 1 << 24


def checksum(path: str | os.PathLike, blank: range = range(0)) -> str:
    """The CRC-32 of the CRC-32s of a file's chunks, so that threads share the work. `blank` reads as the digit 0."""

    def of_chunk(start: int) -> bytes:
        data = os.pread(file.fileno(), _CHUNK, start)
        if hidden := range(max(blank.start - start, 0), min(blank.stop - start, len(data))):
            data = data[: hidden.start] + b"0" * len(hidden) + data[hidden.stop :]
        return zlib.crc32(data).to_bytes(4, "little")

    with open(path, "rb") as file, ThreadPoolExecutor(4) as pool:
        return f"{zlib.crc32(b''.join(pool.map(of_chunk, range(0, os.path.getsize(path), _CHUNK)))):08x}"


def check_files(folder: Path, checksums: Mapping[str, str]) -> None:
    for name, expected in checksums.items():
        if not (folder / name).exists():
            raise FileNotFoundError(f"the checkpoint is incomplete: {folder / name} is missing")
        if checksum(folder / name) != expected:
            raise _damaged(folder / name)


def seal(path: Path) -> None:
    """Fill in the checksum of a file that begins with JSON, in which the first `SEAL` is `BLANK`."""
    found = _find_seal(path)
    assert found is not None
    with path.open("r+b") as file:
        file.seek(found.start(1))
        file.write(checksum(path).encode())


def check_seal(path: str | os.PathLike) -> None:
    found = _find_seal(path)
    if found is None or checksum(path, range(*found.span(1))) != found[1].decode():
        raise _damaged(path)


def write_manifest(path: Path, manifest: Mapping[str, object]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps({SEAL: BLANK, **manifest}, indent=1))
        seal(draft)


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """What `write_manifest` wrote, or the same without a seal from format 1."""
    manifest = read_json(path)
    check_version(path, kind, manifest.get("version"), newest, SEAL in manifest)
    manifest.pop(SEAL, None)
    return manifest


def check_version(
    path: str | os.PathLike, kind: str, version: object, newest: int, has_seal: bool
) -> None:
    if type(version) is not int:
        raise ValueError(f"{path} is damaged or describes no {kind}: it has no version")
    if version > newest:
        raise ValueError(f"{path} has {kind} format {version}; this release reads up to {newest}")
    if has_seal or version != 1:
        check_seal(path)


def _find_seal(path: str | os.PathLike) -> re.Match[bytes] | None:
    with open(path, "rb") as file:
        return _SEAL.search(file.read(100_000_008))  # the longest header of safetensors


def _damaged(path: str | os.PathLike) -> ValueError:
    return ValueError(f"{path} is damaged: its checksum is not the one that it was written with")
