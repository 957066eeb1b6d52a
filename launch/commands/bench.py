"""`tp-attention bench`: decode, prefill and a training step on random weights, against the hardware's floor."""

import gc
import json
import os
import platform
from argparse import Namespace
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel

from ...hf.compat import CACHE
from ...hf.modules.hosted.experts import Experts
from ...hf.weights.loading import from_config
from ...inference.sharded_cache import ShardedCache, attentions_of
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.model_state import mesh_of
from ..measuring.timing import copy_bandwidth, filled_cache, matmul_rate, repeat, time_decode
from ..measuring.transports import time_transports
from ..models import dtypes, model_or_shape
from ..planning.footprint import Footprint
from ..ranks import choose_layout, host_memory, run_on_ranks
from ..table import table

TOKENS = {"cpu": 512, "cuda": 4096}  # unless others are asked for
SCALED = {"decode", "prefill"}  # not training, whose activations may not fit on fewer ranks
ON_A_MODEL = SCALED | {"train"}


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout)
    if args.shard_of and layout.size > 1:
        raise ValueError("--shard-of times one rank alone; leave out --tp")
    config = model_or_shape(
        args, args.shard_of or layout.tp, "smollm2-135m" if layout.device == "cpu" else "llama-3-8b"
    )
    dtype, kv_dtype = dtypes(args, torch.float32 if layout.device == "cpu" else torch.bfloat16)
    args.context, args.tokens = (
        (args.context or [TOKENS[layout.device]]),
        args.tokens or TOKENS[layout.device],
    )
    if "scaling" in args.work and SCALED.isdisjoint(args.work):
        args.work = [*args.work, *SCALED]
    if ON_A_MODEL.intersection(args.work):
        footprint = Footprint(config, args.shard_of or layout.tp, dtype, kv_dtype, args.batch)
        footprint.check_fits(layout, _longest(args), "a smaller job")
    return run_on_ranks(layout, bench, args, config)


def bench(mesh: Mesh, args: Namespace, config: PretrainedConfig) -> None:
    on_cpu, has_peers = mesh.device.type == "cpu", mesh.tp_size > 1
    if args.shard_of:
        mesh = Mesh(args.shard_of, device=mesh.device)
    dtype, kv_dtype = dtypes(args, torch.float32 if on_cpu else torch.bfloat16)
    bandwidth, rate = copy_bandwidth(mesh), matmul_rate(mesh, dtype)

    def measure(mesh: Mesh, works: Collection[str]) -> list[dict[str, Any]]:
        gc.collect()  # the last model
        torch.manual_seed(0)
        found = _measure(from_config(config, mesh, dtype), works, args, kv_dtype, bandwidth, rate)
        return [_row(mesh, *each) for each in found]

    rows = measure(mesh, args.work) if ON_A_MODEL.intersection(args.work) else []
    transports, scaling = [], []
    if has_peers and "transports" in args.work:
        sizes = [args.batch * tokens * config.hidden_size for tokens in (1, args.tokens)]
        transports = list(time_transports(mesh, sizes, dtype, args.repeats))
    if has_peers and "scaling" in args.work:
        for tp in (size for size in range(1, mesh.tp_size) if mesh.tp_size % size == 0):
            if _has_room(mesh, Footprint(config, tp, dtype, kv_dtype, args.batch), _longest(args)):
                found = measure(_as_replicas(mesh, tp), SCALED.intersection(args.work))
                scaling += [{"tp": tp, **row} for row in found]
        scaling += [{"tp": mesh.tp_size, **row} for row in rows if row["work"] in SCALED]
    result = {
        "device": f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s) a rank"
        if on_cpu
        else torch.cuda.get_device_name(),
        "tp": mesh.tp_size,
        "communication": not args.shard_of,
        "dtype": str(dtype).removeprefix("torch."),
        "batch": args.batch,
        "copy_bytes_per_second": bandwidth,
        "matmul_flops_per_second": rate,
        "results": rows,
        "transports": transports,
        "scaling": scaling,
    }
    if mesh.rank == 0:
        print(json.dumps(result) if args.json else _report(result))


def _longest(args: Namespace) -> int:
    by_work = {"decode": max(args.context), "prefill": args.tokens, "train": args.tokens}
    return max(by_work.get(work, 1) for work in args.work)


def _has_room(mesh: Mesh, footprint: Footprint, tokens: int) -> bool:
    """Whether weights and cache leave half of every rank's memory free."""
    if mesh.device.type == "cuda":
        memory = torch.cuda.get_device_properties(mesh.device).total_memory
    else:
        memory = host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", mesh.size))
    return all(
        mesh.world.gather_objects(footprint.weights[0] + footprint.cache(0, tokens) < memory / 2)
    )


def _as_replicas(mesh: Mesh, tp: int) -> Mesh:
    """The same ranks in smaller TP groups, which all work at once."""
    replicas = Mesh(
        tp, mesh.size // tp, mesh.rank, device=mesh.device, store=mesh.store, timeout=mesh.timeout
    )
    replicas.graphs = mesh.graphs
    return replicas


