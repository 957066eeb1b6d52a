"""The rows of Parquet files and of folders from `save_to_disk`, with their features decoded as `datasets` does."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...optional import require
from ...parallel.saving.files import read_json


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    file = require("pyarrow.parquet", "datasets").ParquetFile(path)
    yield from _decoded(
        file.iter_batches(256), require("datasets").Features.from_arrow_schema(file.schema_arrow)
    )


def read_saved(folder: Path) -> Iterator[dict[str, Any]]:
    """`load_from_disk` would apply the format that the data set had when it was saved."""
    for file in read_json(folder / "state.json")["_data_files"]:
        yield from rows_of(require("datasets").Dataset.from_file(str(folder / file["filename"])))


def rows_of(dataset: Any) -> Iterator[dict[str, Any]]:
    return _decoded(dataset.with_format("arrow").iter(256), dataset.features)


def _decoded(batches: Iterable[Any], features: Any) -> Iterator[dict[str, Any]]:
    # Pictures and sounds stay bytes: we do not read them, and decoding needs further libraries.
    decoding = type(features)(
        {name: each for name, each in features.items() if not _has_media(each)}
    )
    for batch in batches:
        for row in batch.to_pylist():
            decoded = decoding.decode_example({name: row[name] for name in decoding})
            yield _without_gaps(row | decoded, features)


def _has_media(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_has_media, feature.values()))
    return (
        _has_media(feature.feature)
        if hasattr(feature, "feature")
        else hasattr(feature, "embed_storage")
    )


def _without_gaps(value: Any, feature: Any) -> Any:
    """Arrow gives every object the fields of all, as None. Inside a `Json` feature a None is the user's own."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {
            key: _without_gaps(item, feature[key])
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_without_gaps(item, feature.feature) for item in value]
    return value
