"""A group of ranks and its plain collectives. The differentiable ones are in `collectives.py`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .transports import Transport
from .transports.process_group import ProcessGroupTransport
from .transports.shared_memory import SLOT_BYTES, SharedMemory

Value = TypeVar("Value")
Pending = Callable[[], Tensor]  # It waits for a collective that has begun, and returns the result.
UNPICKLABLE = (
    "a sharded module cannot be pickled; save full_state_dict(module) or use save_checkpoint"
)


class CollectiveError(RuntimeError):
    """A collective failed because of another rank, which died, stalled or made a different call.

    The message names the collective and the ranks that take part in it.
    """


@dataclass(eq=False)
class Group:
    """Ranks that communicate. Every one of them must call each collective, in the same order.

    A tensor travels by the transport for its device. A group without transports sends nothing, and
    only the shapes of its results are right.

    Attributes:
        ranks: The global numbers of the ranks.
        rank: This process's index in `ranks`.
        host: The transport for CPU tensors and objects. It is gloo whatever the mesh's device is,
            so that checks never wait for a GPU's queue.
        shared: The transport that replaces `host` for tensors, where all ranks are on one host.
        device: The transport for GPU tensors.
    """

    ranks: tuple[int, ...] = (0,)
    rank: int = 0
    host: ProcessGroupTransport | None = None
    shared: SharedMemory | None = None
    device: ProcessGroupTransport | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_local(self) -> bool:
        """Whether nothing is sent, because the group has one rank or no transport."""
        return self.host is None or len(self.ranks) == 1

    def __deepcopy__(self, memo: dict) -> "Group":
        return self

    def __reduce__(self) -> tuple:
        if self.size > 1:
            raise TypeError(UNPICKLABLE)
        return Group, ()

    def process_group(self, device: torch.device) -> dist.ProcessGroup | None:
        """Return torch's group for tensors on `device`, for a library that sends them itself."""
        transport = self.host if device.type == "cpu" else self.device
        return None if transport is None else transport.group

    def all_reduce(self, x: Tensor, in_place: bool = False) -> Tensor:
        """Return the sum of `x` over the ranks, which is bit-equal on all of them."""
        if self.is_local:
            return x
        if in_place and x.is_contiguous():  # gloo corrupts a view that is not contiguous.
            out = x
        else:
            out = x.clone(memory_format=torch.contiguous_format)
        self._call("all_reduce", self._transport(x).all_reduce, out)
        return out

    def prepare_all_reduce(self, x: Tensor) -> Callable[[], object]:
        """Return a call that sums `x` in place, for a float32 buffer on the CPU that is used often.

        Making it is no collective, and another rank may answer the call with `all_reduce`.
        """
        if self.is_local or self.shared is None or x.nbytes > SLOT_BYTES:
            return partial(self.all_reduce, x, in_place=True)
        return partial(self._call, "all_reduce", self.shared.prepare_all_reduce(x))

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, stacked on a new first dimension."""
        if self.is_local:
            return x.expand(self.size, *x.shape).contiguous()
        out = x.new_empty(self.size, *x.shape)
        self._call("all_gather", self._transport(x).all_gather, out, x.contiguous())
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Return the sum of `x[self.rank]` over the ranks."""
        if self.is_local:
            return x[self.rank].clone()
        out = x.new_empty(x.shape[1:])
        self._call("reduce_scatter", self._transport(x).reduce_scatter, out, x.contiguous())
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Return a tensor whose row r is rank r's `x[self.rank]`."""
        if self.is_local:
            return x[self.rank].expand_as(x).contiguous()
        out = x.new_empty(x.shape)
        self._call("all_to_all", self._transport(x).all_to_all, out, x.contiguous())
        return out

    def begin(
        self,
        name: Literal["all_reduce", "all_gather", "reduce_scatter"],
        x: Tensor,
        **options: bool,
    ) -> Pending:
        """Start the collective of that name. Leave `x` alone until you have called the result.

        Through shared memory it is over at once, since there the ranks' own cores move the bytes.
        """
        unfinished: list[dist.Work] = []
        without_waiting = replace(self)
        if self.host is not None:
            without_waiting.host = replace(self.host, unfinished=unfinished)
        if self.device is not None:
            without_waiting.device = replace(self.device, unfinished=unfinished)
        out = getattr(without_waiting, name)(x, **options)

        def wait() -> Tensor:
            while unfinished:
                self._call(name, unfinished.pop().wait)
            return out

        return wait

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        """Overwrite `x` with that of the rank whose index in the group is `source`."""
        if self.is_local:
            return
        process_group = self.process_group(x.device)
        self._call("broadcast", dist.broadcast, x, self.ranks[source], process_group)

    def gather_objects(self, value: Value) -> list[Value]:
        """Return every rank's picklable `value`. It is slow, and meant for set-up and checks."""
        values = [value] * self.size
        if self.host is not None and self.size > 1:
            self._call("all_gather_object", dist.all_gather_object, values, value, self.host.group)
        return values

    def is_same_everywhere(self, number: int) -> bool:
        """Return whether all ranks pass the same 64-bit number.

        Through shared memory that takes a few microseconds.
        """
        if self.shared is not None:
            return self._call("a comparison", self.shared.is_same_everywhere, number)
        numbers = self.all_gather(torch.tensor([number], device="cpu"))
        return bool((numbers == number).all())

    def dead_ranks(self) -> list[int]:
        """Return the ranks that are known to have exited. It is no collective."""
        return [] if self.shared is None else self.shared.dead_ranks()

    def _transport(self, x: Tensor) -> Transport:
        if x.is_cpu and not torch.compiler.is_compiling() and self.shared is not None:
            return self.shared
        transport = self.host if x.is_cpu else self.device
        assert transport is not None
        return transport

    def _call(self, name: str, collective: Callable[..., Value], *args: object) -> Value:
        try:
            return collective(*args)
        except RuntimeError as error:
            message = f"{name} among ranks {list(self.ranks)} failed: {error}"
            raise CollectiveError(message) from error
