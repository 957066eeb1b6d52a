"""SmolLM2-135M on a long real text: greedy tokens on 4 and 6 ranks, and perplexity in fp8."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32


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
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text, return_tensors="pt")["input_ids"][:, : args.tokens]
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = reference.generate(ids, max_new_tokens=NEW_TOKENS)
    del reference
    statuses = [on_cpu_ranks(tp, 1, continuation, ids.tolist(), expected.tolist()) for tp in (4, 6)]
    return max(*statuses, on_cpu_ranks(2, 1, perplexity, ids.tolist(), args.chunk))


def continuation(mesh: tpa.Mesh, ids: list[list[int]], expected: list[list[int]]) -> int:
    model = tpa.from_pretrained(MODEL, mesh, torch.float32)
    prompt_length = len(ids[0])
    cache = tpa.ShardedCache(model, prompt_length + NEW_TOKENS)
    found = model.generate(torch.tensor(ids), past_key_values=cache, max_new_tokens=NEW_TOKENS)
    same = found.tolist() == expected
    if mesh.rank == 0:
        count = len(expected[0]) - prompt_length
        verdict = "equal" if same else "DIFFER FROM"
        print(f"tp={mesh.tp_size}: {count} tokens after {prompt_length} {verdict} transformers'")
    return 0 if same else 3


@torch.inference_mode()
def perplexity(mesh: tpa.Mesh, rows: list[list[int]], chunk: int) -> None:
    model = tpa.from_pretrained(MODEL, mesh, torch.float32)
    ids = torch.tensor(rows)
    input_chunks = ids[:, :-1].split(chunk, 1)
    target_chunks = ids[0, 1:].split(chunk)

    def with_cache_in(dtype: torch.dtype) -> float:
        cache = tpa.ShardedCache(model, ids.shape[1], dtype=dtype)
        total = torch.zeros(())
        for inputs, targets in zip(input_chunks, target_chunks, strict=True):
            logits = model(inputs, past_key_values=cache).logits[0]
            total += F.cross_entropy(logits, targets, reduction="sum")
        return float((total / (ids.shape[1] - 1)).exp())

    exact = with_cache_in(torch.float32)
    fp8 = with_cache_in(torch.float8_e4m3fn)
    if mesh.rank == 0:
        print(f"perplexity {exact:.3f} in float32 and {fp8:.3f} in fp8: {fp8 / exact - 1:+.2%}")
