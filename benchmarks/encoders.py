"""BERT and T5, forward and backward: two one-thread ranks take turns with one thread."""

import argparse
import statistics

import torch
from torch import Tensor, nn

import tp_attention as tpa
from benchmarks.common import check, on_cpu_ranks
from tp_attention.launch.measuring.timing import timed
from tp_attention.tables import table

MODELS = ("google-bert/bert-base-uncased", "google-t5/t5-small")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    return on_cpu_ranks(2, 1, compare, parser.parse_args(argv))


def compare(mesh: tpa.Mesh, args: argparse.Namespace) -> None:
    lines = [["model", "one thread", "two ranks", "ratio", "range"]]
    for name in MODELS:
        lines.append([name, *measure(mesh, name, args)])
    if mesh.rank == 0:
        print(table(lines))


def measure(mesh: tpa.Mesh, name: str, args: argparse.Namespace) -> list[str]:
    """Time steps in training mode, with dropout and the model's own loss."""
    sharded = tpa.from_pretrained(name, mesh, torch.float32)
    whole = type(sharded).from_pretrained(name, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1000, 30000, (args.rows, args.tokens), generator=generator)
    with torch.no_grad():
        check(name, sharded(ids, labels=ids).logits, whole(ids, labels=ids).logits)

    def on_one_thread() -> None:
        if mesh.rank == 0:
            with torch.random.fork_rng([]):  # the ranks must go on drawing alike
                step(whole, ids)

    pairs = []
    for _ in range(1 + args.rounds):
        pairs.append((timed(on_one_thread, mesh), timed(lambda: step(sharded, ids), mesh)))
    pairs = pairs[1:]  # the first warms up
    ratios = [ours / theirs for theirs, ours in pairs]
    seconds = [f"{statistics.median(times):.2f} s" for times in zip(*pairs, strict=True)]
    return [*seconds, f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]


def step(model: nn.Module, ids: Tensor) -> None:
    model.train()(ids, labels=ids).loss.backward()
    model.zero_grad()
