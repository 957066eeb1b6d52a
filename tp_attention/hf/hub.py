"""From a hub name to a local folder."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

TEXT_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
WEIGHT_FILES = [*TEXT_FILES, "model*.safetensors"]


def fetch(name_or_folder: str | os.PathLike, patterns: list[str], subfolder: str = "", **options: Any) -> Path:
    """A local folder or config as it is, or a hub repository's matching files, downloaded once a host."""
    if (folder := Path(name_or_folder).expanduser()).is_dir() or (folder.is_file() and folder.suffix == ".json"):
        return folder / subfolder
    patterns = [Path(subfolder, pattern).as_posix() for pattern in patterns]
    try:
        return Path(snapshot_download(str(name_or_folder), allow_patterns=patterns, **options), subfolder)
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        # Offline, the cache may lack files that match and that nobody reads. Whoever needs one says so.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached, subfolder)
        reason = str(error).strip().splitlines()[0]
        raise FileNotFoundError(f"{name_or_folder} is no folder, and the hub did not provide it: {reason}") from None
