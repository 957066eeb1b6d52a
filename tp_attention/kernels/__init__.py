"""Whatever is particular to a device. It takes tensors and numbers only."""

from importlib.util import find_spec

import torch


def why_no_triton(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """What keeps `decode.py` and `rotary.py` from running, if anything does."""
    if device.type != "cuda":
        return "the model is not on a GPU"
    if torch.float64 in dtypes:
        return "the decode kernels do not take float64"
    if not find_spec("triton"):
        return "Triton is not installed"
    needed = (8, 9) if torch.float8_e4m3fn in dtypes else (8, 0)
    if torch.cuda.get_device_capability(device) < needed:
        return f"the decode kernels need a GPU of compute capability {needed[0]}.{needed[1]}"
    return None
