"""Two CPU ranks against llama.cpp, `torch.compile`, and the tensor parallelism of two libraries.

All contenders have the same two cores and weights, and take turns in every round.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

import tp_attention as tpa
from benchmarks import llama_cpp
from benchmarks.common import on_cpu_ranks
from benchmarks.contest import (
    ALONE,
    COMPILED,
    LLAMA_CPP,
    OURS,
    THEIR_TP,
    TOLERANCES,
    beside_ours,
    decode,
    prefill,
    race,
    train,
)
from tp_attention.launch.shapes import SHAPES
from tp_attention.tables import table

AUTO_TP = "DeepSpeed AutoTP"
PEERS = {"llama": LLAMA_CPP, "compile": COMPILED, "tp": THEIR_TP, "autotp": AUTO_TP}
_LONGEST_TO_REPEAT = 2048  # llama.cpp must compute its context, which beyond this takes minutes


def main(argv: list[str]) -> int:
    has_bfloat16 = "bf16" in Path("/proc/cpuinfo").read_text()
    dtypes = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="*", default=[128, 2048, 8192])
    parser.add_argument("--tokens", type=int, default=512, help="for prefill and training")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--heads", type=int, nargs=2, default=[8, 4], metavar=("QUERY", "KV"))
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=dtypes)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chart", help="write the first dtype's decode times to this image")
    args = parser.parse_args(argv)
    args.peers = _peers_that_run([PEERS[key] for key in args.peers], kv_heads=args.heads[1])

    shape = SHAPES["smollm2-135m"] | {"num_hidden_layers": args.layers}
    shape["num_attention_heads"], shape["num_key_value_heads"] = args.heads
    os.environ["LOCAL_SIZE"] = "2"  # AutoTP's shared-memory all-reduce needs it
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape)).save_pretrained(folder)
        for dtype in args.dtypes:
            status = on_cpu_ranks(2, 1, compare, folder, getattr(torch, dtype), args)
            if status:
                return status
            results = json.loads(Path(folder, "results.json").read_text())
            print(_as_table(results, dtype, [*args.peers, ALONE]), flush=True)
            if args.chart and dtype == args.dtypes[0]:
                draw(results, args.contexts, args.chart)
    return 0


def _peers_that_run(peers: list[str], kv_heads: int) -> list[str]:
    obstacles = {}
    if not llama_cpp.is_installed():
        obstacles[LLAMA_CPP] = "it needs llama-bench and llama-debug on the PATH, and gguf"
    if kv_heads % 2:
        obstacles |= dict.fromkeys([THEIR_TP, AUTO_TP], "it is timed only on an even split")
    for name in obstacles.keys() & peers:
        print(f"{name} is skipped: {obstacles[name]}")
    return [name for name in peers if name not in obstacles]


def _as_table(results: dict[str, dict[str, float]], dtype: str, peers: list[str]) -> str:
    rows = [[f"{dtype}, ms", OURS, *peers]]
    for work, times in results.items():
        rows.append([work, f"{times[OURS] * 1e3:.1f}", *(beside_ours(times, x) for x in peers)])
    return table(rows)


def compare(mesh: tpa.Mesh, folder: str, dtype: torch.dtype, args: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):
        models = {
            name: _load(name, folder, mesh, dtype)
            for name in (ALONE, OURS, *args.peers)
            if name != LLAMA_CPP
        }
        llama = None
        if LLAMA_CPP in args.peers and mesh.rank == 0:
            llama = llama_cpp.LlamaCpp(models[ALONE], Path(folder), TOLERANCES[dtype])

        def with_llama(timer: Any) -> dict:
            return {(LLAMA_CPP, ""): partial(timer, llama)} if LLAMA_CPP in args.peers else {}

        results = {}
        for context in args.contexts:
            timer = partial(llama_cpp.LlamaCpp.time_decode, context=context)
            if context > _LONGEST_TO_REPEAT:
                timer = cache(partial(timer, repeats=args.rounds))
            results[f"decode at {context}"] = decode(
                mesh, models, context, args.rounds, with_llama(timer)
            )
        ids = torch.randint(models[ALONE].config.vocab_size, (1, args.tokens))
        timer = partial(llama_cpp.LlamaCpp.time_prefill, tokens=args.tokens)
        results[f"prefill of {args.tokens}"] = race(
            mesh, models, partial(prefill, ids), args.rounds, with_llama(timer)
        )

        models.pop(COMPILED, None)
        if AUTO_TP in models:
            models[AUTO_TP] = _auto_tp_for_training(_load(ALONE, folder, mesh, dtype))
        results[f"training on {args.tokens}"] = race(mesh, models, partial(train, ids), args.rounds)
    if mesh.rank == 0:
        Path(folder, "results.json").write_text(json.dumps(results))


def _load(name: str, folder: str, mesh: tpa.Mesh, dtype: torch.dtype) -> Any:
    if name == OURS:
        return tpa.from_pretrained(folder, mesh, dtype)
    options = {}
    if name == THEIR_TP:
        options["distributed_config"] = transformers.distributed.DistributedConfig(tp_size=2)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    if name == COMPILED:
        model.forward = torch.compile(model.forward, dynamic=False)
    if name == AUTO_TP:
        import deepspeed

        return deepspeed.init_inference(model, tensor_parallel={"tp_size": 2}, dtype=dtype).module
    return model


def _auto_tp_for_training(model: Any) -> Any:
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "tensor_parallel": {"autotp_size": 2}}
    config["bf16"] = {"enabled": model.dtype == torch.bfloat16}
    return deepspeed.initialize(model=model, config=config)[0].module


def draw(results: dict[str, dict[str, float]], contexts: list[int], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in results[f"decode at {contexts[0]}"]:
        ms = [1e3 * results[f"decode at {context}"][name] for context in contexts]
        axes.plot(contexts, ms, "o-", label=name)
    axes.set(
        xlabel="tokens of context", ylabel="ms per token", ylim=0, title="Decode on two CPU ranks"
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
