"""From a hub name to a local folder."""

import glob
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ...parallel.saving.files import read_json

TEXT_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch(
    name_or_folder: str | os.PathLike, patterns: list[str], subfolder: str = "", **options: Any
) -> Path:
    """A local folder or config as it is, or a hub repository's matching files, downloaded once a host."""
    if (folder := Path(name_or_folder).expanduser()).is_dir() or (
        folder.is_file() and folder.suffix == ".json"
    ):
        return folder / subfolder
    patterns = [Path(subfolder, pattern).as_posix() for pattern in patterns]
    try:
        return Path(
            snapshot_download(str(name_or_folder), allow_patterns=patterns, **options), subfolder
        )
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        # Offline, the cache may lack files that match and that nobody reads. Whoever needs one says so.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached, subfolder)
        reason = str(error).strip().splitlines()[0]
        raise FileNotFoundError(
            f"{name_or_folder} is no folder, and the hub did not provide it: {reason}"
        ) from None


def fetch_with_weights(name_or_folder: str | os.PathLike, **options: Any) -> Path:
    """`fetch` for the text files, and for the weights that they name."""
    folder = fetch(name_or_folder, TEXT_FILES, **options)
    named = [glob.escape(path.relative_to(folder).as_posix()) for path in _named_weights(folder)]
    return fetch(name_or_folder, [*TEXT_FILES, WEIGHTS, *named], **options)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would read."""
    files = _named_weights(folder)
    if missing := [path for path in files if not path.exists()]:
        hint = (
            f" and no {WEIGHTS_INDEX}; only safetensors are read"
            if missing[0] == folder / WEIGHTS
            else ""
        )
        raise FileNotFoundError(f"{folder} has no {missing[0].relative_to(folder)}{hint}")
    return files


def _named_weights(folder: Path) -> list[Path]:
    config = folder / "config.json"
    name = read_json(config).get("transformers_weights") if config.exists() else None
    if name is None:
        name = (
            WEIGHTS_INDEX
            if (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists()
            else WEIGHTS
        )
    elif not str(name).endswith((".safetensors", ".safetensors.index.json")):
        raise ValueError(
            f"{config} has transformers_weights={name!r}, and only safetensors are read"
        )
    names = (
        set(read_json(_inside(folder, name))["weight_map"].values())
        if name.endswith(".json")
        else {name}
    )
    return [_inside(folder, each) for each in sorted(names)]


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"the model in {folder} names the weights {name}, which lie outside it")
    return folder / name
