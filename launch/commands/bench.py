"""`tp-attention bench`: time decode, prefill and a training step on random weights.

Each time stands beside its floor, which is what this machine's bandwidth or matmul rate allows.
"""

import gc
import json
import os
import platform
from argparse import Namespace
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from ...hf.architectures.plans import layers_of
from ...hf.compat import CACHE
from ...hf.modules.hosted.experts import Experts
from ...hf.weights.loading import from_config
from ...inference.sharded_cache import ShardedCache, attentions_of
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.model_state import mesh_of
from ..measuring.report import report
from ..measuring.timing import copy_bandwidth, filled_cache, matmul_rate, repeat, time_decode
from ..measuring.transports import time_transports
from ..models import dtype_name, dtypes, model_or_shape
from ..planning.footprint import Footprint
from ..ranks import choose_layout, host_memory, run_on_ranks

DEFAULT_SHAPE = {"cpu": "smollm2-135m", "cuda": "llama-3-8b"}
DEFAULT_DTYPE = {"cpu": torch.float32, "cuda": torch.bfloat16}
DEFAULT_TOKENS = {"cpu": 512, "cuda": 4096}
# "scaling" repeats these on fewer ranks. The activations of training might not fit there.
SCALED = {"decode", "prefill"}
NEEDS_A_MODEL = SCALED | {"train"}

Row = dict[str, Any]  # of the result, as JSON


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout)
    if args.shard_of and layout.size > 1:
        raise ValueError("--shard-of times one rank alone; leave out --tp")
    tp = args.shard_of or layout.tp
    config = model_or_shape(args, tp, DEFAULT_SHAPE[layout.device])

    args.context = args.context or [DEFAULT_TOKENS[layout.device]]
    args.tokens = args.tokens or DEFAULT_TOKENS[layout.device]
    if "scaling" in args.work and SCALED.isdisjoint(args.work):
        args.work = [*args.work, *SCALED]
    if NEEDS_A_MODEL.intersection(args.work):
        dtype, kv_dtype = dtypes(args, DEFAULT_DTYPE[layout.device])
        footprint = Footprint(config, tp, dtype, kv_dtype, batch=args.batch)
        footprint.check_fits(layout, _longest_row(args), "a smaller job")
    return run_on_ranks(layout, bench, args, config)


def bench(mesh: Mesh, args: Namespace, config: PretrainedConfig) -> None:
    """Measure, and print the result on the first rank. Every rank must call it."""
    has_peers = mesh.tp_size > 1
    if args.shard_of:
        mesh = Mesh(args.shard_of, device=mesh.device)  # its collectives do nothing
    timer = _ModelTimer(mesh, args, config)

    rows = []
    if NEEDS_A_MODEL.intersection(args.work):
        rows = timer.measure(mesh, args.work)
    transports = []
    if has_peers and "transports" in args.work:
        sizes = [args.batch * tokens * config.hidden_size for tokens in (1, args.tokens)]
        transports = list(time_transports(mesh, sizes, timer.dtype, args.repeats))
    scaling = []
    if has_peers and "scaling" in args.work:
        scaling = timer.measure_on_fewer_ranks(mesh)
        scaling += [{"tp": mesh.tp_size, **row} for row in rows if row["work"] in SCALED]

    result = {
        "device": _describe_device(mesh.device),
        "tp": mesh.tp_size,
        "communication": not args.shard_of,
        "dtype": dtype_name(timer.dtype),
        "batch": args.batch,
        "copy_bytes_per_second": timer.bandwidth,
        "matmul_flops_per_second": timer.matmul_rate,
        "results": rows,
        "transports": transports,
        "scaling": scaling,
    }
    if mesh.rank == 0:
        print(json.dumps(result) if args.json else report(result))


