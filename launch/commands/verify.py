"""`tp-attention verify`: compare a sharded model with transformers' own, and report which fast routes it takes."""

import copy
import json
import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, PretrainedConfig, PreTrainedModel

from ...hf.parallelize import parallelize
from ...hf.weights.hub import fetch_with_weights
from ...hf.weights.loading import from_pretrained, read_weights
from ...hf.weights.published import as_in_memory
from ...kernels import verdicts
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.shards import Sliceable
from ..models import checked_config, default_dtype, dtypes, fetch_weights
from ..ranks import choose_layout, run_on_ranks
from ..table import table
from ..verifying import exact
from ..verifying.rounded import WorkResult, judge
from ..verifying.routes import RouteResult, gather_routes
from ..verifying.works import Works

MISMATCH = 3  # the exit status


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout, args.cp)
    config = checked_config(args.model, layout.tp) if args.model else _small_config(layout.tp)
    if args.model:
        fetch_weights(args.model)
    dtype, stored = dtypes(args, default_dtype(config, layout.device))
    return run_on_ranks(layout, verify, args.model, dtype, stored, args.json)


def verify(
    mesh: Mesh, name: str | None, dtype: torch.dtype, stored: torch.dtype, as_json: bool
) -> int:
    """A route that is dropped is no mismatch, since its twin gives the right numbers."""
    model, weights = _model_and_weights(name, mesh, torch.float32)
    exactness = exact.compare_exactly(model, weights, mesh)
    if dtype != torch.float32:
        del model  # first, to free its memory
        model, weights = _model_and_weights(name, mesh, dtype)
    works = Works(model, stored)
    results = judge(works.run(), model, weights, mesh)
    routes = gather_routes(mesh, works.why_no_graph)
    ok = exactness.ok and all(result.ok for result in results)

    machine = verdicts.machine(mesh.device) | {"transformers": transformers.__version__}
    dtype_name = str(dtype).removeprefix("torch.")
    if mesh.rank == 0 and as_json:
        report = asdict(exactness) | {
            "ok": ok,
            "dtype": dtype_name,
            "works": [asdict(result) | {"ok": result.ok} for result in results],
            "routes": [asdict(route) for route in routes],
            "machine": machine,
        }
        print(json.dumps(_finite(report)))
    elif mesh.rank == 0:
        print(", ".join(f"{key} {value}" for key, value in machine.items() if value), end="\n\n")
        print(_route_table(routes, mesh.size), end="\n\n")
        print(_exact_table(exactness), end="\n\n")
        print(_work_table(results, dtype_name), end="\n\n")
        layout = (
            f"tp={mesh.tp_size}, cp={mesh.cp_size}" if mesh.cp_size > 1 else f"tp={mesh.tp_size}"
        )
        print(f"{'OK' if ok else 'MISMATCH'} at {layout} on {mesh.device.type}")
    return 0 if ok else MISMATCH


def _small_config(tp: int) -> PretrainedConfig:
    heads = 3 * max(3, -(-tp // 3))  # with 3 KV heads, most sizes split unevenly or share one
    return LlamaConfig(
        hidden_size=16 * heads,
        head_dim=64,
        intermediate_size=331,
        num_hidden_layers=2,
        vocab_size=1009,
        num_attention_heads=heads,
        num_key_value_heads=3,
        initializer_range=0.1,
    )


def _model_and_weights(
    name: str | None, mesh: Mesh, dtype: torch.dtype
) -> tuple[PreTrainedModel, Mapping[str, Sliceable]]:
    if name:
        model = from_pretrained(name, mesh, dtype, model_class=AutoModelForCausalLM)
        stored, prefix = (
            as_in_memory(read_weights(fetch_with_weights(name)), model),
            f"{model.base_model_prefix}.",
        )
        return model, {
            start + key: tensor for key, tensor in stored.items() for start in ("", prefix)
        }
    torch.manual_seed(0)
    whole = (
        AutoModelForCausalLM.from_config(_small_config(mesh.tp_size), dtype=dtype)
        .to(mesh.device)
        .eval()
    )
    return parallelize(copy.deepcopy(whole), mesh), whole.state_dict()


def _route_table(routes: Sequence[RouteResult], ranks: int) -> str:
    rows = [
        [
            route.route,
            route.call,
            "all" if len(route.ranks) == ranks else ",".join(map(str, route.ranks)),
            "" if route.error is None else f"{route.error:.1e}",
            "" if route.speedup is None else f"{route.speedup:.2f}×",
            "used" if route.used else f"dropped: {route.why}",
        ]
        for route in routes
    ]
    return table([["route", "kind of call", "ranks", "error", "speed", "verdict"], *rows])


def _exact_table(found: exact.Exactness) -> str:
    limit = f"{exact.TOLERANCE:.1e} of the largest value"
    return table(
        [
            ["float32", "error", "limit"],
            ["logits", f"{found.logit_error:.1e}", limit],
            ["gradients", f"{found.gradient_error:.1e}", limit],
            ["greedy tokens", found.differing_tokens, f"0 of {exact.ROWS * exact.NEW_TOKENS}"],
        ]
    )


def _work_table(results: Sequence[WorkResult], dtype: str) -> str:
    rows = [[f"log-probabilities in {dtype}", "error", "limit"]]
    for result in results:
        limit = "none: the cache rounds" if result.limit is None else f"{result.limit:.1e}"
        rows.append([result.work, f"{result.error:.1e}", result.refusal or limit])
    return table(rows)


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
