"""`tp-attention bench`: decode, prefill and a training step on random weights, against the hardware's floor."""

import json
import platform
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel

from ..hf.compat import CACHE
from ..hf.hosted.experts import Experts
from ..hf.loading import from_config
from ..inference.sharded_cache import ShardedCache, attentions_of
from ..parallel.mesh import Mesh
from ..parallel.model_state import mesh_of
from .footprint import Footprint
from .models import dtypes, model_or_shape
from .ranks import choose_layout, run_on_ranks
from .table import table
from .timing import copy_bandwidth, filled_cache, matmul_rate, repeat, time_decode


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout)
    if args.shard_of and layout.size > 1:
        raise ValueError("--shard-of times one rank alone; leave out --tp")
    config = model_or_shape(
        args, args.shard_of or layout.tp, "smollm2-135m" if layout.device == "cpu" else "llama-3-8b"
    )
    dtype, kv_dtype = dtypes(args, torch.float32 if layout.device == "cpu" else torch.bfloat16)
    tokens = max([*(args.context or [1] if "decode" in args.work else [1]), args.tokens or 1])
    Footprint(config, args.shard_of or layout.tp, dtype, kv_dtype, args.batch).check_fits(
        layout, tokens, "a smaller job"
    )
    return run_on_ranks(layout, bench, args, config)


def bench(mesh: Mesh, args: Namespace, config: PretrainedConfig) -> None:
    on_cpu = mesh.device.type == "cpu"
    if args.shard_of:
        mesh = Mesh(args.shard_of, device=mesh.device)
    dtype, kv_dtype = dtypes(args, torch.float32 if on_cpu else torch.bfloat16)
    bandwidth, rate = copy_bandwidth(mesh), matmul_rate(mesh, dtype)
    torch.manual_seed(0)
    model = from_config(config, mesh, dtype)
    rows = []
    for work, tokens, times, floor in _measure(model, args, kv_dtype, bandwidth, rate):
        floor = max(mesh.world.gather_objects(floor))  # the fullest rank sets the pace
        low, median, high = (1e3 * np.quantile(times, [0.25, 0.5, 0.75])).tolist()
        timings = {"median_ms": median, "quartiles_ms": [low, high], "floor_ms": 1e3 * floor}
        rows.append({"work": work, "tokens": tokens, **timings, "ratio": median / (1e3 * floor)})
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
    }
    if mesh.rank == 0:
        print(json.dumps(result) if args.json else _report(result))


def _measure(
    model: PreTrainedModel, args: Namespace, kv_dtype: torch.dtype, bandwidth: float, rate: float
) -> Iterator[tuple[str, int, list[float], float]]:
    """For each kind of work: its name, its tokens, the seconds of each run, and this rank's floor."""
    mesh, batch = mesh_of(model), args.batch
    default = 512 if mesh.device.type == "cpu" else 4096
    length = args.tokens or default
    body, read_in_step = used_weights(model, 1), used_weights(model, batch)
    head = model.lm_head.weight.numel()

    def tokens(count: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (batch, count), device=mesh.device)

    for context in (args.context or [default]) if "decode" in args.work else ():
        times = []
        for _ in range(args.repeats):
            cache = filled_cache(model, context, batch, kv_dtype)
            times += torch.inference_mode()(time_decode)(model, tokens(context + 1), cache)
            read = (read_in_step + head) * model.dtype.itemsize + cache.nbytes
            del cache
        yield "decode", context, times, read / bandwidth
    ids, flops = tokens(length), batch * (2 * length * body + attention_flops(model, length))
    if "prefill" in args.work:
        cache = ShardedCache(model, length, batch, kv_dtype)

        @torch.inference_mode()
        def prefill() -> None:
            cache.reset()
            model(ids, logits_to_keep=1, **{CACHE: cache})

        yield "prefill", length, repeat(prefill, mesh, args.repeats), (flops + 2 * batch * head) / rate
    if "train" in args.work:
        model.train()

        def step() -> None:
            model.zero_grad()
            model(ids, labels=ids).loss.backward()

        yield "train", length, repeat(step, mesh, args.repeats), 3 * (flops + 2 * batch * length * head) / rate


def used_weights(model: PreTrainedModel, tokens: int) -> float:
    """Of this rank's layers. Tokens are taken to choose their experts at random."""
    total = 0.0
    for module in model.base_model.layers.modules():
        chosen = getattr(model.config, "num_experts_per_tok", 1)
        unused = (1 - chosen / len(module.down_proj)) ** tokens if isinstance(module, Experts) else 0
        total += (1 - unused) * sum(parameter.numel() for parameter in module.parameters(recurse=False))
    return total


def attention_flops(model: PreTrainedModel, length: int) -> int:
    """Of one row on this rank, counting only the pairs that the mask leaves."""
    total = 0
    for attention in attentions_of(model):
        reach = min(length, attention.window or length)
        total += 4 * len(attention.heads.q) * attention.head_dim * (reach * length - reach * (reach - 1) // 2)
    return total


def _report(result: dict[str, Any]) -> str:
    rows = [["work", "tokens", "median ms", "quartiles", "floor ms", "ratio"]]
    for row in result["results"]:
        spread = "{:.2f}-{:.2f}".format(*row["quartiles_ms"])
        times = [f"{row['median_ms']:.2f}", spread, f"{row['floor_ms']:.2f}", f"{row['ratio']:.2f}"]
        rows.append([row["work"], row["tokens"], *times])
    ranks = "tp={tp}" if result["communication"] else "one rank's share of {tp}, without communication"
    return (
        f"{{device}}; {ranks}; {{dtype}}; batch {{batch}}\n".format(**result)
        + f"copy {result['copy_bytes_per_second'] / 1e9:.1f} GB/s and matmul "
        + f"{result['matmul_flops_per_second'] / 1e12:.3g} TFLOP/s a rank; train is forward and backward\n\n"
        + table(rows)
    )
