"""Tell cheaply that a model is built as it was, so that a decode step need not look through it again."""

from collections.abc import Iterable
from itertools import chain

from torch.utils.hooks import RemovableHandle


class Snapshot:
    """Of some of the dicts in which modules keep their attributes, children and parameters."""

    def __init__(self, *, sizes_of: Iterable[dict] = (), values_of: Iterable[dict] = ()) -> None:
        self._sized = list(sizes_of)
        self._valued = [table for table in values_of if table]
        self._seen = self._look()

    def is_current(self) -> bool:
        """It is also False once any hook has been registered."""
        return self._look() == self._seen

    def _look(self) -> tuple[int, int, list[int]]:
        """No loop here runs in Python."""
        values = chain.from_iterable(map(dict.values, self._valued))
        return RemovableHandle.next_id, sum(map(len, self._sized)), list(map(id, values))
