"""Small all-reduces between the GPUs of one host, which read each other's memory: one kernel, and no ring."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .process_group import ProcessGroupTransport

SWITCH = "TP_ATTENTION_PEER_MEMORY"
MAX_BYTES = 1 << 18  # every rank reads every other's whole tensor, so a large one is better off with NCCL


def is_requested() -> bool:
    return os.environ.get(SWITCH) == "1"


def suits(x: Tensor) -> bool:
    return x.dtype in (torch.float32, torch.bfloat16) and 0 < x.nbytes <= MAX_BYTES and not x.nbytes % 16


@dataclass(eq=False)
class PeerMemory(ProcessGroupTransport):
    """Through PyTorch's symmetric memory. All else goes by the process group."""

    buffer: Tensor

    @classmethod
    def connect(cls, group: dist.ProcessGroup, device: torch.device) -> "PeerMemory":
        """Every rank of `group` must call it."""
        import torch.distributed._symmetric_memory as symmetric

        with torch.inference_mode(False):
            buffer = symmetric.empty(MAX_BYTES, dtype=torch.uint8, device=device)
        symmetric.rendezvous(buffer, group)
        return cls(group, buffer)

    def all_reduce(self, out: Tensor) -> None:
        if torch.compiler.is_compiling() or not suits(out):
            return super().all_reduce(out)
        own = out.detach().view(-1)
        if own.data_ptr() % 16:  # the kernel reads 16 bytes at a time
            self.all_reduce(aligned := own.clone())
            own.copy_(aligned)
        else:  # all ranks add in rank order, so their sums are bit-equal
            shared = self.buffer[: out.nbytes].view(out.dtype)
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, own, "sum", self.group.group_name, own)
