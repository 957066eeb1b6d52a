"""A decode step of 30 layers of width 64 on two CPU ranks: prepared, and through the modules.

The arithmetic is next to nothing, as it is for a GPU with a small shard. So this times the host.
"""

import argparse
import time
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers

import tp_attention as tpa
from benchmarks.common import check, on_cpu_ranks
from benchmarks.contest import in_turns
from tp_attention.inference.steps.prepared import PreparedStep
from tp_attention.launch.measuring.timing import DECODE_STEPS, time_decode
from tp_attention.tables import table

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 30,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "eos_token_id": None,
}
CONTEXT = 128
ENGINE_STEPS = 64
PREPARED = "prepared"
MODULES = "modules"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=9)
    return on_cpu_ranks(2, 1, compare, parser.parse_args(argv))


def compare(mesh: tpa.Mesh, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).eval()
    model = tpa.parallelize(model, mesh)
    rows = [["step, ms", "batch", PREPARED, MODULES, "ratio"]]
    for batch in args.batches:
        ids = torch.randint(SHAPE["vocab_size"], (batch, CONTEXT))
        check("the prepared step", *(by(way, logprobs, model, ids) for way in (PREPARED, MODULES)))
        for name, timer in [("model.generate", through_generate), ("Engine", through_engine)]:
            timers = {(way, ""): partial(by, way, timer, model, ids) for way in (PREPARED, MODULES)}
            times = in_turns(mesh, timers, args.rounds)
            cells = [f"{1e3 * times[way]:.2f}" for way in (PREPARED, MODULES)]
            rows.append([name, str(batch), *cells, f"{times[PREPARED] / times[MODULES]:.2f}x"])
    if mesh.rank == 0:
        print(table(rows))


def by(way: str, work: Any, *args: Any) -> Any:
    without_preparing = mock.patch.object(PreparedStep, "logits", lambda *_: None)
    with without_preparing if way == MODULES else nullcontext():
        return work(*args)


def logprobs(model: Any, ids: torch.Tensor) -> torch.Tensor:
    completions = _engine_for(model, ids).generate(ids.tolist(), 4)
    return torch.tensor([completion.logprobs for completion in completions])


def through_generate(model: Any, ids: torch.Tensor) -> list[float]:
    return time_decode(model, ids, tpa.ShardedCache(model, CONTEXT + 2 * DECODE_STEPS, len(ids)))


def through_engine(model: Any, ids: torch.Tensor) -> list[float]:
    """A step's time is what a longer answer adds."""
    seconds = []
    for tokens in (2, 2 + ENGINE_STEPS):
        engine = _engine_for(model, ids)
        start = time.perf_counter()
        engine.generate(ids.tolist(), tokens)
        seconds.append(time.perf_counter() - start)
    return [(seconds[1] - seconds[0]) / ENGINE_STEPS]


def _engine_for(model: Any, ids: torch.Tensor) -> tpa.Engine:
    return tpa.Engine(model, 2 * len(ids) * (CONTEXT + ENGINE_STEPS))
