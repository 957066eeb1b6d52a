"""Count the rows of a streamed data set, so that those which fill up the last batches can be left out of metrics."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class CountedStream(IterableDataset):
    """It also keeps Accelerate from dealing out a stream's files, of which replicas would get unequal shares."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._rows = torch.zeros(
            (), dtype=torch.int64, device="cpu"
        ).share_memory_()  # a worker may do the reading

    @property
    def rows(self) -> int:
        """As of the last time that the stream ended."""
        if self._rows < 0:
            raise ValueError(
                "several workers read this stream, so its rows cannot be counted; set num_workers to 1"
            )
        return int(self._rows)

    def __iter__(self) -> Iterator:
        count = 0
        for row in self.stream:
            count += 1
            yield row
        worker = get_worker_info()
        self._rows.fill_(-1 if worker and worker.num_workers > 1 else count)

    def __len__(self) -> int:
        return len(self.stream)

    def __getattr__(self, name: str) -> Any:
        if name == "stream" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.stream, name)


def with_counted_stream(loader: DataLoader) -> DataLoader:
    if (
        not isinstance(loader.dataset, IterableDataset)
        or loader.batch_size is None
        or stream_of(loader) is not None
    ):
        return loader
    twin = copy.copy(loader)
    vars(twin)["dataset"] = CountedStream(loader.dataset)  # a DataLoader refuses the assignment
    return twin


def stream_of(loader: object) -> CountedStream | None:
    """Accelerate may have put a shard of its own around it."""
    dataset = getattr(loader, "dataset", None)
    for each in (dataset, getattr(dataset, "dataset", None)):
        if isinstance(each, CountedStream):
            return each
    return None
