"""From a model's name on the hub to a local folder, and to the files with its weights."""

import glob
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ...parallel.saving.files import read_json

TEXT_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def fetch(
    name_or_folder: str | os.PathLike, patterns: list[str], subfolder: str = "", **options: Any
) -> Path:
    """Return a local folder or config file as it is, or else download a repository's files.

    Args:
        name_or_folder: A path, or a name on the hub.
        patterns: The files to download. Each is downloaded once for a host.
        subfolder: The folder inside the repository.
        **options: Further arguments of `snapshot_download`.
    """
    path = Path(name_or_folder).expanduser()
    is_config_file = path.is_file() and path.suffix == ".json"
    if path.is_dir() or is_config_file:
        return path / subfolder

    patterns = [Path(subfolder, pattern).as_posix() for pattern in patterns]
    try:
        snapshot = snapshot_download(str(name_or_folder), allow_patterns=patterns, **options)
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        # Offline, the cache may lack files that match and that nobody reads. A reader says so.
        cached = getattr(error, "snapshot_path", None)
        if cached:
            return Path(cached, subfolder)
        reason = str(error).strip().splitlines()[0]
        raise FileNotFoundError(
            f"{name_or_folder} is no folder, and the hub did not provide it: {reason}"
        ) from None
    return Path(snapshot, subfolder)


def fetch_with_weights(name_or_folder: str | os.PathLike, **options: Any) -> Path:
    """Fetch the text files, and then the weights that they name."""
    folder = fetch(name_or_folder, TEXT_FILES, **options)
    named = [glob.escape(path.relative_to(folder).as_posix()) for path in _named_weights(folder)]
    return fetch(name_or_folder, [*TEXT_FILES, WEIGHTS, *named], **options)


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files that transformers would read."""
    files = _named_weights(folder)
    for path in files:
        if not path.exists():
            message = f"{folder} has no {path.relative_to(folder)}"
            if path == folder / WEIGHTS:
                message += f" and no {WEIGHTS_INDEX}; only safetensors are read"
            raise FileNotFoundError(message)
    return files


def _named_weights(folder: Path) -> list[Path]:
    name = _weights_or_index(folder)
    if not name.endswith(".json"):
        return [_inside(folder, name)]
    files = set(read_json(_inside(folder, name))["weight_map"].values())
    return [_inside(folder, file) for file in sorted(files)]


def _weights_or_index(folder: Path) -> str:
    """Return the name of the one file with the weights, or of the index of several."""
    config = folder / "config.json"
    name = read_json(config).get("transformers_weights") if config.exists() else None
    if name is not None:
        if not str(name).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(
                f"{config} has transformers_weights={name!r}, and only safetensors are read"
            )
        return name
    if (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists():
        return WEIGHTS_INDEX
    return WEIGHTS


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"the model in {folder} names the weights {name}, which lie outside it")
    return folder / name
