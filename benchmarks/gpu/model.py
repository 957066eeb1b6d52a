"""The whole model, and one rank's share of it."""

import copy
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

import tp_attention as tpa
from benchmarks.common import check
from benchmarks.gpu.bench import TOLERANCE, Bench, K, Row
from benchmarks.many_prompts import step_seconds as engine_step_seconds
from tp_attention.hf.weights.loading import from_config
from tp_attention.launch.commands.bench import attention_flops
from tp_attention.launch.measuring.timing import DECODE_STEPS, filled_cache, time_decode, timed


def build(bench: Bench, ranks: int = 1) -> Any:
    return from_config(
        bench.config, tpa.Mesh(ranks, device=bench.mesh.device), bench.like["dtype"]
    ).eval()


def tokens(bench: Bench, batch: int, length: int) -> Tensor:
    return torch.randint(bench.config.vocab_size, (batch, length), device=bench.mesh.device)


def body(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.model.layers.parameters())


def step_seconds(model: Any, ids: Tensor, cache: tpa.ShardedCache) -> float:
    time_decode(model, ids, cache)  # compiles and captures
    cache.crop(ids.shape[1] - 1)
    return statistics.median(time_decode(model, ids, cache))


@torch.no_grad()
def decode(bench: Bench, model: Any, name: str, context: int, batch: int) -> Iterator[Row]:
    past, name = context // bench.shrink, f"{name}, {context // K}K, batch {batch}"
    ids, cache = tokens(bench, batch, past + 1), filled_cache(model, past, batch)
    floor = (
        (body(model) + model.lm_head.weight.numel()) * model.dtype.itemsize + cache.nbytes
    ) / bench.bandwidth
    seconds = step_seconds(model, ids, cache)
    yield f"{name}, generate", seconds, floor, {}
    for step in cache.runner._steps.values():
        replays = bench.seconds(lambda step=step: [step.recording.replay() for _ in range(10)], 5)
        yield f"{name}, the graph alone", replays / 10, floor, {}

    engine = tpa.Engine(model, batch * (past + 32))
    yield f"{name}, Engine", engine_step_seconds(engine, ids[:, :past].tolist()), floor, {}

    def again() -> None:
        cache.crop(past)
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,
            max_new_tokens=2,
            pad_token_id=0,
        )

    if (context, batch, model.lm_head.mesh.tp_size) == (4 * K, 1, 1):
        yield (
            f"{name}, a second call for two tokens; the floor is a step",
            bench.seconds(again, 9),
            seconds,
            {},
        )


def whole(bench: Bench) -> Iterator[Row]:
    model = build(bench)
    for context, batch in ((4 * K, 1), (4 * K, 32), (128 * K, 1)):
        yield from decode(bench, model, "model", context, batch)


def shard(bench: Bench) -> Iterator[Row]:
    """Without communication."""
    model = build(bench, 8)
    for context in (4 * K, 128 * K):
        yield from decode(bench, model, "one rank of 8", context, 1)


@torch.no_grad()
def prefill(bench: Bench) -> Iterator[Row]:
    model, ids = build(bench), tokens(bench, 1, 128 * K // bench.shrink)
    cache = tpa.ShardedCache(model, ids.shape[1])

    def read(ids: Tensor) -> None:
        cache.reset()
        model(ids, past_key_values=cache, logits_to_keep=1)

    read(
        ids[:, : ids.shape[1] // 16]
    )  # compiles; the longer shapes are then new, as a user's would be
    flops = 2 * body(model) * ids.shape[1] + attention_flops(model, ids.shape[1])
    yield "prefill, 128K", timed(lambda: read(ids), bench.mesh), flops / bench.rate, {}


@torch.no_grad()
def against_transformers(bench: Bench) -> Iterator[Row]:
    with bench.mesh.device:
        theirs = transformers.AutoModelForCausalLM.from_config(
            bench.config, dtype=bench.like["dtype"]
        ).eval()
    ours, past = tpa.parallelize(copy.deepcopy(theirs), bench.mesh), 128 * K // bench.shrink
    ids, cache = tokens(bench, 1, past + 1), filled_cache(ours, past, 1)

    def copied(into: Any) -> Any:
        into.reset()
        for index, layer in enumerate(cache.store.layers):
            into.update(*layer.states[:, :, :, :past], index)
        return into

    def peer(kind: str, make: Any) -> Row:
        times = [
            statistics.median(time_decode(theirs, ids, copied(make()))) for _ in range(2)
        ]  # the first warms up
        return (
            f"model, 128K, generate, against a {kind} cache",
            seconds,
            None,
            {"transformers": min(times)},
        )

    expected = theirs(ids[:, -1:], past_key_values=copied(transformers.DynamicCache())).logits
    check("the model", ours(ids[:, -1:], past_key_values=cache).logits, expected, 2 * TOLERANCE)
    cache.crop(past)
    seconds = step_seconds(ours, ids, cache)
    yield peer("dynamic", transformers.DynamicCache)
    static = transformers.StaticCache(
        bench.config, past + DECODE_STEPS + 3
    )  # `generate` compiles for it on CUDA
    yield peer("compiled static", lambda: static)
