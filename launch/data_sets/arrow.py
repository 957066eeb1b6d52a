"""The rows of Parquet files and of folders from `save_to_disk`, decoded as `datasets` does.

`datasets` and `pyarrow` are optional, so their objects are typed as `Any` here.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...optional import require
from ...parallel.saving.files import read_json

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    file = require("pyarrow.parquet", "datasets").ParquetFile(path)
    features = require("datasets").Features.from_arrow_schema(file.schema_arrow)
    yield from _decode(file.iter_batches(_BATCH_ROWS), features)


def read_saved(folder: Path) -> Iterator[dict[str, Any]]:
    """Read a folder from `save_to_disk`, a file at a time.

    `load_from_disk` would apply the format that the data set had when it was saved.
    """
    for file in read_json(folder / "state.json")["_data_files"]:
        dataset = require("datasets").Dataset.from_file(str(folder / file["filename"]))
        yield from rows_of(dataset)


def rows_of(dataset: Any) -> Iterator[dict[str, Any]]:
    """Return the rows of a `datasets.Dataset` as plain Python objects."""
    return _decode(dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.features)


def _decode(batches: Iterable[Any], features: Any) -> Iterator[dict[str, Any]]:
    # Pictures and sounds stay bytes: we do not read them, and decoding needs further libraries.
    without_media = {name: each for name, each in features.items() if not _has_media(each)}
    decoder = type(features)(without_media)
    for batch in batches:
        for row in batch.to_pylist():
            decoded = decoder.decode_example({name: row[name] for name in decoder})
            yield _without_absent_fields(row | decoded, features)


def _has_media(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(_has_media(each) for each in feature.values())
    if hasattr(feature, "feature"):  # a list of that feature
        return _has_media(feature.feature)
    return hasattr(feature, "embed_storage")


def _without_absent_fields(value: Any, feature: Any) -> Any:
    """Remove the None that Arrow gives an object for each field that only other objects have.

    Inside a `Json` feature a None is the user's own, and stays.
    """
    if isinstance(value, dict) and isinstance(feature, dict):
        return {
            key: _without_absent_fields(item, feature[key])
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_without_absent_fields(item, feature.feature) for item in value]
    return value
