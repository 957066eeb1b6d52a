"""Check several contenders on two CPU cores against each other, and time them in turns."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import DynamicCache, StaticCache

import tp_attention as tpa
from benchmarks.common import check
from tp_attention.hf.compat import CACHE
from tp_attention.hf.sharding import is_sharded
from tp_attention.launch.measuring.timing import DECODE_STEPS, time_decode, timed

OURS = "tp-attention"
ALONE = "transformers, 1 thread"
COMPILED = "torch.compile"
LLAMA_CPP = "llama.cpp"
THEIR_TP = "transformers TP"
ON_FIRST_RANK = (ALONE, COMPILED, LLAMA_CPP)  # while the other sleeps

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}

Timers = Mapping[tuple[str, str], Callable[[], list[float]]]  # by contender and setting


def beside_ours(times: dict[str, float], name: str) -> str:
    if name not in times:
        return "-"
    return f"{times[name] * 1e3:.1f} ({times[name] / times[OURS]:.2f}x)"


@torch.no_grad()
def prefill(ids: Tensor, model: Any) -> Tensor:
    if is_sharded(model):
        cache = tpa.ShardedCache(model, ids.shape[1])
    elif "forward" in vars(model) and hasattr(model.forward, "get_compiler_config"):
        cache = StaticCache(model.config, ids.shape[1])
    else:
        cache = DynamicCache(config=model.config)
    return model(ids, logits_to_keep=1, **{CACHE: cache}).logits


def train(ids: Tensor, model: Any) -> Tensor:
    """Run forward and backward, and return a gradient that every contender holds whole."""
    model.train().zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    gradient = model.model.layers[0].input_layernorm.weight.grad
    return gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient


def race(
    mesh: tpa.Mesh,
    models: dict[str, Any],
    work: Callable[[Any], Tensor],
    rounds: int,
    others: Timers | None = None,
) -> dict[str, float]:
    """Check that all models agree on `work`, and return the median seconds of each contender."""

    def once(name: str) -> list[float]:
        ranks = tpa.Mesh() if name in ON_FIRST_RANK else mesh
        return [timed(partial(work, models[name]), ranks)]

    expected = work(models[ALONE])
    for name, model in models.items():
        with _turn_of(name, mesh) as takes_part:
            if takes_part:
                check(name, work(model), expected, TOLERANCES[expected.dtype])
    timers = {(name, ""): partial(once, name) for name in models}
    return in_turns(mesh, {**timers, **(others or {})}, rounds)


def decode(
    mesh: tpa.Mesh, models: dict[str, Any], context: int, rounds: int, others: Timers | None = None
) -> dict[str, float]:
    """Time a step of `generate` after `context` tokens of the same random K and V.

    Each eager peer gets the faster of transformers' two caches.
    """
    config = models[ALONE].config
    dtype = models[ALONE].dtype
    torch.manual_seed(context)
    ids = torch.randint(config.vocab_size, (1, context + 1))
    states = torch.randn(2, 1, config.num_key_value_heads, context, config.head_dim, dtype=dtype)
    capacity = context + DECODE_STEPS + 3

    def filled(name: str, kind: str) -> Any:
        k, v = states if name in ON_FIRST_RANK else states.tensor_split(2, 2)[mesh.rank]
        if kind == "sharded":
            cache = tpa.ShardedCache(models[name], capacity)
            for layer in cache.store.layers:
                layer.write(k, v, slice(0, 1), 0)
            cache.store.adopt(1, context)
            return cache
        cache = DynamicCache() if kind == "dynamic" else StaticCache(config, capacity)
        for index in range(config.num_hidden_layers):
            cache.update(k, v, index)
        return cache

    def first_logits(name: str, kind: str) -> Tensor:
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        with inference_of(name):
            return models[name].generate(ids, **options, **{CACHE: filled(name, kind)}).logits[0]

    def once(name: str, kind: str) -> list[float]:
        with inference_of(name):
            return time_decode(models[name], ids, filled(name, kind))

    kinds = {OURS: ["sharded"], COMPILED: ["static"]}
    entries = [(name, kind) for name in models for kind in kinds.get(name, ["dynamic", "static"])]
    expected = first_logits(ALONE, "dynamic")
    for name, kind in entries:
        with _turn_of(name, mesh) as takes_part:
            if takes_part:
                check(f"{name}, {kind}", first_logits(name, kind), expected, TOLERANCES[dtype])
    timers = {entry: partial(once, *entry) for entry in entries}
    return in_turns(mesh, {**timers, **(others or {})}, rounds)


def inference_of(name: str) -> torch.inference_mode:
    """transformers' parallelism uses DTensors, which do not run in inference mode."""
    return torch.inference_mode(name == ALONE or not name.startswith("transformers"))


def in_turns(mesh: tpa.Mesh, timers: Timers, rounds: int) -> dict[str, float]:
    """Return each contender's median, at the best of its settings.

    A setting that trails by half is dropped.
    """
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    best: dict[str, float] = {}
    for _ in range(rounds):
        for (name, setting), timer in timers.items():
            with _turn_of(name, mesh) as takes_part:
                if takes_part:
                    times[name, setting] += timer()
        own_medians = {key: statistics.median(each) for key, each in times.items()}
        medians = mesh.world.gather_objects(own_medians)[0]
        best = {
            name: min(value for key, value in medians.items() if key[0] == name)
            for name, _ in medians
        }
        timers = {key: timer for key, timer in timers.items() if medians[key] < 1.5 * best[key[0]]}
    return best


@contextmanager
def _turn_of(name: str, mesh: tpa.Mesh) -> Iterator[bool]:
    """Give a contender its threads, and yield whether this rank takes part."""
    torch.set_num_threads(2 if name == COMPILED else 1)
    yield name not in ON_FIRST_RANK or mesh.rank == 0
    torch.set_num_threads(1)
    dist.barrier()  # sleeps, so that one process has the machine to itself
