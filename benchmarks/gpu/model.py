"""The whole model, and one rank's share of it."""

import copy
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers
from torch import Tensor
from transformers import Cache, PreTrainedModel

import tp_attention as tpa
from benchmarks.common import check
from benchmarks.gpu.bench import TOLERANCE, Bench, K, Row
from benchmarks.many_prompts import step_seconds as engine_step_seconds
from tp_attention.hf.weights.loading import from_config
from tp_attention.kernels.graph import Graph
from tp_attention.launch.commands.bench import attention_flops
from tp_attention.launch.measuring.timing import DECODE_STEPS, filled_cache, time_decode, timed

REPLAYS = 10  # in one measurement of a graph


def build(bench: Bench, ranks: int = 1) -> PreTrainedModel:
    mesh = tpa.Mesh(ranks, device=bench.device)
    return from_config(bench.config, mesh, bench.dtype).eval()


def random_tokens(bench: Bench, batch: int, length: int) -> Tensor:
    return torch.randint(bench.config.vocab_size, (batch, length), device=bench.device)


def parameters_in_layers(model: PreTrainedModel) -> int:
    return sum(parameter.numel() for parameter in model.model.layers.parameters())


def step_seconds(model: PreTrainedModel, ids: Tensor, cache: tpa.ShardedCache) -> float:
    time_decode(model, ids, cache)  # compiles and captures
    cache.crop(ids.shape[1] - 1)
    return statistics.median(time_decode(model, ids, cache))


def replay_seconds(bench: Bench, graph: Graph) -> float:
    def replay_all() -> None:
        for _ in range(REPLAYS):
            graph.replay()

    return bench.seconds(replay_all, repeats=5) / REPLAYS


@torch.no_grad()
def decode(
    bench: Bench, model: PreTrainedModel, name: str, *, context: int, batch: int
) -> Iterator[Row]:
    """Time a decode step. The floor is the time that it takes to read the weights and the cache."""
    name = f"{name}, {context // K}K, batch {batch}"
    past = context // bench.shrink
    ids = random_tokens(bench, batch, past + 1)
    cache = filled_cache(model, past, batch)
    weights = parameters_in_layers(model) + model.lm_head.weight.numel()
    floor = (weights * model.dtype.itemsize + cache.nbytes) / bench.bytes_per_second

    seconds = step_seconds(model, ids, cache)
    yield Row(f"{name}, generate", seconds, floor)
    for step in cache.runner._steps.values():
        yield Row(f"{name}, the graph alone", replay_seconds(bench, step.recording), floor)

    engine = tpa.Engine(model, batch * (past + 32))
    yield Row(f"{name}, Engine", engine_step_seconds(engine, ids[:, :past].tolist()), floor)

    def generate_again() -> None:
        cache.crop(past)
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,
            max_new_tokens=2,
            pad_token_id=0,
        )

    if context == 4 * K and batch == 1 and model.lm_head.mesh.tp_size == 1:
        yield Row(
            work=f"{name}, a second call for two tokens; the floor is a step",
            seconds=bench.seconds(generate_again, repeats=9),
            floor_seconds=seconds,
        )


def whole(bench: Bench) -> Iterator[Row]:
    model = build(bench)
    for context, batch in ((4 * K, 1), (4 * K, 32), (128 * K, 1)):
        yield from decode(bench, model, "model", context=context, batch=batch)


def shard(bench: Bench) -> Iterator[Row]:
    """Time one rank of eight, without communication."""
    model = build(bench, ranks=8)
    for context in (4 * K, 128 * K):
        yield from decode(bench, model, "one rank of 8", context=context, batch=1)


@torch.no_grad()
def prefill(bench: Bench) -> Iterator[Row]:
    """Time a long prompt. The floor is the time of its FLOPs at the rate of a large matmul."""
    model = build(bench)
    length = 128 * K // bench.shrink
    ids = random_tokens(bench, 1, length)
    cache = tpa.ShardedCache(model, length)

    def read(ids: Tensor) -> None:
        cache.reset()
        model(ids, past_key_values=cache, logits_to_keep=1)

    # This compiles. The longer shapes are then new, as a user's would be.
    read(ids[:, : length // 16])
    flops = 2 * parameters_in_layers(model) * length + attention_flops(model, length)
    seconds = timed(partial(read, ids), bench.mesh)
    yield Row("prefill, 128K", seconds, flops / bench.flops_per_second)


@torch.no_grad()
def against_transformers(bench: Bench) -> Iterator[Row]:
    """Time a decode step against transformers' own, with the same weights and the same K and V."""
    with bench.device:
        theirs = transformers.AutoModelForCausalLM.from_config(bench.config, dtype=bench.dtype)
    theirs.eval()
    ours = tpa.parallelize(copy.deepcopy(theirs), bench.mesh)
    past = 128 * K // bench.shrink
    ids = random_tokens(bench, 1, past + 1)
    cache = filled_cache(ours, past, 1)

    def filled_like_ours(their_cache: Cache) -> Cache:
        their_cache.reset()
        for index, layer in enumerate(cache.store.layers):
            keys, values = layer.states[:, :, :, :past]
            their_cache.update(keys, values, index)
        return their_cache

    def against(kind: str, make_cache: Callable[[], Cache]) -> Row:
        medians = []
        for _ in range(2):  # the first warms up
            steps = time_decode(theirs, ids, filled_like_ours(make_cache()))
            medians.append(statistics.median(steps))
        name = f"model, 128K, generate, against a {kind} cache"
        return Row(name, seconds, peers={"transformers": min(medians)})

    last = ids[:, -1:]
    expected = theirs(last, past_key_values=filled_like_ours(transformers.DynamicCache())).logits
    check("the model", ours(last, past_key_values=cache).logits, expected, 2 * TOLERANCE)
    cache.crop(past)
    seconds = step_seconds(ours, ids, cache)
    yield against("dynamic", transformers.DynamicCache)
    # On CUDA, `generate` compiles the model for a static cache.
    static = transformers.StaticCache(bench.config, past + DECODE_STEPS + 3)
    yield against("compiled static", lambda: static)
