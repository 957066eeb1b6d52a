"""A small Qwen3-MoE on two CPU ranks, against transformers' tensor and expert parallelism."""

import argparse
import tempfile
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.distributed import DistributedConfig

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks
from benchmarks.contest import ALONE, OURS, THEIR_TP, beside_ours, decode, prefill, race, train
from tp_attention.tables import table

THEIR_EP = "transformers EP"
SHAPE = {
    "hidden_size": 576,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 72,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "vocab_size": 49152,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SHAPE)).save_pretrained(folder)
        return on_cpu_ranks(2, 1, compare, folder, parser.parse_args(argv))


def compare(mesh: tpa.Mesh, folder: str, args: argparse.Namespace) -> None:
    load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.float32)
    models = {
        ALONE: load(),
        OURS: tpa.from_pretrained(folder, mesh, torch.float32),
        THEIR_TP: load(distributed_config=DistributedConfig(tp_size=2)),
        THEIR_EP: load(distributed_config=DistributedConfig(tp_size=2, ep_size=2)),
    }
    ids = torch.randint(SHAPE["vocab_size"], (1, args.tokens))
    results = {
        "decode": decode(mesh, models, args.tokens, args.rounds),
        "prefill": race(mesh, models, partial(prefill, ids), args.rounds),
        "training": race(mesh, models, partial(train, ids), args.rounds),
    }
    rows = [["ms", *models]]
    for work, times in results.items():
        rows.append([work, *(beside_ours(times, name) for name in models)])
    if mesh.rank == 0:
        print(table(rows))
