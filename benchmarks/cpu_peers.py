"""Two CPU ranks against transformers' tensor parallelism, DeepSpeed AutoTP and a single thread.

Each rank has one thread. All contenders load the same weights in the same processes, and take turns
in every round.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import tp_attention as tpa
from benchmarks.common import check, on_cpu_ranks
from tp_attention.hf.sharding import is_sharded
from tp_attention.launch.measuring.timing import DECODE_STEPS, time_decode, timed
from tp_attention.launch.shapes import SHAPES
from tp_attention.tables import table

OURS = "tp-attention"
ALONE = "transformers, 1 thread"
THEIR_TP = "transformers TP"
AUTO_TP = "DeepSpeed AutoTP"
PEERS = (ALONE, THEIR_TP, AUTO_TP)

VOCABULARY = 49152
KV_HEADS = 4
HEAD_DIM = 72


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="*", default=[128, 2048, 4096, 8192])
    parser.add_argument("--tokens", type=int, default=512, help="for prefill and training")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", help="write decode time against context to this image")
    args = parser.parse_args(argv)
    shape = SHAPES["smollm2-135m"] | {"num_attention_heads": 8, "num_key_value_heads": KV_HEADS}
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape)).save_pretrained(folder)
        os.environ["LOCAL_SIZE"] = "2"  # AutoTP's shared-memory all-reduce needs it
        status = on_cpu_ranks(2, 1, compare, folder, args)
        if status:
            return status
        results = json.loads(Path(folder, "results.json").read_text())
    rows = [["work", *(f"{name} ms" for name in (OURS, *PEERS))]]
    for work, times in results.items():
        peers = [beside_ours(times, peer) for peer in PEERS]
        rows.append([work, f"{times[OURS] * 1e3:.1f}", *peers])
    print(table(rows))
    if args.chart:
        draw(results, args.contexts, args.chart)
    return 0


def beside_ours(times: dict[str, float], name: str) -> str:
    return f"{times[name] * 1e3:.1f} ({times[name] / times[OURS]:.2f}x)"


def compare(mesh: tpa.Mesh, folder: str, args: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):
        import deepspeed

        load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.float32)
        models = {
            ALONE: load(),
            OURS: tpa.from_pretrained(folder, mesh, torch.float32),
            THEIR_TP: load(
                distributed_config=transformers.distributed.DistributedConfig(tp_size=2)
            ),
            AUTO_TP: deepspeed.init_inference(
                load(), tensor_parallel={"tp_size": 2}, dtype=torch.float32
            ).module,
        }
        results = {
            f"decode at {context}": decode(mesh, models, context, args.rounds)
            for context in args.contexts
        }
        ids = torch.randint(VOCABULARY, (1, args.tokens))
        results[f"prefill of {args.tokens}"] = race(
            mesh, models, partial(prefill, ids), args.rounds
        )
        config = {"train_micro_batch_size_per_gpu": 1, "tensor_parallel": {"autotp_size": 2}}
        models[AUTO_TP] = deepspeed.initialize(model=load(), config=config)[0].module
        results[f"training on {args.tokens}"] = race(mesh, models, partial(train, ids), args.rounds)
    if mesh.rank == 0:
        Path(folder, "results.json").write_text(json.dumps(results))


@torch.no_grad()
def prefill(ids: torch.Tensor, model: Any) -> torch.Tensor:
    if is_sharded(model):
        cache = tpa.ShardedCache(model, ids.shape[1])
    else:
        cache = DynamicCache(config=model.config)
    return model(ids, past_key_values=cache, logits_to_keep=1).logits


def train(ids: torch.Tensor, model: Any) -> torch.Tensor:
    """Run forward and backward, and return a gradient that every contender holds whole."""
    model.train().zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    gradient = model.model.layers[0].input_layernorm.weight.grad
    return gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient


def race(
    mesh: tpa.Mesh, models: dict[str, Any], work: Callable[[Any], torch.Tensor], rounds: int
) -> dict[str, float]:
    """Check that all models agree on `work`, and return the median seconds of each."""

    def once(name: str) -> list[float]:
        return [timed(partial(work, models[name]), tpa.Mesh() if name == ALONE else mesh)]

    expected = work(models[ALONE])
    for name, model in models.items():
        check(name, work(model), expected)
    return in_turns(mesh, {(name, ""): partial(once, name) for name in models}, rounds)


def decode(mesh: tpa.Mesh, models: dict[str, Any], context: int, rounds: int) -> dict[str, float]:
    """Time a step of `generate` after `context` tokens of the same random K and V.

    Each peer gets the faster of transformers' two caches.
    """
    ids = torch.randint(VOCABULARY, (1, context + 1))
    states = torch.randn(2, 1, KV_HEADS, context, HEAD_DIM)
    capacity = context + DECODE_STEPS + 3

    def filled(name: str, kind: str) -> Any:
        model = models[name]
        k, v = states if name == ALONE else states.chunk(2, 2)[mesh.rank]
        if kind == "sharded":
            cache = tpa.ShardedCache(model, capacity)
            for layer in cache.store.layers:
                layer.write(k, v, slice(0, 1), 0)
            cache.store.adopt(1, context)
            return cache
        cache = DynamicCache() if kind == "dynamic" else StaticCache(model.config, capacity)
        for index in range(model.config.num_hidden_layers):
            cache.update(k, v, index)
        return cache

    def once(name: str, kind: str) -> list[float]:
        # transformers' parallelism uses DTensors, which do not run in inference mode.
        with torch.inference_mode(name in (OURS, ALONE, AUTO_TP)):
            return time_decode(models[name], ids, filled(name, kind))

    entries = []
    for name in models:
        kinds = ["sharded"] if name == OURS else ["dynamic", "static"]
        entries += [(name, kind) for kind in kinds]
    with torch.no_grad():
        logits = [
            models[name](ids[:, -1:], past_key_values=filled(name, kind)).logits
            for name, kind in entries
        ]
    for entry, found in zip(entries, logits, strict=True):
        check(str(entry), found, logits[0])
    return in_turns(mesh, {entry: partial(once, *entry) for entry in entries}, rounds)


def in_turns(
    mesh: tpa.Mesh, timers: dict[tuple[str, str], Callable[[], list[float]]], rounds: int
) -> dict[str, float]:
    """Return each contender's median, at the best of its settings.

    `timers` has one for each contender and setting. A setting that trails by half is dropped.
    """
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    best: dict[str, float] = {}
    for _ in range(rounds):
        for (name, setting), timer in timers.items():
            if name != ALONE or mesh.rank == 0:
                times[name, setting] += timer()
            dist.barrier()  # sleeps, so that one thread has the machine to itself
        own_medians = {key: statistics.median(each) for key, each in times.items()}
        medians = mesh.world.gather_objects(own_medians)[0]
        best = {
            name: min(value for key, value in medians.items() if key[0] == name)
            for name, _ in medians
        }
        timers = {key: timer for key, timer in timers.items() if medians[key] < 1.5 * best[key[0]]}
    return best


def draw(results: dict[str, dict[str, float]], contexts: list[int], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in (*PEERS, OURS):
        ms = [1e3 * results[f"decode at {context}"][name] for context in contexts]
        axes.plot(contexts, ms, "o-", label=name)
    axes.set(
        xlabel="tokens of context", ylabel="ms per token", ylim=0, title="Decode on two CPU ranks"
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
