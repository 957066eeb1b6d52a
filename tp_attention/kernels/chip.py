"""What a device can do, as plain data from which routes and tiles are chosen."""

import logging
from functools import cache
from typing import NamedTuple

import torch

log = logging.getLogger("tp_attention")

_STAND_IN_MULTIPROCESSORS = 8


class Chip(NamedTuple):
    """A kind of processor. Tests make up chips that the machine does not have."""

    kind: str  # the type of its device
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability

    @property
    def runs_triton(self) -> bool:
        """Whether Triton may be tried. On older GPUs its compiler may abort the process."""
        return self.kind != "meta" and self.capability >= (8, 0)

    @property
    def chains_launches(self) -> bool:
        """Whether a kernel can start before the one ahead of it has ended."""
        return self.capability >= (9, 0)

    @property
    def groups_products(self) -> bool:
        """Whether PyTorch's `grouped_mm` has a kernel for bfloat16.

        Elsewhere it reads the groups on the host.
        """
        return self.capability[0] in (9, 10)


CPU = Chip("cpu")
META = Chip("meta", (9, 0))  # it checks the arguments of the CUDA ops that a recent GPU would get


def chip_of(device: torch.device) -> Chip:
    kind = device.type
    if kind == "cpu":
        return CPU
    if kind == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return Chip(kind, (properties.major, properties.minor))
    if kind == "meta":
        return META
    return Chip(kind)


def name_of(device: torch.device) -> str:
    """Name the device's processor, such as "NVIDIA L4" or "cpu AVX512"."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} {torch.backends.cpu.get_cpu_capability()}"


def multiprocessors(device: torch.device) -> int:
    """Count a GPU's streaming multiprocessors. Triton's interpreter stands in for a small GPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return _STAND_IN_MULTIPROCESSORS


def why_no_triton(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """Say what is known to keep the Triton kernels from tensors of these dtypes, if anything."""
    chip = chip_of(device)
    if not chip.runs_triton:
        return "Triton needs a GPU of compute capability 8.0"
    if torch.float64 in dtypes:
        return "the Triton kernels do not take float64"
    if torch.float8_e4m3fn in dtypes and chip.capability < (8, 9):
        return "Triton's fp8 needs a GPU of compute capability 8.9"
    if device.type != "cuda":  # Triton's interpreter
        return None
    if device.index != torch.cuda.current_device():
        return "the model is not on the current GPU; call torch.cuda.set_device"
    return _why_triton_fails()


@cache
def _why_triton_fails() -> str | None:
    try:
        import triton

        # This builds a C module, and many images have no compiler.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        reason = f"Triton does not work here ({error})"
        log.warning("tp-attention runs the plain twins of its kernels: %s", reason)
        return reason
    return None
