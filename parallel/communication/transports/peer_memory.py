"""Small all-reduces between the GPUs of one host: one kernel that reads the peers' memory."""

import os
import socket
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ...torch_private import nvlink_counts, symmetric_memory
from . import Gather
from .process_group import ProcessGroupTransport

SWITCH = "TP_ATTENTION_PEER_MEMORY"
# Every rank reads every other's whole tensor, so a larger one is better off with NCCL's ring.
MAX_BYTES = 1 << 18
_ALIGNMENT = 16  # The kernel reads this many bytes at a time.


def serves(device: torch.device) -> bool:
    """Return whether devices of this kind can have peer memory."""
    return device.type == "cuda"


def why_not(device: torch.device, gather: Gather) -> str | None:
    """Return what is known to keep this rank from peer memory, or None. Every rank must call it.

    The kernel waits for flags in its peers' memory. Where those do not arrive, as on some PCIe
    boards, it waits for ever, so that no trial could fall back. Without NVLink it is therefore
    tried only on request.
    """
    locations = gather((socket.gethostname(), _uuid(device.index)))
    hosts = {host for host, _ in locations}
    gpus = {gpu for _, gpu in locations}

    choice = os.environ.get(SWITCH)
    if choice == "0":
        return f"{SWITCH}=0"
    if len(hosts) > 1:
        return "the TP group spans several hosts"
    if choice == "1":
        return None
    each_rank_has_a_gpu = len(gpus) == len(locations)
    if each_rank_has_a_gpu and gpus <= _linked_to(device.index):
        return None
    return f"NVLink does not join the GPUs; {SWITCH}=1 tries it even so"


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _linked_to(index: int) -> set[str]:
    """Return the UUIDs of this GPU and of those that PyTorch finds NVLink to."""
    counts = nvlink_counts(index)
    return {_uuid(other) for other, links in enumerate(counts) if links or other == index}


def suits(x: Tensor) -> bool:
    """Return whether the kernel takes a tensor of this dtype and size."""
    return (
        x.dtype in (torch.float32, torch.bfloat16)
        and 0 < x.nbytes <= MAX_BYTES
        and x.nbytes % _ALIGNMENT == 0
    )


@dataclass(eq=False)
class PeerMemory(ProcessGroupTransport):
    """All-reduces through PyTorch's symmetric memory, inside a CUDA graph.

    Everything else goes by the process group. Outside a graph, launching takes longer than
    sending, and only NCCL's waits are bounded by the timeout.
    """

    buffer: Tensor

    @classmethod
    def connect(
        cls, group: dist.ProcessGroup, device: torch.device, gather: Gather
    ) -> "PeerMemory":
        """Give each rank a buffer that the others can read. Every rank of `group` must call it."""
        own_failure = None
        try:
            symmetric = symmetric_memory()
            with torch.inference_mode(False):
                buffer = symmetric.empty(MAX_BYTES, dtype=torch.uint8, device=device)
        except (RuntimeError, ImportError) as error:
            own_failure = str(error)

        # All ranks must give up together, or the others would wait for this rank's buffer.
        for failure in gather(own_failure):
            if failure:
                raise RuntimeError(failure)
        symmetric.rendezvous(buffer, group)
        return cls(group, buffer)

    def all_reduce(self, out: Tensor) -> None:
        uses_peers = (
            not torch.compiler.is_compiling()
            and torch.cuda.is_current_stream_capturing()
            and suits(out)
        )
        if not uses_peers:
            super().all_reduce(out)
            return

        own = out.detach().view(-1)
        if own.data_ptr() % _ALIGNMENT:
            aligned = own.clone()
            self.all_reduce(aligned)
            own.copy_(aligned)
            return

        # All ranks add in rank order, so their sums are bit-equal.
        shared = self.buffer[: out.nbytes].view(out.dtype)
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(
            shared, own, "sum", self.group.group_name, own
        )
