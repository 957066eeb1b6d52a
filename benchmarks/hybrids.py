"""A Qwen3.5 of SmolLM2's width on CPU ranks: its speed, its state, and what training saves."""

import argparse
import copy
import tempfile
from functools import partial
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks
from benchmarks.contest import ALONE, OURS, THEIR_TP, beside_ours, in_turns, prefill, race, train
from benchmarks.long_rows import say
from benchmarks.training_memory import saved_bytes
from tp_attention.launch.measuring.timing import DECODE_STEPS, time_decode
from tp_attention.launch.shapes import SHAPES
from tp_attention.tables import table

PARTS = ("speed", "state", "saved")
# transformers' TP needs heads that two ranks divide. Three layers in four are delta nets.
SHAPE = SHAPES["smollm2-135m"] | {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        whole_model(args.layers).save_pretrained(folder)
        jobs = {
            "speed": partial(on_cpu_ranks, 2, 1, speed, folder, args),
            "state": partial(on_cpu_ranks, 2, 1, state, folder),
            "saved": partial(on_cpu_ranks, 1, 1, saved, 4 * args.tokens, cp=4),
        }
        return max(jobs[part]() for part in args.only)


def whole_model(layers: int) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", **SHAPE | {"num_hidden_layers": layers}
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def speed(mesh: tpa.Mesh, folder: str, args: argparse.Namespace) -> None:
    load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.float32)
    models = {
        ALONE: load(),
        OURS: tpa.from_pretrained(folder, mesh, torch.float32),
        THEIR_TP: load(distributed_config=transformers.distributed.DistributedConfig(tp_size=2)),
    }
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(SHAPE["vocab_size"], (1, args.tokens), generator=generator)
    steps = {(name, ""): partial(decode, name, model, ids) for name, model in models.items()}
    results = {
        f"prefill of {args.tokens}": race(mesh, models, partial(prefill, ids), args.rounds),
        f"decode at {args.tokens}": in_turns(mesh, steps, args.rounds),
        f"training on {args.tokens}": race(mesh, models, partial(train, ids), args.rounds),
    }
    rows = [["work", *(f"{name} ms" for name in (OURS, ALONE, THEIR_TP))]]
    for work, times in results.items():
        peers = [beside_ours(times, peer) for peer in (ALONE, THEIR_TP)]
        rows.append([work, f"{times[OURS] * 1e3:.1f}", *peers])
    say(mesh, table(rows))


def decode(name: str, model: Any, ids: torch.Tensor) -> list[float]:
    if name == OURS:
        cache = tpa.ShardedCache(model, ids.shape[1] + 2 * DECODE_STEPS)
    else:
        cache = DynamicCache(config=model.config)
    # transformers' parallelism uses DTensors, which do not run in inference mode.
    with torch.inference_mode(name != THEIR_TP):
        return time_decode(model, ids, cache)


def state(mesh: tpa.Mesh, folder: str) -> None:
    def state_bytes(on: tpa.Mesh) -> int:
        cache = tpa.ShardedCache(tpa.from_pretrained(folder, on), 1)
        return sum(tensor.nbytes for layer in cache.store.states for tensor in layer.state)

    fullest = max(mesh.world.gather_objects(state_bytes(mesh)))
    whole = state_bytes(tpa.Mesh())
    say(mesh, f"a rank's state at tp 2: {fullest / whole:.1%} of one device's {whole / 1e6:.1f} MB")


def saved(mesh: tpa.Mesh, tokens: int) -> None:
    whole = whole_model(layers=4).train()
    whole.config.use_cache = False
    ids = torch.randint(SHAPE["vocab_size"], (1, tokens))
    sharded = tpa.parallelize(copy.deepcopy(whole), mesh)
    fullest = max(mesh.world.gather_objects(saved_bytes(sharded, ids)))
    if mesh.rank == 0:
        alone = saved_bytes(tpa.parallelize(whole, tpa.Mesh()), ids)
        say(mesh, f"saved at cp 4: {fullest / alone:.1%} of one rank's")
