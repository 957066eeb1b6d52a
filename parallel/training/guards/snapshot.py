"""Tell cheaply that a model is built as it was, so that a decode step need not search it again."""

from collections.abc import Iterable
from itertools import chain

from ...layers.watchers import hook_count


class Snapshot:
    """The state of some of the dicts in which modules keep attributes, children and parameters.

    Args:
        sizes_of: Dicts that must keep their total number of items.
        values_of: Dicts that must keep the very same objects as their values.
    """

    def __init__(self, *, sizes_of: Iterable[dict] = (), values_of: Iterable[dict] = ()) -> None:
        self._sizes_of = list(sizes_of)
        self._values_of = [table for table in values_of if table]
        self._taken = self._take()

    def is_current(self) -> bool:
        """Return whether the dicts are as they were, and no hook has been registered anywhere."""
        return self._take() == self._taken

    def _take(self) -> tuple[int, int, list[int]]:
        # This runs at every decode step, so `map` and `chain` keep its loops out of Python.
        total_size = sum(map(len, self._sizes_of))
        values = chain.from_iterable(map(dict.values, self._values_of))
        return hook_count(), total_size, list(map(id, values))
