"""Copies between the host and a device that do not wait for the device's queued work."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Queue a copy of `values` to the device. On the CPU the result shares their memory."""
    x = torch.from_numpy(values)
    if device.type == "cuda":
        x = x.pin_memory()  # a copy from pageable memory may block the host
    return x.to(device, non_blocking=True)


class HostCopy:
    """A copy of a tensor to the host, which is queued at once and can be read later."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=True)
        self._done: torch.cuda.Event | None = None
        if x.is_cuda:
            self._done = torch.cuda.current_stream(x.device).record_event()

    def is_done(self) -> bool:
        """Whether `tolist` would return without waiting."""
        return self._done is None or self._done.query()

    def tolist(self) -> list:
        """Wait for the copy, and return its values."""
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()
