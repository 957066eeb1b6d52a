"""A data set on the hub, written `name:split` or `name:config:split`.

`datasets` says which files it has. Its readers of CSV and JSON guess types, and turn `007` into 7,
so our own readers take those files.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ...optional import require
from .arrow import rows_of

HUB_NAME = re.compile(
    r"([\w.-]+(?:/[\w.-]+)?)"  # the name
    r"(?::([\w.-]+))?"  # the config
    r":(\w[\w.+-]*(?:\[[-\d%:]*\])?)"  # the split, such as train+test or train[:10%]
)
_TEXT_BUILDERS = ("csv", "json")
# The fields of a builder's config that our readers can do without, or that they honour.
_HARMLESS_FIELDS = ("name", "version", "data_dir", "data_files", "description", "features", "sep")

Rows = Iterator[tuple[str, object]]  # each row with its place, for messages
ReadFile = Callable[[Path, str], Rows]  # takes a file, and the suffix that says how to read it


class HubSet:
    """One split of a data set on the hub. `source` must match `HUB_NAME`."""

    def __init__(self, source: str) -> None:
        match = HUB_NAME.fullmatch(source)
        assert match is not None
        self.source = source
        self.name, self.config, self.split = match.groups()
        self._datasets = require("datasets")
        self._builder = self._find_builder()

    def text_files(self) -> dict[str, list[Path]] | None:
        """Download each split's files, or return None unless they are plain CSV or JSON."""
        if self._builder.info.builder_name not in _TEXT_BUILDERS or self._has_reader_options():
            return None
        manager = self._datasets.DownloadManager()
        splits = manager.download_and_extract(dict(self._builder.config.data_files))
        return {
            str(split): [Path(file) for file in manager.iter_files(files)]
            for split, files in splits.items()
        }

    def fingerprint(self) -> str:
        """Return the fingerprint of the split as `datasets` reads it."""
        return self._load()._fingerprint

    def rows(self, read_file: ReadFile) -> Rows:
        files = self.text_files()
        if files is not None:
            yield from self._read_text_files(files, read_file)
            return
        for number, row in enumerate(rows_of(self._load_as_text()), 1):
            yield f"{self.source}, row {number}", row

    def _read_text_files(self, files: dict[str, list[Path]], read_file: ReadFile) -> Rows:
        suffix = f".{self._builder.info.builder_name}"
        if getattr(self._builder.config, "sep", None) == "\t":
            suffix = ".tsv"

        def rows_in(split: str) -> Rows:
            for file in files[split]:
                yield from read_file(file, suffix)

        spec = self.split
        if spec == "all":
            spec = "+".join(files)
        wanted = set(spec.partition("[")[0].split("+"))
        missing = wanted - files.keys()
        if missing:
            raise ValueError(f"it has no split {min(missing)}, but {', '.join(files)}")

        # Counting the rows takes a pass over the files, and only a slice needs it.
        is_sliced = "[" in self.split
        sizes = dict.fromkeys(wanted, 0)
        if is_sliced:
            sizes = {split: sum(1 for _ in rows_in(split)) for split in wanted}
        for part in self._datasets.ReadInstruction.from_spec(spec).to_absolute(sizes):
            rows = rows_in(part.splitname)
            if is_sliced:
                rows = islice(rows, part.from_, part.to)
            yield from rows

    def _find_builder(self) -> Any:
        try:
            builder = self._datasets.load_dataset_builder(self.name, self.config)
            if builder.config.data_files or builder.info.builder_name not in _TEXT_BUILDERS:
                return builder
        except ConnectionError:
            pass
        # Offline, `datasets` knows only what it has read itself. The hub's cache has the files.
        folder = snapshot_download(self.name, repo_type="dataset", local_files_only=True)
        return self._datasets.load_dataset_builder(folder, self.config)

    def _has_reader_options(self) -> bool:
        """Return whether the set's card tells the reader something, such as `column_names`."""
        config = self._builder.config
        return any(
            getattr(config, field.name) != field.default
            for field in dataclasses.fields(config)
            if field.name not in _HARMLESS_FIELDS
        )

    def _load_as_text(self) -> Any:
        """Load the split with `datasets`, which must guess no types for the cells of a CSV file."""
        dataset = self._load()
        if self._builder.info.builder_name != "csv":
            return dataset
        texts = {name: self._datasets.Value("string") for name in dataset.column_names}
        return self._load(features=self._datasets.Features(texts), na_filter=False)

    def _load(self, **options: object) -> Any:
        return self._datasets.load_dataset(self.name, self.config, split=self.split, **options)
