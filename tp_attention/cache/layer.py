"""One layer's preallocated K and V on one rank: where each token lives, and in which format."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.sharding.heads import HeadShare

FP8 = torch.float8_e4m3fn
_FP8_PEAK_EXPONENT = 7  # a vector's largest entry is scaled into [2**7, 2**8)
_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_BIAS = 127
_FLOAT32_MIN_EXPONENT = -126


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each vector of x in fp8, scaled by a power of two, and the int8 exponents to undo it.

    A finer scale would gain nothing, since fp8 has the same relative precision at every magnitude.
    """
    x = x.float()
    peak_bits = x.abs().amax(-1).view(torch.int32)
    biased_exponents = peak_bits >> _FLOAT32_MANTISSA_BITS
    exponents = biased_exponents - (_FLOAT32_EXPONENT_BIAS + _FP8_PEAK_EXPONENT)
    exponents = exponents.clamp(min=_FLOAT32_MIN_EXPONENT)
    scaled = x * torch.exp2(-exponents.float())[..., None]
    return scaled.to(FP8), exponents.to(torch.int8)


def from_stored(states: Tensor, exponents: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Convert stored K or V to `dtype`, undoing the scales of `to_fp8` if there are `exponents`."""
    if exponents is None:
        return states.to(dtype)
    scales = exponents.float().exp2()
    return (states.float() * scales[..., None]).to(dtype)


def slots_needed(max_tokens: int, window: int | None, kv_ranks: int) -> int:
    """Return how many tokens each of the `kv_ranks` that share a KV head must have room for."""
    if window and window < max_tokens:
        return window
    return -(-max_tokens // kv_ranks)


class LayerShape(NamedTuple):
    """What an attention layer needs stored for each token."""

    heads: HeadShare
    head_dim: int
    window: int | None
    latent: int | None = None  # V is that many first channels of K, and takes no room of its own

    def token_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes that one token takes for one KV head."""
        vector_bytes = self.head_dim * dtype.itemsize
        if dtype == FP8:
            vector_bytes += 1  # its exponent
        if self.latent:
            return vector_bytes
        return 2 * vector_bytes


@dataclass
class DeferredWrite:
    """New tokens that wait outside a window's slots, until the store knows how many will stay."""

    k: Tensor
    v: Tensor
    rows: slice
    start: int  # the number of the first token


class Layer:
    """The slots of one layer. Only the store knows how many tokens they hold.

    Where n ranks of a replica share a KV head, token t lives on the (t % n)-th of them, in slot
    t // n. With a sliding window, each of them keeps token t in slot t % window.

    Attributes:
        window: The sliding window, or None if there is none or it is as long as the cache.
        stride: The number of ranks that the tokens are spread over: n, or 1 with a window.
        turn: Which of those ranks this one is.
        slots: The number of tokens that this rank has room for, in each row.
        states: (2, rows, KV, slots, D): K and V. Under latent attention it is (1, ...): K alone.
        keys: The view of `states` that is K.
        values: The view of `states` that is V.
        exponents: The shape of `states` without D. It holds fp8's scales, and is otherwise None.
        deferred: The writes that `write_or_defer` has held back.
    """

    def __init__(
        self,
        shape: LayerShape,
        max_tokens: int,
        rows: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.heads = shape.heads
        self.window: int | None = None
        if shape.window and shape.window < max_tokens:
            self.window = shape.window
            self.stride = 1
            self.turn = 0
        else:
            kv_ranks = shape.heads.kv_ranks
            cp = shape.heads.cp
            self.stride = cp.size * kv_ranks.size
            self.turn = cp.rank * kv_ranks.size + kv_ranks.rank
        self.slots = slots_needed(max_tokens, shape.window, self.stride)

        kinds = 1 if shape.latent else 2
        size = (kinds, rows, len(self.heads.kv), self.slots, shape.head_dim)
        self.states = torch.empty(size, dtype=dtype, device=device)
        self.keys = self.states[0]
        self.values = self.states[-1, ..., : shape.latent]
        self.exponents: Tensor | None = None
        if dtype == FP8:
            self.exponents = torch.empty(size[:-1], dtype=torch.int8, device=device)
        self.deferred: list[DeferredWrite] = []

    @property
    def tensors(self) -> list[Tensor]:
        """All the memory that the layer owns."""
        if self.exponents is None:
            return [self.states]
        return [self.states, self.exponents]

    @property
    def query_heads(self) -> int:
        """How many heads attend to this rank's tokens, with those of ranks that hold the rest."""
        if self.stride == 1:
            return len(self.heads.q)
        return sum(len(heads) for heads in self.heads.q_by_kv_rank)

    def first_needed(self, length: int) -> int:
        """Return the oldest token that the one after `length` tokens attends to."""
        if not self.window:
            return 0
        return max(0, length - self.window + 1)

    def spans(self, tokens: range, size: int) -> list[tuple[slice, slice]]:
        """Split this rank's share of `tokens` into runs of at most `size` adjacent slots.

        Returns:
            For each run its slots, and the tokens in them, which are `stride` apart.
        """
        stride = self.stride
        token = tokens.start + (self.turn - tokens.start) % stride  # this rank's first
        spans = []
        while token < tokens.stop:
            slot = (token // stride) % self.slots
            remaining = len(range(token, tokens.stop, stride))
            count = min(remaining, size, self.slots - slot)
            last_token = token + (count - 1) * stride
            spans.append((slice(slot, slot + count), slice(token, last_token + 1, stride)))
            token = last_token + stride
        return spans

    def read(self, rows: slice, slots: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return K and V, (rows, KV, slots, D). They are views if they are stored in `dtype`."""
        if self.states.dtype == dtype:
            return _view(self.keys, rows, slots), _view(self.values, rows, slots)
        exponents = None if self.exponents is None else self.exponents[:, rows, :, slots]
        states = from_stored(self.states[:, rows, :, slots], exponents, dtype)
        return states[0], states[-1, ..., : self.values.shape[3]]

    def write(self, k: Tensor, v: Tensor, rows: slice, start: int) -> None:
        """Store this rank's share of k and v, which are the tokens from `start` on.

        In a window they take the slots of older tokens, and only the last `window` are stored.
        """
        new = k.shape[2]
        stop = start + new
        first = start
        if self.window and new > self.window:
            first = stop - self.window
        writes = [(self.keys, k), (self.values, v)][: len(self.states)]  # a latent's V is in its K
        for slots, tokens in self.spans(range(first, stop), new):
            for kind, (target, x) in enumerate(writes):
                if slots.stop - slots.start < new:
                    x = x[:, :, tokens.start - start : tokens.stop - start : self.stride]
                if self.exponents is not None:
                    x, exponents = to_fp8(x)
                    self.exponents[kind, rows, :, slots] = exponents
                _view(target, rows, slots).copy_(x)

    def write_or_defer(self, k: Tensor, v: Tensor, rows: slice, start: int, tentative: int) -> None:
        """`write`, unless that would destroy tokens, which an interruption or a crop may need.

        The write then waits for `Store.settle`. A crop may take back the last `tentative` tokens.
        """
        new = k.shape[2]
        if not self.window or start + new <= self.window:
            self.write(k, v, rows, start)
            return
        never_needed = max(0, new - self.window - tentative)
        k = k[:, :, never_needed:].clone()
        v = v[:, :, never_needed:].clone()
        self.deferred.append(DeferredWrite(k, v, rows, start + never_needed))

    def scatter(self, k: Tensor, v: Tensor, tokens: Tensor | slice, slots: Tensor) -> None:
        """Store those `tokens` of k and v, (1, KV, Q, D), in those `slots` of the only row."""
        kinds = [k, v][: len(self.states)]  # a latent's V is in its K
        states = torch.stack([x[:, :, tokens] for x in kinds])
        if self.exponents is None:
            self.states.index_copy_(3, slots, states.to(self.states.dtype))
        else:
            states, exponents = to_fp8(states)
            self.states.view(torch.int8).index_copy_(3, slots, states.view(torch.int8))
            self.exponents.index_copy_(3, slots, exponents)


def _view(x: Tensor, rows: slice, slots: slice) -> Tensor:
    """Return `x[rows, :, slots]`, in one call where that does: a decode step makes four a layer."""
    x = x.narrow(2, slots.start, slots.stop - slots.start)
    if rows.stop - rows.start == x.shape[0]:
        return x
    return x[rows]
