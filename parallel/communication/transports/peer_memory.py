"""Small all-reduces between the GPUs of one host, which read each other's memory: one kernel, and no ring."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .process_group import ProcessGroupTransport

SWITCH = "TP_ATTENTION_PEER_MEMORY"
MAX_BYTES = (
    1 << 18
)  # every rank reads every other's whole tensor, so a large one is better off with NCCL
Gather = Callable[[Any], list[Any]]  # from this rank's value to every rank's


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def why_not(device: torch.device, gather: Gather) -> str | None:
    """What is known to keep this rank from it. Every rank must call it.

    The kernel waits for flags in its peers' memory. Where those do not arrive, as on some PCIe boards, it waits for
    ever, so that no trial could fall back. Without NVLink it is therefore tried only on request.
    """
    hosts, gpus = zip(*gather((socket.gethostname(), _uuid(device.index))), strict=True)
    choice = os.environ.get(SWITCH)
    if choice == "0":
        return f"{SWITCH}=0"
    if len(set(hosts)) > 1:
        return "the TP group spans several hosts"
    if choice == "1" or (len(set(gpus)) == len(gpus) and set(gpus) <= _linked_to(device.index)):
        return None
    return f"NVLink does not join the GPUs; {SWITCH}=1 tries it even so"


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _linked_to(index: int) -> set[str]:
    """This GPU, and those that PyTorch finds NVLink to."""
    try:
        links = torch._C._distributed_c10d._detect_dma_connectivity(
            torch.autograd.DeviceType.CUDA, "nvlink"
        )  # type: ignore[attr-defined]
    except (RuntimeError, AttributeError):  # it needs NVML, and a build with symmetric memory
        return set()
    return {
        _uuid(other) for other, count in enumerate(links.matrix[index]) if count or other == index
    }


def suits(x: Tensor) -> bool:
    return (
        x.dtype in (torch.float32, torch.bfloat16)
        and 0 < x.nbytes <= MAX_BYTES
        and not x.nbytes % 16
    )


@dataclass(eq=False)
class PeerMemory(ProcessGroupTransport):
    """Through PyTorch's symmetric memory, inside a CUDA graph. All else goes by the process group.

    Outside a graph, launching takes longer than sending, and only NCCL's waits are bounded by the timeout.
    """

    buffer: Tensor

    @classmethod
    def connect(
        cls, group: dist.ProcessGroup, device: torch.device, gather: Gather
    ) -> "PeerMemory":
        """Every rank of `group` must call it."""
        failure = None
        try:
            import torch.distributed._symmetric_memory as symmetric

            with torch.inference_mode(False):
                buffer = symmetric.empty(MAX_BYTES, dtype=torch.uint8, device=device)
        except (RuntimeError, ImportError) as error:
            failure = str(error)
        if reason := next(
            filter(None, gather(failure)), None
        ):  # the others would wait for this rank's buffer
            raise RuntimeError(reason)
        symmetric.rendezvous(buffer, group)
        return cls(group, buffer)

    def all_reduce(self, out: Tensor) -> None:
        if torch.compiler.is_compiling() or not (
            torch.cuda.is_current_stream_capturing() and suits(out)
        ):
            return super().all_reduce(out)
        own = out.detach().view(-1)
        if own.data_ptr() % 16:  # the kernel reads 16 bytes at a time
            self.all_reduce(aligned := own.clone())
            own.copy_(aligned)
        else:  # all ranks add in rank order, so their sums are bit-equal
            shared = self.buffer[: out.nbytes].view(out.dtype)
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(
                shared, own, "sum", self.group.group_name, own
            )
