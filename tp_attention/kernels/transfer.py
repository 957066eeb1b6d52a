"""Copies between the host and a device that do not wait for the work which the device has queued."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    x = torch.from_numpy(values)
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


class HostCopy:
    def __init__(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def is_done(self) -> bool:
        return self._done is None or self._done.query()

    def tolist(self) -> list:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()
