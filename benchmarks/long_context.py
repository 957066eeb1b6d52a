"""A long prompt through two layers as wide as SmolLM2-135M's, on two ranks with one KV head."""

import argparse
import statistics

import torch
from transformers import LlamaConfig, PreTrainedModel

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks, peak_memory
from tp_attention.hf.weights.loading import from_config
from tp_attention.launch.measuring.timing import DECODE_STEPS, time_decode
from tp_attention.tables import readable, table


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[13000, 32768, 131072])
    return on_cpu_ranks(2, 1, measure, parser.parse_args(argv).lengths)


@torch.inference_mode()
def measure(mesh: tpa.Mesh, lengths: list[int]) -> None:
    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=2,
        vocab_size=8000,
        head_dim=32,
        num_attention_heads=4,
        num_key_value_heads=1,
        max_position_embeddings=max(lengths),
    )
    torch.manual_seed(0)
    model = from_config(config, mesh, torch.float32)
    measure_one(mesh, model, min(lengths))  # warms up
    rows = [["tokens", "cache a rank", "peak beyond it", "decode ms", "ms per 1,000 tokens"]]
    rows += [measure_one(mesh, model, length) for length in lengths]
    if mesh.rank == 0:
        print(table(rows))


def measure_one(mesh: tpa.Mesh, model: PreTrainedModel, length: int) -> list[str]:
    ids = torch.randint(model.config.vocab_size, (1, length))
    cache = tpa.ShardedCache(model, length + DECODE_STEPS + 3)
    # Make the cache's pages resident, so that they are no part of the peak.
    cache.store.ids.zero_()
    for layer in cache.store.layers:
        layer.states.zero_()

    def generate() -> None:
        model.generate(
            ids, past_key_values=cache, max_new_tokens=4, eos_token_id=[], pad_token_id=-1
        )

    peak = max(mesh.world.gather_objects(peak_memory(generate)))
    seconds = []
    for _ in range(5):
        cache.crop(length - 1)
        seconds += time_decode(model, ids, cache)
    step_ms = 1e3 * statistics.median(seconds)
    memory = [readable(cache.nbytes), readable(peak)]
    return [str(length), *memory, f"{step_ms:.2f}", f"{1e3 * step_ms / length:.3f}"]
