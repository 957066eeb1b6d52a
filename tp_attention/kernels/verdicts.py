"""The outcomes of trials, kept on disk so that every run on a machine takes the same routes.

Runs then also round alike. There is one JSON file for each chip and set of versions. Deleting it
only makes the trials run again.
"""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from filelock import FileLock

from .chip import log, name_of
from .route import Route

FOLDER = "TP_ATTENTION_CACHE"  # the environment variable that moves the files
FORMAT = 1
_LOCK_SECONDS = 60


@dataclass(frozen=True)
class Verdict:
    """What became of a route."""

    reason: str | None = None  # why the twin runs; None if the route does
    error: float | None = None  # how far the two were apart
    speedup: float | None = None  # the twin's time over the route's


def machine(device: torch.device) -> dict[str, str | None]:
    """Return all that a verdict is taken to depend on: the chip, and the software's versions."""
    return {"chip": name_of(device), **_versions()}


def path_for(device: torch.device) -> Path:
    """Return the file that holds the verdicts for this device, with this software."""
    chip = re.sub(r"\W+", "-", name_of(device))
    fingerprint = _digest(json.dumps([FORMAT, machine(device)]).encode())
    return _folder() / f"routes-{chip}-{fingerprint}.json"


def read(route: Route) -> Verdict | None:
    """Return the verdict that some run has kept for the route, if any has."""
    stored = _read_all(path_for(route.device))
    return stored.get(_key(route))


def keep(route: Route, verdict: Verdict, replaces: bool) -> Verdict:
    """Store a verdict, and return the one that stands.

    Unless this one `replaces` it, a verdict that another process stored first stands. A folder that
    cannot be written gives a warning and no error.
    """
    path = path_for(route.device)
    key = _key(route)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            stored = _read_all(path)
            if key in stored and not replaces:
                return stored[key]
            stored[key] = verdict
            _write_all(path, stored, route.device)
    except OSError as error:
        _warn_not_kept(path.parent, error.strerror)
    return verdict


def _folder() -> Path:
    chosen = os.environ.get(FOLDER)
    if chosen:
        return Path(chosen)
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache, "tp-attention")


def _read_all(path: Path) -> dict[str, Verdict]:
    """Read a file's verdicts. One that is absent or damaged has none."""
    try:
        entries = json.loads(path.read_bytes())["verdicts"]
        return {key: Verdict(**entry) for key, entry in entries.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _write_all(path: Path, stored: dict[str, Verdict], device: torch.device) -> None:
    """Replace the file in one step, since readers do not take the lock."""
    content = {
        "version": FORMAT,
        "machine": machine(device),
        "verdicts": {key: asdict(verdict) for key, verdict in stored.items()},
    }
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)


def _key(route: Route) -> str:
    return f"{route.name}: {route.describe()}"


@cache
def _versions() -> dict[str, str | None]:
    """The version of our own kernels is a digest of this package's source."""
    try:
        triton_version = version("triton")
    except PackageNotFoundError:
        triton_version = None
    source_files = sorted(Path(__file__).parent.rglob("*.py"))
    source = b"".join(path.read_bytes() for path in source_files)
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": triton_version,
        "numpy": version("numpy"),
        "kernels": _digest(source),
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@cache  # so that it warns once
def _warn_not_kept(folder: Path, cause: str | None) -> None:
    log.warning(
        "tp-attention cannot keep its choice of routes in %s (%s), "
        "so another run may round otherwise; set %s",
        folder,
        cause,
        FOLDER,
    )
