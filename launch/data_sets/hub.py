"""A data set on the hub, written `name:split` or `name:config:split`.

`datasets` says which files it has. Its readers of CSV and JSON guess types, and turn `007` into 7, so ours read those.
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

HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?::([\w.-]+))?:(\w[\w.+-]*(?:\[[-\d%:]*\])?)")
_NO_READER_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features", "sep")

Rows = Iterator[tuple[str, object]]  # each with its place, for messages


class HubSet:
    def __init__(self, source: str) -> None:
        found = HUB_NAME.fullmatch(source)
        assert found is not None
        self.source = source
        self.name, self.config, self.split = found.groups()
        self._datasets = require("datasets")
        self._builder = self._find_builder()

    def text_files(self) -> dict[str, list[Path]] | None:
        """The local copies of each split's files, if they are plain CSV or JSON."""
        config = self._builder.config
        if self._builder.info.builder_name not in ("csv", "json") or self._has_reader_options():
            return None
        manager = self._datasets.DownloadManager()
        splits = manager.download_and_extract(dict(config.data_files))
        return {
            str(split): list(map(Path, manager.iter_files(files)))
            for split, files in splits.items()
        }

    def fingerprint(self) -> str:
        """Of the set as `datasets` reads it."""
        return self._load()._fingerprint

    def rows(self, read_file: Callable[[Path, str], Rows]) -> Rows:
        """`read_file` takes a file and the suffix that says how to read it."""
        if (files := self.text_files()) is None:
            numbered = enumerate(rows_of(self._load_as_text()), 1)
            yield from ((f"{self.source}, row {number}", row) for number, row in numbered)
            return
        is_tsv = getattr(self._builder.config, "sep", None) == "\t"
        suffix = ".tsv" if is_tsv else f".{self._builder.info.builder_name}"

        def rows_in(split: str) -> Rows:
            return (row for file in files[split] for row in read_file(file, suffix))

        instruction = "+".join(files) if self.split == "all" else self.split
        wanted = set(instruction.partition("[")[0].split("+"))
        if missing := wanted - files.keys():
            raise ValueError(f"it has no split {min(missing)}, but {', '.join(files)}")
        is_sliced = "[" in self.split
        sizes = {split: sum(1 for _ in rows_in(split)) if is_sliced else 0 for split in wanted}
        for part in self._datasets.ReadInstruction.from_spec(instruction).to_absolute(sizes):
            rows = rows_in(part.splitname)
            yield from islice(rows, part.from_, part.to) if is_sliced else rows

    def _find_builder(self) -> Any:
        """Offline, `datasets` knows only what it has read itself. The files are in the hub's cache, though."""
        try:
            builder = self._datasets.load_dataset_builder(self.name, self.config)
            if builder.config.data_files or builder.info.builder_name not in ("csv", "json"):
                return builder
        except ConnectionError:
            pass
        folder = snapshot_download(self.name, repo_type="dataset", local_files_only=True)
        return self._datasets.load_dataset_builder(folder, self.config)

    def _has_reader_options(self) -> bool:
        """Such as `column_names`, in the set's card."""
        config = self._builder.config
        options = [
            field for field in dataclasses.fields(config) if field.name not in _NO_READER_OPTIONS
        ]
        return any(getattr(config, field.name) != field.default for field in options)

    def _load_as_text(self) -> Any:
        dataset = self._load()
        if self._builder.info.builder_name != "csv":
            return dataset
        texts = self._datasets.Features(
            {name: self._datasets.Value("string") for name in dataset.column_names}
        )
        return self._load(features=texts, na_filter=False)

    def _load(self, **options: object) -> Any:
        return self._datasets.load_dataset(self.name, self.config, split=self.split, **options)