def _row(mesh: Mesh, work: str, tokens: int, times: list[float], floor: float) -> dict[str, Any]:
    floor = 1e3 * max(mesh.world.gather_objects(floor))  # the fullest rank sets the pace
    low, median, high = (1e3 * np.quantile(times, [0.25, 0.5, 0.75])).tolist()
    timings = {
        "median_ms": median,
        "quartiles_ms": [low, high],
        "floor_ms": floor,
        "ratio": median / floor,
    }
    return {"work": work, "tokens": tokens, **timings}


def _measure(
    model: PreTrainedModel,
    works: Collection[str],
    args: Namespace,
    kv_dtype: torch.dtype,
    bandwidth: float,
    rate: float,
) -> Iterator[tuple[str, int, list[float], float]]:
    """For each kind of work: its name, its tokens, the seconds of each run, and this rank's floor."""
    mesh, batch, length = mesh_of(model), args.batch, args.tokens
    body, read_in_step = used_weights(model, 1), used_weights(model, batch)
    head = model.lm_head.weight.numel()

    def tokens(count: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (batch, count), device=mesh.device)

    for context in args.context if "decode" in works else ():
        times = []
        for _ in range(args.repeats):
            cache = filled_cache(model, context, batch, kv_dtype)
            times += torch.inference_mode()(time_decode)(model, tokens(context + 1), cache)
            read = (read_in_step + head) * model.dtype.itemsize + cache.nbytes
            del cache
        yield "decode", context, times, read / bandwidth
    ids, flops = tokens(length), batch * (2 * length * body + attention_flops(model, length))
    if "prefill" in works:
        cache = ShardedCache(model, length, batch, kv_dtype)

        @torch.inference_mode()
        def prefill() -> None:
            cache.reset()
            model(ids, logits_to_keep=1, **{CACHE: cache})

        yield (
            "prefill",
            length,
            repeat(prefill, mesh, args.repeats),
            (flops + 2 * batch * head) / rate,
        )
    if "train" in works:
        model.train()

        def step() -> None:
            model.zero_grad()
            model(ids, labels=ids).loss.backward()

        yield (
            "train",
            length,
            repeat(step, mesh, args.repeats),
            3 * (flops + 2 * batch * length * head) / rate,
        )


def used_weights(model: PreTrainedModel, tokens: int) -> float:
    """Of this rank's layers. Tokens are taken to choose their experts at random."""
    total = 0.0
    for module in model.base_model.layers.modules():
        chosen = getattr(model.config, "num_experts_per_tok", 1)
        unused = (
            (1 - chosen / len(module.down_proj)) ** tokens if isinstance(module, Experts) else 0
        )
        total += (1 - unused) * sum(
            parameter.numel() for parameter in module.parameters(recurse=False)
        )
    return total


def attention_flops(model: PreTrainedModel, length: int) -> int:
    """Of one row on this rank, counting only the pairs that the mask leaves."""
    total = 0
    for attention in attentions_of(model):
        reach = min(length, attention.window or length)
        total += (
            4
            * len(attention.heads.q)
            * attention.head_dim
            * (reach * length - reach * (reach - 1) // 2)
        )
    return total


def _report(result: dict[str, Any]) -> str:
    rows = [["work", "tokens", "median ms", "quartiles", "floor ms", "ratio"]]
    for row in result["results"]:
        spread = "{:.2f}-{:.2f}".format(*row["quartiles_ms"])
        times = [f"{row['median_ms']:.2f}", spread, f"{row['floor_ms']:.2f}", f"{row['ratio']:.2f}"]
        rows.append([row["work"], row["tokens"], *times])
    ranks = (
        "tp={tp}" if result["communication"] else "one rank's share of {tp}, without communication"
    )
    return (
        f"{{device}}; {ranks}; {{dtype}}; batch {{batch}}\n".format(**result)
        + f"copy {result['copy_bytes_per_second'] / 1e9:.1f} GB/s and matmul "
        + f"{result['matmul_flops_per_second'] / 1e12:.3g} TFLOP/s a rank; train is forward and backward\n\n"
        + "\n\n".join(
            table(each) for each in (rows, _transports(result), _scaling(result)) if each[1:]
        )
    )


def _transports(result: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = [["all-reduce by", "bytes", "median µs", "GB/s"]]
    for row in result["transports"]:
        size, ms = row["bytes"], row["median_ms"]
        rows.append([row["transport"], size, f"{1e3 * ms:.1f}", f"{size / ms / 1e6:.2f}"])
    return rows


def _scaling(result: dict[str, Any]) -> list[list[object]]:
    """Speed-ups are over the fewest ranks that had room."""
    rows: list[list[object]] = [["scaling", "tokens", "tp", "median ms", "speed-up", "of linear"]]
    for work in dict.fromkeys((row["work"], row["tokens"]) for row in result["scaling"]):
        runs = [row for row in result["scaling"] if (row["work"], row["tokens"]) == work]
        for run in runs:
            gain, ranks = runs[0]["median_ms"] / run["median_ms"], run["tp"] / runs[0]["tp"]
            rows.append(
                [*work, run["tp"], f"{run['median_ms']:.2f}", f"{gain:.2f}x", f"{gain / ranks:.0%}"]
            )
    return rows
