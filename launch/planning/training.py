"""`tp-attention plan --train`: a rank's peak memory, and the layout of as many ranks that fits the longest rows."""

import json
from argparse import Namespace
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers import PretrainedConfig

from ..table import table
from ..training.model import config_for
from ..training.settings import SHIPPED, Settings, read_settings
from .footprint import readable
from .peak import Share, Step

SPARE = 0.1  # of the memory, for the CUDA context, NCCL and the allocator's gaps


def run(args: Namespace, config_from_flags: Callable[[int], PretrainedConfig]) -> int:
    settings = _settings(args)
    tp, cp, dp = (
        getattr(args, axis) or getattr(settings, axis) or 1 for axis in ("tp", "cp", "dp")
    )
    by_flags = args.model or args.shape or args.heads or not settings.model
    config = config_from_flags(tp) if by_flags else config_for(settings, tp)
    if not (settings.model or args.dtype or "precision" in settings.given):
        settings.precision = "bfloat16"
    is_set = settings.model or "sequence_length" in settings.given
    length = args.context or (
        settings.sequence_length if is_set else config.max_position_embeddings
    )
    step, usable = (
        Step(Share(settings, config, tp), settings, cp, dp, "cuda"),
        int(args.gpu_memory * (1 - SPARE)),
    )
    peak = step.peak(length)
    result = {"tp": tp, "cp": cp, "dp": dp, "context": length, "batch": settings.micro_batch_size}
    result |= {f"{name}_bytes": size for name, size in peak._asdict().items()} | {
        "peak_bytes": peak.total
    }
    result |= {"gpu_memory": args.gpu_memory, "longest_context": _longest(step, usable)}
    steps = list(_layouts(settings, config, tp * cp * dp))
    for name, offloads in (("best", False), ("best_with_offload", True)):
        longest, _, best = max(
            (_longest(each, usable), -index, each)
            for index, each in enumerate(steps)
            if each.settings.offload_activations == offloads
        )
        result[name] = {
            "longest_context": longest,
            "on_host_bytes": best.peak(longest).on_host,
            "settings": _keys(best),
        }
    print(json.dumps(result) if args.json else _report(result, settings))
    return 0


def _settings(args: Namespace) -> Settings:
    has_file = bool(args.train) and "=" not in args.train[0]
    flags = {"precision": args.dtype, "micro_batch_size": args.batch}
    pairs = args.train[has_file:] + [f"{key}={value}" for key, value in flags.items() if value]
    return read_settings(
        args.train[0] if has_file else None, pairs, needs_steps=False, needs_data=False
    )


def _layouts(settings: Settings, config: PretrainedConfig, ranks: int) -> Iterator[Step]:
    """All ranks share each row, and save memory in every way. Of equals, the first needs least."""
    engines: list[dict[str, Any]] = [{"fsdp": True, "deepspeed": None}] * (
        settings.precision != "float16"
    )
    engines += [
        {"fsdp": False, "deepspeed": each}
        for each in (settings.deepspeed, str(SHIPPED / "zero3.json"))
        if each
    ]
    for tp in range(min(ranks, config.num_attention_heads), 0, -1):
        if ranks % tp:
            continue
        share = Share(settings, config, tp)
        for engine in engines:
            for offloads in (False, True):
                saving: dict[str, Any] = {
                    "sequence_parallel": tp > 1,
                    "activation_checkpointing": True,
                    "offload_activations": offloads,
                }
                yield Step(share, replace(settings, **engine | saving), ranks // tp, 1, "cuda")


def _longest(step: Step, memory: int) -> int:
    return bisect_right(range(1, 2**40), memory, key=lambda length: step.peak(length).total)


def _keys(step: Step) -> dict[str, object]:
    settings = step.settings
    engine = settings.deepspeed and settings.deepspeed.removeprefix(f"{SHIPPED}/")
    keys = {"tp": step.share.tp, "cp": step.cp, "dp": 1, "fsdp": settings.fsdp, "deepspeed": engine}
    return keys | {
        key: vars(settings)[key]
        for key in ("sequence_parallel", "activation_checkpointing", "offload_activations")
    }


def _report(plan: dict[str, Any], settings: Settings) -> str:
    def layout(best: dict[str, Any]) -> str:
        keys = " ".join(
            f"{key}={'true' if x is True else x}" for key, x in best["settings"].items() if x
        )
        host = f", and {readable(best['on_host_bytes'])} of host memory a rank" * bool(
            best["on_host_bytes"]
        )
        return (
            f"  {best['longest_context']:,} tokens{host}: {keys}"
            if best["longest_context"]
            else "  nothing"
        )

    names = {
        "state": "weights, gradients, optimizer",
        "kept": "activations kept",
        "working": "activations in use",
    }
    names |= {"peak": "peak"} | ({"on_host": "in host memory"} if plan["on_host_bytes"] else {})
    return "\n".join(
        [
            "{batch} x {context:,} tokens at tp={tp} cp={cp} dp={dp}, ".format(**plan)
            + f"in {settings.precision}. On the fullest rank:\n",
            table([[text, readable(plan[f"{name}_bytes"])] for name, text in names.items()]),
            f"\nLongest row in {readable(plan['gpu_memory'])}, of which {SPARE:.0%} stay free: "
            f"{plan['longest_context']:,} tokens",
            "The layouts of as many ranks that fit the longest, without and with offloading:",
            *dict.fromkeys(layout(plan[name]) for name in ("best", "best_with_offload")),
        ]
    )
