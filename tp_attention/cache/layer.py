"""One layer's preallocated K and V on one rank: where each token lives, and in which number format."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.sharding.heads import HeadShare

FP8 = torch.float8_e4m3fn


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each vector by a power of two so that its peak lies in [128, 256); return it and the int8 exponents.

    A finer scale would gain nothing, since fp8 has the same relative precision at every magnitude.
    """
    x = x.float()
    exponents = ((x.abs().amax(-1).view(torch.int32) >> 23) - 134).clamp(min=-126)
    return (x * torch.exp2(-exponents.float())[..., None]).to(FP8), exponents.to(torch.int8)


def from_stored(states: Tensor, exponents: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (
        states.to(dtype)
        if exponents is None
        else (states.float() * exponents.float().exp2()[..., None]).to(dtype)
    )


def slots_needed(max_tokens: int, window: int | None, kv_ranks: int) -> int:
    """How many tokens each of the ranks that share a KV head has room for."""
    return window if window and window < max_tokens else -(-max_tokens // kv_ranks)


class LayerShape(NamedTuple):
    heads: HeadShare
    head_dim: int
    window: int | None
    latent: int | None = None  # V is that many first channels of K, and takes no room of its own

    def token_bytes(self, dtype: torch.dtype) -> int:
        """For one KV head."""
        return (1 if self.latent else 2) * (self.head_dim * dtype.itemsize + (dtype == FP8))


class Held(NamedTuple):
    """Tokens from `start` on that wait outside a window's slots."""

    k: Tensor
    v: Tensor
    rows: slice
    start: int


class Layer:
    """Where n ranks of a replica share a KV head, token t lives on the (t % n)-th of them, in slot t // n.

    With a sliding window, each of them keeps token t in slot t % window. Only the store knows how many there are.
    """

    def __init__(
        self,
        shape: LayerShape,
        max_tokens: int,
        rows: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.heads, group, cp = shape.heads, shape.heads.kv_ranks, shape.heads.cp
        self.window = shape.window if shape.window and shape.window < max_tokens else None
        self.turn, self.stride = (
            (0, 1) if self.window else (cp.rank * group.size + group.rank, cp.size * group.size)
        )
        self.slots = slots_needed(max_tokens, shape.window, self.stride)
        size = (1 if shape.latent else 2, rows, len(self.heads.kv), self.slots, shape.head_dim)
        self.states = torch.empty(size, dtype=dtype, device=device)
        self.keys, self.values = self.states[0], self.states[-1, ..., : shape.latent]
        self.exponents = (
            torch.empty(size[:-1], dtype=torch.int8, device=device) if dtype == FP8 else None
        )
        self.held: list[Held] = []

    @property
    def tensors(self) -> list[Tensor]:
        return [self.states] if self.exponents is None else [self.states, self.exponents]

    @property
    def query_heads(self) -> int:
        """How many attend to this rank's tokens: also those of the ranks that hold the others."""
        return sum(map(len, self.heads.q_by_kv_rank)) if self.stride > 1 else len(self.heads.q)

    def first_needed(self, length: int) -> int:
        """The oldest token that the one after `length` tokens attends to."""
        return max(0, length - self.window + 1) if self.window else 0

    def spans(self, tokens: range, size: int) -> list[tuple[slice, slice]]:
        """This rank's share of `tokens`, in runs of at most `size` slots: the slots, and their tokens."""
        spans, token, stride = (
            [],
            tokens.start + (self.turn - tokens.start) % self.stride,
            self.stride,
        )
        while token < tokens.stop:
            slot = token // stride % self.slots
            count = min(-((token - tokens.stop) // stride), size, self.slots - slot)
            spans.append(
                (slice(slot, slot + count), slice(token, token + (count - 1) * stride + 1, stride))
            )
            token += count * stride
        return spans

    def read(self, rows: slice, slots: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.states.dtype == dtype:
            return _view(self.keys, rows, slots), _view(self.values, rows, slots)
        exponents = None if self.exponents is None else self.exponents[:, rows, :, slots]
        states = from_stored(self.states[:, rows, :, slots], exponents, dtype)
        return states[0], states[-1, ..., : self.values.shape[3]]

    def write(self, k: Tensor, v: Tensor, rows: slice, start: int) -> None:
        """Store this rank's share of the tokens from `start` on. In a window they take the slots of older ones."""
        new = k.shape[2]
        for slots, tokens in self.spans(
            range(start + new - min(new, self.window or new), start + new), new
        ):
            for kind, (target, x) in enumerate(
                ((self.keys, k), (self.values, v))[: len(self.states)]
            ):
                if slots.stop - slots.start < new:
                    x = x[:, :, tokens.start - start : tokens.stop - start : self.stride]
                if self.exponents is not None:
                    x, self.exponents[kind, rows, :, slots] = to_fp8(x)
                _view(target, rows, slots).copy_(x)

    def scatter(self, k: Tensor, v: Tensor, tokens: Tensor | slice, slots: Tensor) -> None:
        """Store those `tokens` of one row in those `slots`."""
        x = torch.stack([each[:, :, tokens] for each in (k, v)[: len(self.states)]])
        if self.exponents is None:
            self.states.index_copy_(3, slots, x.to(self.states.dtype))
        else:
            x, exponents = to_fp8(x)
            self.states.view(torch.int8).index_copy_(3, slots, x.view(torch.int8))
            self.exponents.index_copy_(3, slots, exponents)

    def write_or_hold(self, k: Tensor, v: Tensor, rows: slice, start: int, tentative: int) -> None:
        """Hold back a write that would destroy tokens, until the store knows how many of the new ones stay."""
        if not self.window or start + k.shape[2] <= self.window:
            return self.write(k, v, rows, start)
        skip = max(0, k.shape[2] - self.window - tentative)
        self.held.append(Held(k[:, :, skip:].clone(), v[:, :, skip:].clone(), rows, start + skip))


def _view(x: Tensor, rows: slice, slots: slice) -> Tensor:
    """`x[rows, :, slots]`, in one call where that does: a decode step makes four a layer."""
    x = x.narrow(2, slots.start, slots.stop - slots.start)
    return x if rows.stop - rows.start == x.shape[0] else x[rows]
