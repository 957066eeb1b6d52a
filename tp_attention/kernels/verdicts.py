"""The outcomes of trials, kept on disk so that every run on a machine takes the same routes and rounds alike.

There is one JSON file for each chip and set of versions. Deleting it only makes the trials run again.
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

FOLDER = "TP_ATTENTION_CACHE"
FORMAT = 1


@dataclass(frozen=True)
class Verdict:
    reason: str | None = None  # why the twin runs; None if the route does
    error: float | None = None  # how far the two were apart
    speedup: float | None = None  # the twin's time over the route's


def machine(device: torch.device) -> dict[str, str | None]:
    """All that a verdict is taken to depend on."""
    return {"chip": name_of(device), **_versions()}


def path_for(device: torch.device) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tp-attention")
    facts = machine(device)
    chip = re.sub(r"\W+", "-", name_of(device))
    return Path(
        os.environ.get(FOLDER) or usual,
        f"routes-{chip}-{_digest(json.dumps([FORMAT, facts]).encode())}.json",
    )


def read(route: Route) -> Verdict | None:
    return _read_all(path_for(route.device)).get(_key(route))


def keep(route: Route, verdict: Verdict, replaces: bool) -> Verdict:
    """Store `verdict`, and return the one that stands: another process's, if that came first and is not replaced."""
    path = path_for(route.device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=60):
            stored = _read_all(path)
            if not replaces and _key(route) in stored:
                return stored[_key(route)]
            stored[_key(route)] = verdict
            entries = {key: asdict(each) for key, each in stored.items()}
            content = {"version": FORMAT, "machine": machine(route.device), "verdicts": entries}
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps(content, indent=1))
            draft.replace(path)
    except OSError as error:
        _say_not_kept(path.parent, error.strerror)
    return verdict


def _read_all(path: Path) -> dict[str, Verdict]:
    """Nothing, from a file that is absent or damaged."""
    try:
        return {
            key: Verdict(**entry)
            for key, entry in json.loads(path.read_bytes())["verdicts"].items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _key(route: Route) -> str:
    return f"{route.name}: {route.describe()}"


@cache
def _versions() -> dict[str, str | None]:
    try:
        triton = version("triton")
    except PackageNotFoundError:
        triton = None
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": triton,
        "kernels": _digest(sources),
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@cache
def _say_not_kept(folder: Path, cause: str | None) -> None:
    log.warning(
        "tp-attention cannot keep its choice of routes in %s (%s), so another run may round otherwise; set %s",
        folder,
        cause,
        FOLDER,
    )
