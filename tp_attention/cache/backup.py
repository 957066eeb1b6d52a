"""Take back a decode step, and leave the store exactly as it was before."""

from torch import Tensor

from .store import Store


class StepBackup:
    """A copy of all that the next step on the first `rows` sequences will overwrite.

    That is the oldest token of each full window, and the recurrent states. A crop could bring back
    neither.
    """

    def __init__(self, store: Store, rows: int) -> None:
        store.settle()
        self._store = store
        self._length = int(store.lengths[0, 0])
        self._oldest = store.oldest.copy()

        self._places: list[Tensor] = []
        for layer in store.layers:
            if layer.window and self._length >= layer.window:
                slot = self._length % layer.window
                self._places += [tensor[:, :rows, :, slot] for tensor in layer.tensors]
        for recurrent in store.states:
            self._places += recurrent.read(rows)
        self._values = [place.clone() for place in self._places]

    def restore(self) -> None:
        """Undo the step."""
        for place, values in zip(self._places, self._values, strict=True):
            place.copy_(values)
        self._store.lengths.clip(max=self._length, out=self._store.lengths)
        self._store.oldest[:] = self._oldest