class _ModelTimer:
    """Times a model with random weights. Every rank must make it and call its methods."""

    def __init__(self, mesh: Mesh, args: Namespace, config: PretrainedConfig) -> None:
        self._args = args
        self._config = config
        self.dtype, self._kv_dtype = dtypes(args, DEFAULT_DTYPE[mesh.device.type])
        self.bandwidth = copy_bandwidth(mesh)
        self.matmul_rate = matmul_rate(mesh, self.dtype)

    def measure(self, mesh: Mesh, works: Collection[str]) -> list[Row]:
        """Build the model on this mesh, and time each of these kinds of work."""
        gc.collect()  # frees the last model
        torch.manual_seed(0)
        model = from_config(self._config, mesh, self.dtype)
        rows = []
        if "decode" in works:
            rows += [self._decode(model, context) for context in self._args.context]
        ids = self._random_ids(model, self._args.tokens)
        if "prefill" in works:
            rows.append(self._prefill(model, ids))
        if "train" in works:
            rows.append(self._train(model, ids))
        return rows

    def measure_on_fewer_ranks(self, mesh: Mesh) -> list[Row]:
        """Repeat decode and prefill at each smaller TP size that divides the mesh and has room."""
        args = self._args
        rows = []
        for tp in range(1, mesh.tp_size):
            if mesh.tp_size % tp:
                continue
            footprint = Footprint(self._config, tp, self.dtype, self._kv_dtype, batch=args.batch)
            if _has_room(mesh, footprint, _longest_row(args)):
                measured = self.measure(_as_replicas(mesh, tp), SCALED.intersection(args.work))
                rows += [{"tp": tp, **row} for row in measured]
        return rows

    def _decode(self, model: PreTrainedModel, context: int) -> Row:
        """A step's floor is the time to read the weights and the cache once."""
        batch = self._args.batch
        seconds = []
        for _ in range(self._args.repeats):
            cache = filled_cache(model, context, batch, self._kv_dtype)
            ids = self._random_ids(model, context + 1)
            with torch.inference_mode():
                seconds += time_decode(model, ids, cache)
            cache_bytes = cache.nbytes
            del cache  # before the next is made
        weights = used_weights(model, batch) + model.lm_head.weight.numel()
        floor = (weights * model.dtype.itemsize + cache_bytes) / self.bandwidth
        return {"work": "decode", "tokens": context} | _summarize(model, seconds, floor)

    def _prefill(self, model: PreTrainedModel, ids: Tensor) -> Row:
        batch, length = ids.shape
        cache = ShardedCache(model, length, batch, self._kv_dtype)

        @torch.inference_mode()
        def prefill() -> None:
            cache.reset()
            model(ids, logits_to_keep=1, **{CACHE: cache})

        seconds = repeat(prefill, mesh_of(model), self._args.repeats)
        floor = batch * _forward_flops(model, length, logits=1) / self.matmul_rate
        return {"work": "prefill", "tokens": length} | _summarize(model, seconds, floor)

    def _train(self, model: PreTrainedModel, ids: Tensor) -> Row:
        batch, length = ids.shape
        model.train()

        def step() -> None:
            model.zero_grad()
            model(ids, labels=ids).loss.backward()

        seconds = repeat(step, mesh_of(model), self._args.repeats)
        # Backward costs twice as much as forward.
        floor = 3 * batch * _forward_flops(model, length, logits=length) / self.matmul_rate
        return {"work": "train", "tokens": length} | _summarize(model, seconds, floor)

    def _random_ids(self, model: PreTrainedModel, length: int) -> Tensor:
        shape = (self._args.batch, length)
        return torch.randint(model.config.vocab_size, shape, device=mesh_of(model).device)


def _summarize(model: PreTrainedModel, seconds: list[float], floor: float) -> Row:
    """Compare this rank's times with the floor of the fullest rank, which sets the pace."""
    floor_ms = 1e3 * max(mesh_of(model).world.gather_objects(floor))
    low, median, high = (1e3 * np.quantile(seconds, [0.25, 0.5, 0.75])).tolist()
    return {
        "median_ms": median,
        "quartiles_ms": [low, high],
        "floor_ms": floor_ms,
        "ratio": median / floor_ms,
    }


def _describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s) a rank"
    return torch.cuda.get_device_name()


def _longest_row(args: Namespace) -> int:
    tokens_by_work = {"decode": max(args.context), "prefill": args.tokens, "train": args.tokens}
    return max(tokens_by_work.get(work, 1) for work in args.work)


def _has_room(mesh: Mesh, footprint: Footprint, tokens: int) -> bool:
    """Return whether the weights and the cache leave half of every rank's memory free."""
    if mesh.device.type == "cuda":
        memory = torch.cuda.get_device_properties(mesh.device).total_memory
    else:
        memory = host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", mesh.size))
    needed = footprint.weights[0] + footprint.cache(0, tokens)
    return all(mesh.world.gather_objects(needed < memory / 2))


def _as_replicas(mesh: Mesh, tp: int) -> Mesh:
    """Arrange the same ranks in smaller TP groups, which all work at once."""
    replicas = Mesh(
        tp, mesh.size // tp, mesh.rank, device=mesh.device, store=mesh.store, timeout=mesh.timeout
    )
    replicas.graphs = mesh.graphs
    return replicas


def _forward_flops(model: PreTrainedModel, length: int, logits: int) -> float:
    """Count this rank's FLOPs for one row of `length` tokens, of which `logits` reach the head."""
    in_layers = 2 * length * used_weights(model, 1) + attention_flops(model, length)
    return in_layers + 2 * logits * model.lm_head.weight.numel()


def used_weights(model: PreTrainedModel, tokens: int) -> float:
    """Return how many weights of this rank's layers so many tokens read, on average.

    Tokens are taken to choose their experts at random.
    """
    experts_per_token = getattr(model.config, "num_experts_per_tok", 1)
    total = 0.0
    for module in layers_of(model).modules():
        count: float = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        if isinstance(module, Experts):
            chance_unused = (1 - experts_per_token / len(module.down_proj)) ** tokens
            count *= 1 - chance_unused
        total += count
    return total


def attention_flops(model: PreTrainedModel, length: int) -> int:
    """Count this rank's FLOPs in attention for one row, over the pairs that the mask leaves."""
    total = 0
    for attention in attentions_of(model):
        reach = min(length, attention.window or length)
        pairs = reach * length - reach * (reach - 1) // 2
        total += 4 * len(attention.heads.q) * attention.head_dim * pairs
    return total
