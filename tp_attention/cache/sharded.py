"""The preallocated cache of the tuned path."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ..core import Scoring
from ..head_block import HeadBlock
from ..parallel.inventory import mesh_of, unwrap
from ..rope import Rotation
from ..sight import Sight, whole_mask
from . import attention, files
from .layer import FP8, ShardedLayer

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, FP8)


class ShardedCache(Cache):
    """A transformers `Cache` for inference that is written in place and stores no token twice.

    `model` is a sharded transformers model, or any module that contains `GroupedQueryAttention` layers; these are
    numbered in the order of `model.modules()`. `dtype` defaults to the model's, and may be `torch.float8_e4m3fn`.
    """

    def __init__(self, model: nn.Module, max_tokens: int, batch_size: int = 1, dtype: torch.dtype | None = None):
        self.model, self.mesh = unwrap(model), mesh_of(model)
        attentions = [module for module in model.modules() if isinstance(module, HeadBlock) and hasattr(module, "rope")]
        if not attentions:
            raise ValueError(f"{type(model).__name__} has no GroupedQueryAttention; pass it to tpa.parallelize first")
        if max_tokens < 1 or batch_size < 1:
            raise ValueError(f"max_tokens and batch_size must be positive, got {max_tokens} and {batch_size}")
        weight = attentions[0].q_proj.weight
        dtype, device = dtype or weight.dtype, weight.device
        if dtype not in _DTYPES:
            raise ValueError(f"a cache cannot be stored as {dtype}; use one of {', '.join(map(str, _DTYPES))}")
        super().__init__(layers=[ShardedLayer(each, max_tokens, batch_size, dtype, device) for each in attentions])
        self.attentions, self.max_tokens, self.rows = attentions, max_tokens, batch_size
        self.chunk_size = 4096 if weight.is_cuda else 512  # a transformers model feeds prompts in pieces of this many
        self.on_prefill: Callable[[int], Any] | None = None  # called with the tokens of each finished piece
        self.uses_kernels = _kernels_apply(weight, dtype)
        self.runner: Any = None  # set for the length of a `generate` call
        with torch.inference_mode(False):
            self.cursor = torch.zeros((), dtype=torch.int32, device=device)  # the length, for the kernels
        self._counting = True

    def __deepcopy__(self, memo: dict) -> "ShardedCache":
        twin = ShardedCache(self.model, self.max_tokens, self.rows, self.layers[0].states.dtype)
        twin.chunk_size = self.chunk_size
        for mine, theirs in zip(self.layers, twin.layers, strict=True):
            theirs.length, theirs.oldest = mine.length, mine.oldest
            theirs.states.copy_(mine.states)
            if mine.exponents is not None:
                theirs.exponents.copy_(mine.exponents)
        return twin

    @property
    def nbytes(self) -> int:
        """What is allocated on this rank."""
        return sum(layer.nbytes for layer in self.layers)

    @property
    def batch_size(self) -> int:
        return self.rows

    def crop(self, tokens: int) -> None:
        """Keep the first `tokens`, or drop the last `-tokens`. As in transformers, `crop(0)` changes nothing."""
        length, tokens = min(layer.length for layer in self.layers), int(tokens)  # `generate` may pass a tensor
        keep = min(tokens, length) if tokens > 0 else max(0, length + tokens)
        if keep == 0:
            return self.reset()
        for index, layer in enumerate(self.layers):
            if layer.first_needed(keep) < layer.oldest:
                raise ValueError(
                    f"cannot crop to {keep} tokens: layer {index} has a sliding window of {layer.window} and has "
                    f"dropped the tokens before {layer.oldest}; copy or save the cache at the length you need"
                )
        for layer in self.layers:
            layer.length = keep

    def save(self, path: str | os.PathLike, notes: dict[str, str] | None = None) -> None:
        """Write one safetensors file that loads at any TP size, with your `notes`. Every rank must call it."""
        files.save(self, path, notes or {})

    def load(self, path: str | os.PathLike) -> dict[str, str]:
        """Replace the contents with a saved cache of the same model and return its notes. Every rank must call it."""
        return files.load(self, path)

    def batch_repeat_interleave(self, repeats: int) -> None:
        raise TypeError(f"a ShardedCache keeps its batch size; build it with batch_size={self.rows * repeats}")

    def batch_select_indices(self, indices: Tensor) -> None:
        raise TypeError("a ShardedCache keeps its batch size; use reorder_cache to move rows")

    # What the attention modules and the graph runner use.

    def check_room(self, batch: int, new: int, layer_idx: int = 0) -> None:
        if not 0 <= layer_idx < len(self.layers):
            raise ValueError(f"layer_idx={layer_idx}, but this cache was built for {len(self.layers)} attention layers")
        if batch != self.rows:
            raise ValueError(f"got {batch} rows (beams count) for a cache with batch_size={self.rows}")
        if (length := self.layers[layer_idx].length) + new > self.max_tokens:
            raise ValueError(f"the cache is full: {length} + {new} tokens exceed max_tokens={self.max_tokens}")

    @contextmanager
    def one_step(self, batch: int) -> Iterator[None]:
        """Do one token's checks and counting around the body, which may then run many times, or only as a replay."""
        self.check_room(batch, 1)
        self.cursor.fill_(self.get_seq_length())
        self._counting = False
        try:
            yield
        finally:
            self._counting = True
        for layer in self.layers:
            layer.advance(1)

    def attend(
        self,
        layer_idx: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotate: Rotation | None,
        scoring: Scoring,
        padding: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor:
        """Rotate, store and attend for one layer. `padding` and `mask` have a column for every token so far."""
        if scoring.dropout:
            raise ValueError("a ShardedCache is for inference and has no dropout; call model.eval()")
        if torch.is_grad_enabled():
            with torch.no_grad():
                out = self.attend(layer_idx, q, k, v, rotate, scoring, padding, mask)
            out.requires_grad_().register_hook(_refuse_backward)
            return out
        new = q.shape[2]
        if self._counting:
            self.check_room(q.shape[0], new, layer_idx)
        layer = self.layers[layer_idx]
        if self.uses_kernels and new == 1 and mask is None:
            if self._counting:
                self.cursor.fill_(layer.length)
            out = attention.decode_with_kernels(layer, q, k, v, rotate, scoring, padding, self.cursor)
        else:
            if rotate is not None:
                q, k = rotate(q), rotate(k)
            if mask is not None:
                sight = Sight(mask=whole_mask(mask, "causal_mask", q, layer.num_heads, layer.length + new))
            else:
                sight = Sight(layer.length, layer.window, None if padding is None else padding[:, None, None])
            if new == 1:
                out = attention.decode(layer, q, k, v, scoring, sight.mask)
            else:
                out = attention.prefill(layer, q, k, v, scoring, sight)
        if self._counting:
            layer.advance(new)
        return out


def _refuse_backward(gradient: Tensor) -> None:
    raise RuntimeError("gradients do not flow through a ShardedCache; train without a cache or with a DynamicCache")


def _kernels_apply(weight: Tensor, stored: torch.dtype) -> bool:
    if not weight.is_cuda or torch.float64 in (weight.dtype, stored) or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(weight.device) >= ((8, 9) if stored == FP8 else (8, 0))
