"""What the guards cost: steps with and without them take turns, on two CPU ranks."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks
from tp_attention.hf.weights.loading import from_config
from tp_attention.launch.measuring.timing import timed
from tp_attention.launch.shapes import SHAPES
from tp_attention.tables import table

# All that a steady step runs of the guards.
_GUARDS = (
    "tp_attention.hf.running.forward._check_pass",
    "tp_attention.hf.running.forward.compare_inputs",
    "tp_attention.hf.modules.structure.Structure.__call__",
    "tp_attention.inference.sharded_cache.ShardedCache.refresh",
    "tp_attention.parallel.training.guards.steps._compare_ranks",
)
CONTEXT = 128
NEW_TOKENS = 128
TRAINED_TOKENS = 512


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    return on_cpu_ranks(2, 1, compare, parser.parse_args(argv).rounds)


def compare(mesh: tpa.Mesh, rounds: int) -> None:
    shape = SHAPES["smollm2-135m"] | {"num_attention_heads": 8, "num_key_value_heads": 4}
    model = from_config(transformers.LlamaConfig(**shape), mesh, torch.float32)
    model.generation_config.eos_token_id = None
    ids = torch.arange(TRAINED_TOKENS)[None]
    cache = tpa.ShardedCache(model, CONTEXT + NEW_TOKENS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def generate() -> None:
        model.generate(ids[:, :CONTEXT], max_new_tokens=NEW_TOKENS, past_key_values=cache)

    @torch.no_grad()
    def decode_by_hand() -> None:
        cache.crop(CONTEXT)
        model(ids[:, :1], past_key_values=cache)

    def train() -> None:
        model.train()(ids, labels=ids).loss.backward()
        tpa.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    rows = [
        ["work", "time with the guards over time without", "quartiles"],
        [f"generate, {NEW_TOKENS} tokens", *ratios(mesh, generate, rounds)],
        ["a decode step in a loop of your own", *ratios(mesh, decode_by_hand, 40 * rounds)],
        [f"a training step on {TRAINED_TOKENS} tokens", *ratios(mesh, train, rounds)],
    ]
    if mesh.rank == 0:
        print(table(rows))


def ratios(mesh: tpa.Mesh, work: Callable[[], None], rounds: int) -> list[str]:
    """Return the median and the quartiles of the time with the guards over that without."""
    work()
    found = []
    for _ in range(rounds):
        guarded = timed(work, mesh)
        with without_guards():
            found.append(guarded / timed(work, mesh))
    low, median, high = statistics.quantiles(found, n=4)
    return [f"{median:.3f}", f"{low:.3f} to {high:.3f}"]


@contextmanager
def without_guards() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _GUARDS:
            stack.enter_context(mock.patch(name, lambda *args, **kwargs: None))
        yield
