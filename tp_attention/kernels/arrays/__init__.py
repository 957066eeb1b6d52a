"""The parts of a float32 decode step on one CPU thread, as numpy calls on fixed buffers.

At these sizes a call costs more than its arithmetic, and one of numpy's a quarter of one of
PyTorch's. Each part is *prepared*: it makes its views and its scratch memory once, and returns a
function without arguments that does the work.
"""

from collections.abc import Callable

import numpy as np

Call = Callable[[], object]


def empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)
