"""Count the rows of a streamed data set.

Accelerate fills up the last batches with repeated rows. Only with the count can those be left out
of metrics.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

_UNCOUNTABLE = -1


class CountedStream(IterableDataset):
    """A stream that knows how many rows it had, once it has ended.

    As a wrapper it also keeps Accelerate from dealing out the stream's files, of which the replicas
    would get unequal shares.
    """

    def __init__(self, stream: IterableDataset) -> None:
        self.stream = stream
        # In shared memory, since one of the loader's workers may do the reading.
        self._rows = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    @property
    def rows(self) -> int:
        """The number of rows as of the last time that the stream ended."""
        if self._rows == _UNCOUNTABLE:
            raise ValueError(
                "several workers read this stream, so its rows cannot be counted; "
                "set num_workers to 1"
            )
        return int(self._rows)

    def __iter__(self) -> Iterator:
        count = 0
        for row in self.stream:
            count += 1  # noqa: SIM113 - an empty stream has a count too
            yield row
        worker = get_worker_info()
        if worker is not None and worker.num_workers > 1:
            count = _UNCOUNTABLE
        self._rows.fill_(count)

    def __len__(self) -> int:
        return len(self.stream)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "stream" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.stream, name)


def with_counted_stream(loader: DataLoader) -> DataLoader:
    """Return a copy of `loader` that counts its rows, if it batches a stream, or else `loader`."""
    if not isinstance(loader.dataset, IterableDataset):
        return loader
    if loader.batch_size is None or stream_of(loader) is not None:
        return loader
    counting = copy.copy(loader)
    vars(counting)["dataset"] = CountedStream(loader.dataset)  # a DataLoader refuses the assignment
    return counting


def stream_of(loader: object) -> CountedStream | None:
    """Return the counted stream that `loader` reads, if there is one."""
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, CountedStream):  # Accelerate may have wrapped it in a shard
        dataset = getattr(dataset, "dataset", None)
    return dataset if isinstance(dataset, CountedStream) else None
