"""Every collective: first the plain ones on a `Group`, then each differentiable one beside its backward."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .shared_memory import SLOT_BYTES, SharedMemory


class CollectiveError(RuntimeError):
    """A collective failed because of another rank: it died, stalled or made a different call."""


@dataclass(eq=False)
class Group:
    """Ranks that communicate. Without a `process_group` nothing is sent and only the shapes are right."""

    ranks: tuple[int, ...] = (0,)  # global numbers
    rank: int = 0  # this process's index in `ranks`
    process_group: Any = None
    shared: SharedMemory | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_silent(self) -> bool:
        return self.process_group is None or len(self.ranks) == 1

    def __deepcopy__(self, memo: dict) -> "Group":
        return self

    def all_reduce(self, x: Tensor, in_place: bool = False) -> Tensor:
        """The sum over ranks, bit-equal on all of them."""
        if self.is_silent:
            return x
        # gloo corrupts a view that is not contiguous.
        out = x if in_place and x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
        if not self._uses_shared_memory(x):
            self._call("all_reduce", dist.all_reduce, out)
            return out
        for piece, parts in self._exchange("all_reduce", out):
            if len(parts) == 2:
                torch.add(parts[0], parts[1], out=piece)
                continue
            total = parts[0].to(torch.float32 if x.dtype.itemsize == 2 else x.dtype, copy=True)
            for part in parts[1:]:
                total += part
            piece.copy_(total)
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked on a new first dimension."""
        if self.is_silent:
            return x.expand(self.size, *x.shape).contiguous()
        x = x.contiguous()
        out = x.new_empty(self.size, x.numel())
        if self._uses_shared_memory(x):
            done = 0
            for piece, parts in self._exchange("all_gather", x):
                for row, part in zip(out, parts, strict=True):
                    row[done : done + piece.numel()] = part.view(-1)
                done += piece.numel()
        else:
            self._call("all_gather", _all_gather_flat, out.view(-1), x.view(-1))
        return out.view(self.size, *x.shape)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum over ranks of `x[self.rank]`."""
        if self.is_silent or self._uses_shared_memory(x):
            return self.all_reduce(x)[self.rank].clone()
        out = x.new_empty(x.shape[1:])
        self._call("reduce_scatter", _reduce_scatter_flat, out.view(-1), x.contiguous().view(-1))
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Row r of the result is rank r's `x[self.rank]`."""
        if self.is_silent or self._uses_shared_memory(x):
            return self.all_gather(x)[:, self.rank]
        out = x.new_empty(x.shape)
        self._call("all_to_all", dist.all_to_all_single, out, x.contiguous())
        return out

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with the first rank's."""
        if not self.is_silent:
            self._call("broadcast", dist.broadcast, x, self.ranks[0])

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's picklable `value`. For set-up and checks, on a host group."""
        values = [value] * self.size
        if not self.is_silent:
            self._call("all_gather_object", dist.all_gather_object, values, value)
        return values

    def _uses_shared_memory(self, x: Tensor) -> bool:
        return not torch.compiler.is_compiling() and self.shared is not None and x.is_cpu

    def _exchange(self, name: str, x: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
        assert self.shared is not None
        label = f"{name} of {tuple(x.shape)} {x.dtype}"
        for piece in (x,) if x.nbytes <= SLOT_BYTES else x.view(-1).split(SLOT_BYTES // x.itemsize):
            try:
                parts = self.shared.exchange(piece, label)
            except RuntimeError as error:
                raise self._failure(name, error) from None
            yield piece, parts

    def _call(self, name: str, collective: Callable[..., Any], *args: Any) -> None:
        try:
            collective(*args, group=self.process_group)
        except RuntimeError as error:
            raise self._failure(name, error) from error

    def _failure(self, name: str, error: Exception) -> CollectiveError:
        return CollectiveError(f"{name} among ranks {list(self.ranks)} failed: {error}")


# torch 2.13 renames these two and warns about the old names.
_all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def pad_to(x: Tensor, dim: int, size: int) -> Tensor:
    """Append zeros along `dim`: collectives need equal sizes."""
    missing = size - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (0, missing)) if missing else x


def concatenate(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """Join the ranks' `slices` of `dim`, which may be uneven or repeated. No gradient."""
    parts = group.all_gather(pad_to(x, dim, max([len(part) for part in slices])))
    owners = [rank for rank in range(group.size) if rank == 0 or slices[rank].start != slices[rank - 1].start]
    return torch.cat([parts[rank].narrow(dim, 0, len(slices[rank])) for rank in owners], dim)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        # torch 2.11 compiles a result that aliases the input, or was changed in place, to a gradient of zero.
        return there(x).clone() if torch.compiler.is_compiling() else there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _pair(x: Tensor, group: Group, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    if group.size == 1:
        return x
    return _Pair.apply(x, forward, backward) if x.requires_grad and torch.is_grad_enabled() else forward(x)


def sum_gradient(x: Tensor, group: Group) -> Tensor:
    """`x` is the same on all ranks and each uses it for its own share: identity, and an all-reduce in backward."""
    return _pair(x, group, lambda x: x, lambda gradient: group.all_reduce(gradient))


def sum_partials(x: Tensor, group: Group) -> Tensor:
    """Add up partial results, consuming `x`. All ranks go on alike, so the gradient passes unchanged."""
    in_place = not x.requires_grad
    return _pair(x, group, lambda x: group.all_reduce(x, in_place), lambda gradient: gradient)


def sum_statistic(x: Tensor, group: Group) -> Tensor:
    """Add up a statistic that each rank then applies to its own share: an all-reduce both ways."""
    return _pair(x, group, lambda x: group.all_reduce(x), lambda gradient: group.all_reduce(gradient))


def gather_slices(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """Join the ranks' slices of `dim`. All ranks go on alike, so each keeps its slice of the gradient."""
    own = slices[group.rank]
    return _pair(x, group, lambda x: concatenate(x, group, dim, slices), lambda g: g.narrow(dim, own.start, len(own)))


def keep_slice(x: Tensor, group: Group, dim: int, slices: Sequence[range]) -> Tensor:
    """The inverse of `gather_slices`: keep this rank's slice, and gather the gradient."""
    own = slices[group.rank]
    return _pair(
        x, group, lambda x: x.narrow(dim, own.start, len(own)).clone(), lambda g: concatenate(g, group, dim, slices)
    )


# Under sequence parallelism every rank holds ceil(length / ranks) tokens of (B, length, E), zero-padded at the end.
# Equal parts mean that no rank has to ask the others for their lengths.


def _cut_sequence(x: Tensor, group: Group) -> Tensor:
    padded = pad_to(x, 1, -(-x.shape[1] // group.size) * group.size)
    return padded.unflatten(1, (group.size, -1)).transpose(0, 1)


def _own_part(x: Tensor, group: Group) -> Tensor:
    return _cut_sequence(x, group)[group.rank].clone(memory_format=torch.contiguous_format)


def whole_sequence(part: Tensor, group: Group, length: int) -> Tensor:
    """All parts as one sequence of `length` tokens. No gradient."""
    return torch.cat(group.all_gather(part).unbind(), 1)[:, :length].contiguous()


def split_tokens(x: Tensor, group: Group) -> Tensor:
    """From replicated to sequence-parallel: keep a part, and gather the gradient."""
    length = x.shape[1]
    return _pair(x, group, lambda x: _own_part(x, group), lambda g: whole_sequence(g, group, length))


def gather_tokens(part: Tensor, group: Group, length: int) -> Tensor:
    """From sequence-parallel to replicated: gather, and keep a part of the gradient."""
    return _pair(part, group, lambda x: whole_sequence(x, group, length), lambda g: _own_part(g, group))


def gather_for_shares(part: Tensor, group: Group, length: int) -> Tensor:
    """`sum_gradient` under sequence parallelism: all-gather, and a reduce-scatter in backward."""
    return _pair(
        part, group, lambda x: whole_sequence(x, group, length), lambda g: group.reduce_scatter(_cut_sequence(g, group))
    )


def scatter_partials(x: Tensor, group: Group) -> Tensor:
    """`sum_partials` under sequence parallelism: reduce-scatter, and an all-gather in backward."""
    length = x.shape[1]
    return _pair(
        x, group, lambda x: group.reduce_scatter(_cut_sequence(x, group)), lambda g: whole_sequence(g, group, length)
    )
