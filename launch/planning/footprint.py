"""The bytes that each rank holds and sends in inference, from a model without weights."""

import math
import os
from bisect import bisect_right

import torch
from torch import nn
from transformers import PretrainedConfig

from ...attention.causal import CausalBlock
from ...attention.delta import recurrences_of
from ...cache.layer import slots_needed
from ...hf.architectures.plans import layers_of
from ...hf.weights.skeleton import skeleton
from ...inference.sharded_cache import attentions_of
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ...parallel.sharding.inventory import entries
from ...plans.norms import FullWidthNorm
from ...tables import readable
from ..ranks import Layout, host_memory

FLOAT32 = 4  # bytes
ALL_LENGTHS = range(1, 2**40)  # in tokens, to search for the longest that fits


class Footprint:
    """The memory and the traffic of each of `tp` ranks, for `batch` rows. All sizes are bytes."""

    def __init__(
        self,
        config: PretrainedConfig,
        tp: int,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        batch: int = 1,
        cp: int = 1,
    ) -> None:
        self._config = config
        self._tp = tp
        self._cp = cp
        self._dtype = dtype
        self._kv_dtype = kv_dtype
        self._batch = batch

        model = skeleton(config, Mesh(tp), dtype)
        attentions = attentions_of(model)
        self._cache_shapes = [attention.cache_shape() for attention in attentions]
        blocks = [module for module in model.modules() if isinstance(module, CausalBlock)]
        self._attended_shapes = [block.cache_shape() for block in blocks]  # some store nothing
        self._state_shapes = [layer.state_shape for layer in recurrences_of(model)]
        self._full_width_norms = sum(isinstance(each, FullWidthNorm) for each in model.modules())
        parts = [part for layer in layers_of(model) for part in layer.children()]
        self._blocks = sum(isinstance(part, Block) for part in parts)

        self.weights = _weight_bytes(model, tp)  # by rank
        self.plan = self._cache_shapes[0].heads.plan  # the first layer's heads, by rank

    def cache(self, rank: int, tokens: int) -> int:
        """Return the size of this rank's cache for `tokens` tokens in each row."""
        total = sum(shape.nbytes(rank, self._dtype) for shape in self._state_shapes)
        for shape in self._cache_shapes:
            sharing_ranks = len(shape.heads.q_sharing_kv_with(rank)) * self._cp
            slots = slots_needed(tokens, shape.window, sharing_ranks)
            total += len(shape.heads.plan[rank].kv) * slots * shape.token_bytes(self._kv_dtype)
        return self._batch * total

    def sent(self, rank: int, tokens: int) -> int:
        """Return what this rank hands to collectives in one decode step after `tokens` tokens."""
        itemsize = self._dtype.itemsize
        hidden_state = self._config.hidden_size * itemsize
        total = 0
        if self._tp > 1:
            total += hidden_state  # the embedding
            total += self._blocks * hidden_state
            total += self._full_width_norms * FLOAT32  # a sum of squares each
            total += math.ceil(self._config.vocab_size / self._tp) * itemsize  # the logits

        # A layer's tokens are spread over the ranks that hold its KV head, unless its window is
        # shorter than the row.
        for shape in self._attended_shapes:
            if shape.window and shape.window < tokens:
                continue
            query = shape.head_dim * itemsize
            result = ((shape.latent or shape.head_dim) + 1) * FLOAT32  # with its log-sum-exp
            holders = shape.heads.q_sharing_kv_with(rank)
            if len(holders) > 1:  # queries go out, and results come back
                most_heads = max(len(q_heads) for q_heads in holders)
                total += most_heads * (query + len(holders) * result)
            if self._cp > 1:
                total += len(shape.heads.plan[rank].q) * result
        if self._cp > 1:
            total += hidden_state
        return total * self._batch

    def longest_context(self, memory: int) -> int | None:
        """Return the longest row that fits on every rank, or None if windows leave no limit."""

        def on_fullest_rank(tokens: int) -> int:
            return max(self.weights[rank] + self.cache(rank, tokens) for rank in range(self._tp))

        longest = bisect_right(ALL_LENGTHS, memory, key=on_fullest_rank)
        if longest == len(ALL_LENGTHS):
            return None
        return longest

    def check_fits(self, layout: Layout, tokens: int = 0, advice: str = "more ranks") -> None:
        """Refuse weights and a cache that exceed the machine, whatever else a job needs."""
        tp_ranks = list(range(layout.tp)) * layout.cp  # of each process of one replica
        if layout.device == "cuda":
            memory = torch.cuda.get_device_properties(0).total_memory
            ranks = [max(tp_ranks, key=lambda rank: self.weights[rank] + self.cache(rank, tokens))]
        else:  # the ranks of a host share its memory
            memory = host_memory()
            ranks = tp_ranks[: int(os.environ.get("LOCAL_WORLD_SIZE", len(tp_ranks)))]

        weights = sum(self.weights[rank] for rank in ranks)
        cache = sum(self.cache(rank, tokens) for rank in ranks)
        if weights + cache <= memory:
            return
        what = f"the weights ({readable(weights)})"
        if tokens:
            what = f"a cache of {tokens} tokens ({readable(cache)}) and {what}"
        raise ValueError(
            f"{what} do not fit in {readable(memory)}; try {advice} (see `tp-attention plan`)"
        )


def _weight_bytes(model: nn.Module, tp: int) -> list[int]:
    """Return the size of each rank's weights, from the model's description of its shards."""
    weights = entries(model, ties=False)
    return [sum(entry.nbytes_on(rank) for entry in weights) for rank in range(tp)]
