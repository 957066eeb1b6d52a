"""SmolLM2-135M on a long real text: its greedy tokens on 4 and 6 ranks, and its perplexity with an fp8 cache."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="default: the chapter on special methods that Python ships with"
    )
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument(
        "--chunk", type=int, default=16, help="for perplexity; tokens see their own chunk unrounded"
    )
    args = parser.parse_args(argv)
    text = args.text.read_text("utf-8-sig") if args.text else topics["specialnames"]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt")["input_ids"][
        :, : args.tokens
    ]
    expected = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).generate(
        ids, max_new_tokens=NEW_TOKENS
    )
    statuses = [on_cpu_ranks(tp, 1, continuation, ids.tolist(), expected.tolist()) for tp in (4, 6)]
    return max(*statuses, on_cpu_ranks(2, 1, perplexity, ids.tolist(), args.chunk))


def continuation(mesh: tpa.Mesh, ids: list[list[int]], expected: list[list[int]]) -> int:
    model = tpa.from_pretrained(MODEL, mesh, torch.float32)
    cache = tpa.ShardedCache(model, len(ids[0]) + NEW_TOKENS)
    same = (
        model.generate(torch.tensor(ids), past_key_values=cache, max_new_tokens=NEW_TOKENS).tolist()
        == expected
    )
    if mesh.rank == 0:
        verdict = "equal" if same else "DIFFER FROM"
        print(
            f"tp={mesh.tp_size}: {len(expected[0]) - len(ids[0])} tokens after {len(ids[0])} {verdict} transformers'"
        )
    return 0 if same else 3


@torch.inference_mode()
def perplexity(mesh: tpa.Mesh, rows: list[list[int]], chunk: int) -> None:
    model, ids, found = tpa.from_pretrained(MODEL, mesh, torch.float32), torch.tensor(rows), []
    for dtype in (torch.float32, torch.float8_e4m3fn):
        cache, total = tpa.ShardedCache(model, ids.shape[1], dtype=dtype), 0
        for inputs, targets in zip(
            ids[:, :-1].split(chunk, 1), ids[0, 1:].split(chunk), strict=True
        ):
            total += F.cross_entropy(
                model(inputs, past_key_values=cache).logits[0], targets, reduction="sum"
            )
        found.append(float((total / (ids.shape[1] - 1)).exp()))
    if mesh.rank == 0:
        print(
            f"perplexity {found[0]:.3f} in float32 and {found[1]:.3f} in fp8: {found[1] / found[0] - 1:+.2%}"
        )
