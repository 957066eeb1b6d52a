"""One GPU against its floor and its peers, at Llama-3-8B's shape in bfloat16.

`--rehearse` runs every row at a toy size on the CPU, to check the benchmark; those times mean nothing.
"""

import argparse
import gc
import json
import traceback

import torch

from benchmarks.gpu import attention, model, training
from benchmarks.gpu.bench import Bench
from tp_attention.launch.table import table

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
    bench, rows, failed = Bench(args.rehearse), [], False
    for part in args.only:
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
    if args.json:
        print(
            json.dumps(
                [
                    dict(zip(("work", "seconds", "floor_seconds", "peers"), row, strict=True))
                    for row in rows
                ]
            )
        )
        return int(failed)
    lines = [["work", "ms", "x floor", "peers' time over ours"]]
    for work, ours, floor, peers in rows:
        ratios = ", ".join(f"{name} {seconds / ours:.2f}x" for name, seconds in peers.items())
        lines.append([work, f"{ours * 1e3:.4f}", f"{ours / floor:.2f}" if floor else "", ratios])
    device = "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    print(
        f"{device}: copy {bench.bandwidth / 1e12:.2f} TB/s, matmul {bench.rate / 1e12:.0f} TFLOP/s",
        table(lines),
        sep="\n",
    )
    return int(failed)
