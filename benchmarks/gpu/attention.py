"""A decode step of attention alone."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama import modeling_llama as llama

import tp_attention as tpa
from benchmarks.common import check
from benchmarks.gpu.bench import TOLERANCE, Bench, K, Row
from tp_attention.attention.batch import Batch
from tp_attention.attention.cached import attend_cached
from tp_attention.attention.core.parts import ScoreSettings
from tp_attention.launch.measuring.timing import filled_cache

FP8 = torch.float8_e4m3fn
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def filled_stack(
    bench: Bench, context: int, batch: int, ranks: int = 1, dtype: Any = None
) -> tuple[Any, tpa.ShardedCache]:
    """Enough layers, each with its own weights and K and V, that nothing is still in L2 when its turn comes."""
    layers = [
        tpa.GroupedQueryAttention(bench.config, mesh=tpa.Mesh(ranks))
        for _ in range(8 if ranks == 1 else 16)
    ]
    stack = torch.nn.ModuleList(layers).to(**bench.like).eval()
    return stack, filled_cache(stack, context // bench.shrink, batch, dtype)


@torch.inference_mode()
def core(bench: Bench) -> Iterator[Row]:
    """The cache write and attention, without projections."""
    for context, batch, ranks in ((32 * K, 1, 1), (128 * K, 1, 1), (8 * K, 16, 1), (128 * K, 1, 8)):
        name = f"core, {context // K}K, batch {batch}" + (
            f", one rank of {ranks}" if ranks > 1 else ""
        )
        ours, floor, peers = one_core(bench, context, batch, ranks, None)
        yield name, ours, floor, peers
        if context == 128 * K:
            yield (
                f"{name}, fp8",
                *one_core(bench, context, batch, ranks, FP8)[:2],
                {"our bf16": ours},
            )


def one_core(
    bench: Bench, context: int, batch: int, ranks: int, dtype: Any
) -> tuple[float, float, dict[str, float]]:
    stack, cache = filled_stack(bench, context, batch, ranks, dtype)
    size, held = stack[0].head_dim, slice(0, cache.get_seq_length() + 1)
    q, k, v = (torch.randn(batch, heads // ranks, 1, size, **bench.like) for heads in (32, 8, 8))

    def sdpa(layer: Any, folded: bool) -> Tensor:
        queries = q.view(*k.shape[:2], -1, size) if folded else q
        return F.scaled_dot_product_attention(
            queries, *layer.read(slice(0, batch), held, q.dtype), enable_gqa=not folded
        ).view_as(q)

    with cache.extend(batch, 1) as placement:
        step = Batch(torch.zeros(1, 1), placement=placement)
        ours = [
            partial(attend_cached, q, k, v, step, i, ScoreSettings(size**-0.5))
            for i in range(len(stack))
        ]
        check("the decode kernel", ours[0](), sdpa(cache.store.layers[0], True), TOLERANCE)
        seconds, peers = bench.replayed(ours), {}
    for backend in BACKENDS if dtype is None else ():
        for folded in (False, True):
            with (
                suppress(RuntimeError),
                sdpa_kernel(backend),
            ):  # not every backend takes every layout
                peers[backend.name.lower(), folded] = bench.replayed(
                    [partial(sdpa, x, folded) for x in cache.store.layers]
                )
    best = {f"SDPA {min(peers, key=peers.get)[0]}": min(peers.values())} if peers else {}
    return seconds, cache.nbytes / len(stack) / bench.bandwidth, best


@torch.inference_mode()
def layer(bench: Bench) -> Iterator[Row]:
    stack, cache = filled_stack(bench, 128 * K, 1)
    x, past = torch.randn(1, 1, bench.config.hidden_size, **bench.like), cache.get_seq_length()
    positions = torch.tensor([[past]], device=x.device)

    def concatenating(index: int) -> Tensor:
        attention, stored = stack[index], cache.store.layers[index].states[:, :, :, :past]
        q, k, v = (attention.split_heads(getattr(attention, f"{name}_proj")(x)) for name in "qkv")
        q, k, _ = attention.rope(q, k, positions)
        k, v = (llama.repeat_kv(torch.cat(pair, 2), 4) for pair in zip(stored, (k, v), strict=True))
        return attention.join_heads(F.scaled_dot_product_attention(q, k, v))

    with cache.extend(1, 1) as placement:
        step = Batch(positions, placement=placement)
        ours = [
            partial(attention.run, x, step, cache, index) for index, attention in enumerate(stack)
        ]
        check("the layer", ours[0](), concatenating(0), TOLERANCE)
        seconds = bench.replayed(ours)
    peer = bench.replayed([partial(concatenating, index) for index in range(len(stack))])
    floor = (
        (cache.nbytes + sum(p.nbytes for p in stack.parameters())) / len(stack) / bench.bandwidth
    )
    yield "layer, decode, 128K", seconds, floor, {"concatenated cache, repeated K/V": peer}
