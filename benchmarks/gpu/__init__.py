"""One GPU against its floor and its peers, at Llama-3-8B's shape in bfloat16.

`--rehearse` runs every row at a toy size on the CPU, to check the benchmark; those times mean
nothing.
"""

import argparse
import gc
import json
import traceback
from dataclasses import asdict

import torch

from benchmarks.gpu import attention, model, training
from benchmarks.gpu.bench import Bench, Row
from tp_attention.tables import table

PARTS = {
    "core": attention.core,
    "layer": attention.layer,
    "training": training.plain,
    "masks": training.masks,
    "model": model.whole,
    "shard": model.shard,
    "prefill": model.prefill,
    "transformers": model.against_transformers,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU; --rehearse checks this benchmark on the CPU")

    bench = Bench(args.rehearse)
    rows, failed = run_parts(bench, args.only)
    if args.json:
        print(json.dumps([asdict(row) for row in rows]))
    else:
        print_report(bench, rows)
    return 1 if failed else 0


def run_parts(bench: Bench, parts: list[str]) -> tuple[list[Row], bool]:
    """Return every row that was measured, and whether any part failed or was interrupted."""
    rows = []
    failed = False
    for part in parts:
        try:
            for row in PARTS[part](bench):
                rows.append(row)
        except Exception:  # the other parts are still worth their time on a GPU
            failed = True
            traceback.print_exc()
        except KeyboardInterrupt:
            failed = True
            break
        gc.collect()
    return rows, failed


def print_report(bench: Bench, rows: list[Row]) -> None:
    lines = [["work", "ms", "x floor", "peers' time over ours"]]
    for row in rows:
        times_floor = ""
        if row.floor_seconds:
            times_floor = f"{row.seconds / row.floor_seconds:.2f}"
        ratios = [f"{name} {seconds / row.seconds:.2f}x" for name, seconds in row.peers.items()]
        lines.append([row.work, f"{row.seconds * 1e3:.4f}", times_floor, ", ".join(ratios)])

    device = torch.cuda.get_device_name() if bench.on_gpu else "A rehearsal on the CPU"
    terabytes = bench.bytes_per_second / 1e12
    teraflops = bench.flops_per_second / 1e12
    print(f"{device}: copy {terabytes:.2f} TB/s, matmul {teraflops:.0f} TFLOP/s")
    print(table(lines))
