"""One layer's preallocated K and V on one rank: where each token lives, and in which number format."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..head_block import HeadBlock

FP8 = torch.float8_e4m3fn


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each vector by a power of two so that its peak lies in [128, 256); return it and the int8 exponents.

    A finer scale would gain nothing, since fp8 has the same relative precision at every magnitude.
    """
    x = x.float()
    exponents = ((x.abs().amax(-1).view(torch.int32) >> 23) - 134).clamp(min=-126)
    return (x * torch.exp2(-exponents.float())[..., None]).to(FP8), exponents.to(torch.int8)


def decode(states: Tensor, exponents: Tensor | None, dtype: torch.dtype) -> Tensor:
    return states.to(dtype) if exponents is None else (states.float() * exponents.float().exp2()[..., None]).to(dtype)


def slots_needed(max_tokens: int, window: int | None, holders: int) -> int:
    """How many tokens each of the `holders` of a KV head has room for."""
    return window if window and window < max_tokens else -(-max_tokens // holders)


class ShardedLayer(CacheLayerMixin):
    """Where n ranks share a KV head, token t lives on the (t % n)-th of them, in slot t // n.

    A sliding-window layer is not dealt: it keeps token t in slot t % window.
    """

    is_compileable = False  # or `generate` would compile on top of our CUDA graph
    is_croppable = True
    supports_early_init = False

    def __init__(self, attention: HeadBlock, max_tokens: int, batch_size: int, dtype: torch.dtype, device: Any) -> None:
        super().__init__()
        window = getattr(attention, "window", None)
        self.window: int | None = window if window and window < max_tokens else None
        self.is_sliding, self.is_initialized = self.window is not None, True
        self.max_tokens, self.num_heads = max_tokens, attention.num_heads
        self.heads, self.kv_heads = attention.local_heads, attention.local_kv_heads
        self.dealers = attention.kv_holders
        self.turn, self.stride = (0, 1) if self.window else (self.dealers.rank, self.dealers.size)
        self.dealers_heads = [rank.q for rank in attention.plan if rank.kv == self.kv_heads]
        self.length = 0  # tokens seen
        self.oldest = 0  # the first token that has not been overwritten
        slots = slots_needed(max_tokens, window, self.dealers.size)
        shape = (2, batch_size, len(self.kv_heads), slots, attention.head_dim)
        with torch.inference_mode(False):
            self.states = torch.empty(shape, dtype=dtype, device=device)
            self.exponents = torch.empty(shape[:-1], dtype=torch.int8, device=device) if dtype == FP8 else None
            self.keys, self.values = self.states

    @property
    def nbytes(self) -> int:
        return self.states.nbytes + (0 if self.exponents is None else self.exponents.nbytes)

    def filled(self, length: int) -> int:
        """How many slots `length` tokens take on this rank."""
        return min(length, self.window) if self.window else len(range(self.turn, length, self.stride))

    def write(self, k: Tensor, v: Tensor, start: int) -> None:
        """Store this rank's share of the tokens from `start` on."""
        new = k.shape[2]
        if self.window:
            skip = max(0, new - self.window)
            slot = (start + skip) % self.window
            wrap = min(new, skip + self.window - slot)
            spans = [(slice(skip, wrap), slot), (slice(wrap, new), 0)]
        else:
            spans = [(slice((self.turn - start) % self.stride, new, self.stride), self.filled(start))]
        for tokens, slot in spans:
            if count := len(range(new)[tokens]):
                for kind, (target, x) in enumerate(((self.keys, k), (self.values, v))):
                    x = x if count == new else x[:, :, tokens]
                    if self.exponents is not None:
                        x, self.exponents[kind, :, :, slot : slot + count] = to_fp8(x)
                    target.narrow(2, slot, count).copy_(x)

    def advance(self, count: int) -> None:
        self.length += count
        self.oldest = max(self.oldest, self.length - self.window) if self.window else 0

    def tokens(self, length: int) -> slice | Tensor:
        """Which token each filled slot holds."""
        if not self.window or length <= self.window:
            return slice(self.turn, length, self.stride)
        return torch.arange(length - self.window, length, device=self.states.device).roll(length % self.window)

    def reader(self, dtype: torch.dtype, first: int = 0) -> Callable[[slice], Sequence[Tensor]]:
        """Reads spans of K and V as `dtype`, counting from slot `first` and around a window's end."""

        def read(span: slice) -> Sequence[Tensor]:
            start, stop = first + span.start, first + span.stop
            slots: slice | Tensor = slice(start, stop)
            if self.window and stop > self.window:
                slots = torch.arange(start, stop, device=self.states.device) % self.window
            exponents = None if self.exponents is None else self.exponents[:, :, :, slots]
            return decode(self.states[:, :, :, slots], exponents, dtype).unbind()

        return read

    def first_needed(self, length: int) -> int:
        """The oldest token that the one after `length` tokens attends to."""
        return max(0, length - self.window + 1) if self.window else 0

    # The interface of transformers' cache layers.

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        raise TypeError(
            "a ShardedCache may hold only a part of the tokens and cannot return them; "
            "use it with GroupedQueryAttention or a model from tpa.from_pretrained or tpa.parallelize"
        )

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Everything is allocated already."""

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.max_tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def reset(self) -> None:
        self.length = self.oldest = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for store in (self.states, self.exponents):
            if store is not None:
                used = store[:, :, :, : self.filled(self.oldest + self.window if self.window else self.length)]
                used.copy_(used[:, beam_idx.to(store.device)])
