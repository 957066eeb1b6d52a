"""`MultiHeadAttention` with RoPE against the matmul-softmax-matmul form, on one CPU rank."""

import argparse
import statistics
from functools import partial

import torch
from torch import Tensor

import tp_attention as tpa
from benchmarks.common import check, peak_memory
from tp_attention.launch.measuring.timing import timed
from tp_attention.tables import readable, table


def written_out(attention: tpa.MultiHeadAttention, x: Tensor) -> Tensor:
    q, k, v = (attention.split_heads(getattr(attention, f"{name}_proj")(x)) for name in "qkv")
    q, k = attention.pe.apply_to_qk(q, k)
    weights = (q @ k.mT / attention.scale).softmax(-1)
    return attention.out_proj((weights @ v).transpose(1, 2).flatten(2))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    x = torch.randn(1, parser.parse_args(argv).tokens, 512)
    attention = tpa.MultiHeadAttention(512, 8, dropout=0.0, pe=tpa.RotaryPE(64))
    forms = (partial(attention, x, x, x), partial(written_out, attention, x))
    with torch.no_grad():
        check("MultiHeadAttention", attention(x, x, x), written_out(attention, x))
    works = {
        "forward": [torch.no_grad()(form) for form in forms],
        "forward and backward": [lambda form=form: form().sum().backward() for form in forms],
    }
    rounds = {
        name: [[timed(work, tpa.Mesh()) for work in pair] for _ in range(7)]
        for name, pair in works.items()
    }
    rows = [["work", "ours ms", "written out ms", "speed-up", "our peak", "its peak", "share"]]
    for name, pair in works.items():
        ours, theirs = (1e3 * statistics.median(times) for times in zip(*rounds[name], strict=True))
        small, large = map(peak_memory, pair)
        memory = [readable(small), readable(large), f"{small / max(1, large):.1%}"]
        rows.append([name, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}x", *memory])
    print(table(rows))
