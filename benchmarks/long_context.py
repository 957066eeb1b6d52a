"""Two layers of SmolLM2-135M's width through a long prompt, on two CPU ranks that share their one KV head."""

import argparse
import statistics
from functools import partial

import torch
from transformers import LlamaConfig

import tp_attention as tpa
from benchmarks.common import on_cpu_ranks, peak_memory
from tp_attention.hf.weights.loading import from_config
from tp_attention.launch.measuring.timing import DECODE_STEPS, time_decode
from tp_attention.launch.planning.footprint import readable
from tp_attention.launch.table import table


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[13000, 32768, 131072])
    return on_cpu_ranks(2, 1, measure, parser.parse_args(argv).lengths)


@torch.inference_mode()
def measure(mesh: tpa.Mesh, lengths: list[int]) -> None:
    config = LlamaConfig(
        hidden_size=576, intermediate_size=1536, num_hidden_layers=2, vocab_size=8000, head_dim=32,
        num_attention_heads=4, num_key_value_heads=1, max_position_embeddings=max(lengths),
    )  # fmt: skip
    torch.manual_seed(0)
    model = from_config(config, mesh, torch.float32)
    rows = [["tokens", "cache a rank", "peak beyond it", "decode ms", "ms per 1,000 tokens"]]
    for length in [min(lengths), *lengths]:  # the first run is a warm-up
        ids, cache = (
            torch.randint(8000, (1, length)),
            tpa.ShardedCache(model, length + DECODE_STEPS + 3),
        )
        for tensor in (cache.store.ids, *(layer.states for layer in cache.store.layers)):
            tensor.zero_()  # makes its pages resident
        whole_call = partial(
            model.generate,
            ids,
            past_key_values=cache,
            max_new_tokens=4,
            eos_token_id=[],
            pad_token_id=-1,
        )
        peak, times = max(mesh.world.gather_objects(peak_memory(whole_call))), []
        for _ in range(5):
            cache.crop(length - 1)
            times += time_decode(model, ids, cache)
        step = 1e3 * statistics.median(times)
        rows.append(
            [
                length,
                readable(cache.nbytes),
                readable(peak),
                f"{step:.2f}",
                f"{1e3 * step / length:.3f}",
            ]
        )
    if mesh.rank == 0:
        print(table([rows[0], *rows[2:]]))
