"""The bytes that each rank holds and sends, from the shard description of a model without weights."""

import math
import os
from bisect import bisect_right
from collections import Counter
from itertools import groupby

import torch
from transformers import PretrainedConfig

from ...cache.layer import slots_needed
from ...hf.modules.tuned import FullWidthNorm
from ...hf.weights.skeleton import skeleton
from ...inference.sharded_cache import attentions_of
from ...parallel.communication.mesh import Mesh
from ...parallel.layers.block import Block
from ...parallel.sharding.inventory import entries
from ..ranks import Layout, host_memory


class Footprint:
    def __init__(
        self,
        config: PretrainedConfig,
        tp: int,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        batch: int = 1,
        cp: int = 1,
    ) -> None:
        model = skeleton(config, Mesh(tp), dtype)
        self.config, self.tp, self.dtype, self.kv_dtype, self.batch = (
            config,
            tp,
            dtype,
            kv_dtype,
            batch,
        )
        self.attentions, self.cp = attentions_of(model), cp
        self.shape = self.attentions[0].cache_shape()
        self.plan = self.shape.heads.plan
        self._norms = sum(isinstance(module, FullWidthNorm) for module in model.modules())
        self._blocks = sum(
            isinstance(part, Block)
            for layer in model.base_model.layers
            for part in layer.children()
        )
        self._holders = {
            kv: [each.q for each in ranks] for kv, ranks in groupby(self.plan, lambda each: each.kv)
        }
        self._windows = Counter(each.window for each in self.attentions)
        self.weights = [0] * tp
        for entry in entries(model, ties=False):
            size = math.prod(entry.shape) * entry.tensor.itemsize
            for rank in range(tp):
                shard = entry.shard
                self.weights[rank] += (
                    size * len(shard.slices[rank]) // shard.slices[-1].stop if shard else size
                )

    def holders(self, rank: int) -> list[range]:
        """The query heads of each rank that has this one's KV heads."""
        return self._holders[self.plan[rank].kv]

    def cache(self, rank: int, tokens: int) -> int:
        ranks = len(self.holders(rank)) * self.cp
        slots = sum(n * slots_needed(tokens, window, ranks) for window, n in self._windows.items())
        return self.batch * len(self.plan[rank].kv) * slots * self.shape.token_bytes(self.kv_dtype)

    def sent(self, rank: int, tokens: int) -> int:
        """What this rank hands to collectives in one decode step."""
        config, size, holders, total = self.config, self.dtype.itemsize, self.holders(rank), 0
        if self.tp > 1:
            total += (
                config.hidden_size + -(-config.vocab_size // self.tp)
            ) * size  # the embedding and the logits
            total += self._blocks * config.hidden_size * size + 4 * self._norms
        widest, keys = max(map(len, holders)), self.shape.head_dim
        result = ((self.shape.latent or keys) + 1) * 4  # of one head, in float32
        dealt = sum(n for window, n in self._windows.items() if not (window and window < tokens))
        if len(holders) > 1:  # queries out, and results back
            total += dealt * widest * (keys * size + len(holders) * result)
        if self.cp > 1:
            total += dealt * len(self.plan[rank].q) * result + config.hidden_size * size
        return total * self.batch

    def longest_context(self, memory: int) -> int | None:
        """The most tokens a row that fit beside the weights on every rank; None if windows leave no limit."""

        def fullest(tokens: int) -> int:
            return max(self.weights[rank] + self.cache(rank, tokens) for rank in range(self.tp))

        lengths = range(1, 2**40)
        longest = bisect_right(lengths, memory, key=fullest)
        return None if longest == len(lengths) else longest

    def check_fits(self, layout: Layout, tokens: int = 0, advice: str = "more ranks") -> None:
        """Refuse weights and a cache that exceed the machine, whatever else a job needs."""
        needs = [
            (self.weights[rank], self.cache(rank, tokens)) for rank in range(layout.tp)
        ] * layout.cp
        if layout.device == "cuda":
            (weights, cache), memory = (
                max(needs, key=sum),
                torch.cuda.get_device_properties(0).total_memory,
            )
        else:  # the ranks of a host share its memory
            here = int(os.environ.get("LOCAL_WORLD_SIZE", len(needs)))
            (weights, cache), memory = map(sum, zip(*needs[:here], strict=True)), host_memory()
        if weights + cache > memory:
            what = f"a cache of {tokens} tokens ({readable(cache)}) and " * bool(tokens)
            raise ValueError(
                f"{what}the weights ({readable(weights)}) do not fit in {readable(memory)}; try {advice} "
                "(see `tp-attention plan`)"
            )


def readable(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
