"""Ranks that communicate, and their plain collectives. `collectives.py` has the differentiable ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .transports import Transport
from .transports.process_group import ProcessGroupTransport
from .transports.shared_memory import SharedMemory

Value = TypeVar("Value")
Pending = Callable[[], Tensor]  # waits for a collective that has begun, and gives its result
UNPICKLABLE = (
    "a sharded module cannot be pickled; save full_state_dict(module) or use save_checkpoint"
)


class CollectiveError(RuntimeError):
    """A collective failed because of another rank: it died, stalled or made a different call."""


@dataclass(eq=False)
class Group:
    """A tensor travels by the transport for its device. Without any, nothing is sent and only shapes are right."""

    ranks: tuple[int, ...] = (0,)  # global numbers
    rank: int = 0  # this process's index in `ranks`
    host: ProcessGroupTransport | None = (
        None  # gloo whatever the device, so that checks never wait for a GPU's queue
    )
    shared: SharedMemory | None = None  # in place of gloo, where all ranks are on one host
    device: ProcessGroupTransport | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_local(self) -> bool:
        return self.host is None or len(self.ranks) == 1

    def __deepcopy__(self, memo: dict) -> "Group":
        return self

    def __reduce__(self) -> tuple:
        if self.size > 1:
            raise TypeError(UNPICKLABLE)
        return Group, ()

    def process_group(self, device: torch.device) -> dist.ProcessGroup | None:
        """For libraries that communicate by themselves, with tensors on `device`."""
        transport = self.host if device.type == "cpu" else self.device
        return None if transport is None else transport.group

    def all_reduce(self, x: Tensor, in_place: bool = False) -> Tensor:
        """The sum over ranks, bit-equal on all of them."""
        if self.is_local:
            return x
        # gloo corrupts a view that is not contiguous.
        out = (
            x if in_place and x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
        )
        self._call("all_reduce", self._transport(x).all_reduce, out)
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked on a new first dimension."""
        if self.is_local:
            return x.expand(self.size, *x.shape).contiguous()
        out = x.new_empty(self.size, *x.shape)
        self._call("all_gather", self._transport(x).all_gather, out, x.contiguous())
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum over ranks of `x[self.rank]`."""
        if self.is_local:
            return x[self.rank].clone()
        out = x.new_empty(x.shape[1:])
        self._call("reduce_scatter", self._transport(x).reduce_scatter, out, x.contiguous())
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Row r of the result is rank r's `x[self.rank]`."""
        if self.is_local:
            return x[self.rank].expand_as(x).contiguous()
        out = x.new_empty(x.shape)
        self._call("all_to_all", self._transport(x).all_to_all, out, x.contiguous())
        return out

    def begin(
        self, name: Literal["all_reduce", "all_gather", "reduce_scatter"], x: Tensor, *args: bool
    ) -> Pending:
        """Start that collective, and leave `x` alone until it is waited for. Through shared memory it is over at once:
        there the ranks' own cores move the bytes.
        """
        unfinished: list[dist.Work] = []
        host, device = (
            each and replace(each, unfinished=unfinished) for each in (self.host, self.device)
        )
        out = getattr(replace(self, host=host, device=device), name)(x, *args)

        def result() -> Tensor:
            while unfinished:
                self._call(name, unfinished.pop().wait)
            return out

        return result

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        """Overwrite `x` with that of the group's rank `source`."""
        if not self.is_local:
            self._call(
                "broadcast", dist.broadcast, x, self.ranks[source], self.process_group(x.device)
            )

    def gather_objects(self, value: Value) -> list[Value]:
        """Every rank's picklable `value`. For set-up and checks."""
        values = [value] * self.size
        if self.host is not None and self.size > 1:
            self._call("all_gather_object", dist.all_gather_object, values, value, self.host.group)
        return values

    def is_same_everywhere(self, number: int) -> bool:
        """Whether all ranks pass the same 64-bit number. Through shared memory that takes a few microseconds."""
        if self.shared is not None:
            return self._call("a comparison", self.shared.is_same_everywhere, number)
        return bool((self.all_gather(torch.tensor([number], device="cpu")) == number).all())

    def dead_ranks(self) -> list[int]:
        """Those that are known to have exited."""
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
            raise CollectiveError(
                f"{name} among ranks {list(self.ranks)} failed: {error}"
            ) from error
