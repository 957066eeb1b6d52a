"""What a device can do, as plain data from which routes and tiles are chosen."""

import logging
from functools import cache
from typing import NamedTuple

import torch

log = logging.getLogger("tp_attention")


class Chip(NamedTuple):
    kind: str  # the type of its device
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability

    @property
    def runs_triton(self) -> bool:
        """On older GPUs Triton's compiler may abort the process, which no trial would survive."""
        return self.kind != "meta" and self.capability >= (8, 0)

    @property
    def chains_launches(self) -> bool:
        """Whether a kernel can start before the one ahead of it has ended."""
        return self.capability >= (9, 0)

    @property
    def groups_products(self) -> bool:
        """Whether PyTorch's `grouped_mm` has a kernel for bfloat16. Elsewhere it reads the groups on the host."""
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
    return META if kind == "meta" else Chip(kind)


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} {torch.backends.cpu.get_cpu_capability()}"


def multiprocessors(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 8
    )


def why_no_triton(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """What is known to keep the Triton kernels from running on tensors of these dtypes, if anything is."""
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

        triton.runtime.driver.active.get_current_target()  # builds a C module, and many images have no compiler
    except Exception as error:
        reason = f"Triton does not work here ({error})"
        log.warning("tp-attention runs the plain twins of its kernels: %s", reason)
        return reason
    return None
