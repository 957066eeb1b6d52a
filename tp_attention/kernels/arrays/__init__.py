"""The parts of a float32 decode step on one CPU thread, as numpy calls on fixed buffers.

At these sizes a call costs more than its arithmetic, and one of numpy's a quarter of one of
PyTorch's. Each part is *prepared*: it makes its views and its scratch memory once, and returns a
function without arguments that does the work.
"""

import os
from collections.abc import Callable

import numpy as np

Call = Callable[[], object]


def has_one_thread() -> bool:
    """Whether numpy keeps to one thread. A pool of its own would fight PyTorch's for the cores."""
    return os.environ.get("OMP_NUM_THREADS") == "1"


def empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)
