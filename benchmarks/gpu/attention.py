"""A decode step of attention alone. The floor is the time that it takes to read its bytes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama import modeling_llama as llama

import tp_attention as tpa
from benchmarks.common import check
from benchmarks.gpu.bench import TOLERANCE, Bench, K, Row
from tp_attention.attention.batch import Batch
from tp_attention.attention.cached import attend_cached
from tp_attention.attention.core.parts import ScoreSettings
from tp_attention.cache.layer import Layer
from tp_attention.launch.measuring.timing import filled_cache

FP8 = torch.float8_e4m3fn
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
HEADS = 32
KV_HEADS = 8


def filled_stack(
    bench: Bench, *, context: int, batch: int, ranks: int = 1, dtype: torch.dtype | None = None
) -> tuple[nn.ModuleList, tpa.ShardedCache]:
    """Build attention layers, each with its own weights and its own K and V.

    There are so many that nothing of a layer is still in L2 when its turn comes again.
    """
    count = 8 if ranks == 1 else 16
    layers = [tpa.GroupedQueryAttention(bench.config, mesh=tpa.Mesh(ranks)) for _ in range(count)]
    stack = nn.ModuleList(layers).to(bench.device, bench.dtype).eval()
    return stack, filled_cache(stack, context // bench.shrink, batch, dtype)


@torch.inference_mode()
def core(bench: Bench) -> Iterator[Row]:
    """Time the cache write and attention, without projections."""
    for context, batch, ranks in ((32 * K, 1, 1), (128 * K, 1, 1), (8 * K, 16, 1), (128 * K, 1, 8)):
        name = f"core, {context // K}K, batch {batch}"
        if ranks > 1:
            name += f", one rank of {ranks}"
        measure = partial(one_core, bench, context=context, batch=batch, ranks=ranks)
        row = measure(name)
        yield row
        if context == 128 * K:
            fp8_row = measure(f"{name}, fp8", dtype=FP8)
            fp8_row.peers["our bf16"] = row.seconds
            yield fp8_row


def one_core(
    bench: Bench,
    name: str,
    *,
    context: int,
    batch: int,
    ranks: int,
    dtype: torch.dtype | None = None,
) -> Row:
    """Time one shape. Unless the cache has a `dtype` of its own, the peer is the fastest SDPA."""
    stack, cache = filled_stack(bench, context=context, batch=batch, ranks=ranks, dtype=dtype)
    head_size = stack[0].head_dim
    tokens = slice(0, cache.get_seq_length() + 1)
    q = bench.randn(batch, HEADS // ranks, 1, head_size)
    k = bench.randn(batch, KV_HEADS // ranks, 1, head_size)
    v = bench.randn(batch, KV_HEADS // ranks, 1, head_size)

    def sdpa(layer: Layer, folded: bool) -> Tensor:
        """If `folded`, the heads of a group are more queries of their KV head."""
        queries = q.view(*k.shape[:2], -1, head_size) if folded else q
        keys, values = layer.read(slice(0, batch), tokens, q.dtype)
        out = F.scaled_dot_product_attention(queries, keys, values, enable_gqa=not folded)
        return out.view_as(q)

    with cache.extend(batch, 1) as placement:
        step = Batch(torch.zeros(1, 1), placement=placement)
        scoring = ScoreSettings(head_size**-0.5)
        ours = [
            partial(attend_cached, q, k, v, step, index, scoring) for index in range(len(stack))
        ]
        check("the decode kernel", ours[0](), sdpa(cache.store.layers[0], folded=True), TOLERANCE)
        seconds = bench.replayed_seconds(ours)

    floor = cache.nbytes / len(stack) / bench.bytes_per_second
    row = Row(name, seconds, floor)
    if dtype is None:
        row.peers = fastest_sdpa(bench, sdpa, cache.store.layers)
    return row


def fastest_sdpa(
    bench: Bench, sdpa: Callable[[Layer, bool], Tensor], layers: list[Layer]
) -> dict[str, float]:
    """Try each backend in both layouts, and return the best as a peer, if any runs."""
    timings = []
    for backend in BACKENDS:
        for folded in (False, True):
            works = [partial(sdpa, layer, folded) for layer in layers]
            # Not every backend takes every layout.
            with suppress(RuntimeError), sdpa_kernel(backend):
                timings.append((bench.replayed_seconds(works), backend.name.lower()))
    if not timings:
        return {}
    seconds, name = min(timings)
    return {f"SDPA {name}": seconds}


@torch.inference_mode()
def layer(bench: Bench) -> Iterator[Row]:
    """Time a layer with its projections, against one that concatenates and repeats K and V."""
    stack, cache = filled_stack(bench, context=128 * K, batch=1)
    x = bench.randn(1, 1, bench.config.hidden_size)
    past = cache.get_seq_length()
    positions = torch.tensor([[past]], device=x.device)

    def concatenating(index: int) -> Tensor:
        attention = stack[index]
        past_k, past_v = cache.store.layers[index].states[:, :, :, :past]
        q = attention.split_heads(attention.q_proj(x))
        k = attention.split_heads(attention.k_proj(x))
        v = attention.split_heads(attention.v_proj(x))
        q, k, _ = attention.rope(q, k, positions)
        k = llama.repeat_kv(torch.cat([past_k, k], 2), HEADS // KV_HEADS)
        v = llama.repeat_kv(torch.cat([past_v, v], 2), HEADS // KV_HEADS)
        return attention.join_heads(F.scaled_dot_product_attention(q, k, v))

    with cache.extend(1, 1) as placement:
        step = Batch(positions, placement=placement)
        ours = [
            partial(attention.run, x, step, cache, index) for index, attention in enumerate(stack)
        ]
        check("the layer", ours[0](), concatenating(0), TOLERANCE)
        seconds = bench.replayed_seconds(ours)
    peer = bench.replayed_seconds([partial(concatenating, index) for index in range(len(stack))])
    weight_bytes = sum(parameter.nbytes for parameter in stack.parameters())
    floor = (cache.nbytes + weight_bytes) / len(stack) / bench.bytes_per_second
    yield Row("layer, decode, 128K", seconds, floor, {"concatenated cache, repeated K/V": peer})
