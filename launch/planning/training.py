"""`tp-attention plan --train`: a rank's peak memory, and the layout that fits the longest rows."""

import json
from argparse import Namespace
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers import PretrainedConfig

from ...tables import readable, table
from ..training.model import config_for
from ..training.settings import SHIPPED, Settings, read_settings
from .footprint import ALL_LENGTHS
from .peak import TrainingStep
from .sizes import RankSizes

SPARE = 0.1  # of the memory, for the CUDA context, NCCL and the allocator's gaps


def run(args: Namespace, config_from_flags: Callable[[int], PretrainedConfig]) -> int:
    """Print the plan. `config_from_flags(tp)` gives the model unless only the run names one."""
    settings = _read_settings(args)
    tp = args.tp or settings.tp or 1
    cp = args.cp or settings.cp or 1
    dp = args.dp or settings.dp or 1
    if args.model or args.shape or args.heads or not settings.model:
        config = config_from_flags(tp)
    else:
        config = config_for(settings, tp)

    # With no run to plan for, the defaults are those of training on GPUs, and not `train`'s.
    length = settings.sequence_length
    if not settings.model:
        if not args.dtype and "precision" not in settings.given:
            settings.precision = "bfloat16"
        if not args.context and "sequence_length" not in settings.given:
            length = config.max_position_embeddings
    length = args.context or length

    step = TrainingStep(RankSizes(settings, config, tp), settings, cp=cp, dp=dp, device="cuda")
    peak = step.peak(length)
    usable = int(args.gpu_memory * (1 - SPARE))
    candidates = list(_thrifty_layouts(settings, config, ranks=tp * cp * dp))
    result = {
        "tp": tp,
        "cp": cp,
        "dp": dp,
        "context": length,
        "batch": settings.micro_batch_size,
        "state_bytes": peak.state,
        "kept_bytes": peak.kept,
        "working_bytes": peak.working,
        "on_host_bytes": peak.on_host,
        "peak_bytes": peak.total,
        "gpu_memory": args.gpu_memory,
        "longest_context": _longest_row(step, usable),
        "best": _best(candidates, usable, offloads=False),
        "best_with_offload": _best(candidates, usable, offloads=True),
    }
    print(json.dumps(result) if args.json else _report(result, settings))
    return 0


def _read_settings(args: Namespace) -> Settings:
    """Read --train's optional file and its key=value pairs, which --dtype and --batch override."""
    file = None
    pairs = list(args.train)
    if pairs and "=" not in pairs[0]:
        file = pairs.pop(0)
    if args.dtype:
        pairs.append(f"precision={args.dtype}")
    if args.batch:
        pairs.append(f"micro_batch_size={args.batch}")
    return read_settings(file, pairs, needs_steps=False, needs_data=False)


def _thrifty_layouts(
    settings: Settings, config: PretrainedConfig, ranks: int
) -> Iterator[TrainingStep]:
    """Yield the layouts in which all ranks share each row and save memory in every way.

    Those that ask less of the user come first: more TP before more CP, and FSDP2 before DeepSpeed.
    """
    engines = []
    if settings.precision != "float16":
        engines.append(replace(settings, fsdp=True, deepspeed=None))
    if settings.deepspeed:
        engines.append(replace(settings, fsdp=False))
    engines.append(replace(settings, fsdp=False, deepspeed=str(SHIPPED / "zero3.json")))

    for tp in range(min(ranks, config.num_attention_heads), 0, -1):
        if ranks % tp:
            continue
        sizes = RankSizes(settings, config, tp)
        for engine in engines:
            for offloads in (False, True):
                thrifty = replace(
                    engine,
                    sequence_parallel=tp > 1,
                    activation_checkpointing=True,
                    offload_activations=offloads,
                )
                yield TrainingStep(sizes, thrifty, cp=ranks // tp, dp=1, device="cuda")


def _longest_row(step: TrainingStep, memory: int) -> int:
    return bisect_right(ALL_LENGTHS, memory, key=lambda length: step.peak(length).total)


def _best(candidates: list[TrainingStep], memory: int, offloads: bool) -> dict[str, Any]:
    """Describe the first of the layouts that fit the longest row, with or without offloading."""
    steps = [step for step in candidates if step.settings.offload_activations == offloads]
    best = max(steps, key=lambda step: _longest_row(step, memory))
    longest = _longest_row(best, memory)
    settings = best.settings
    deepspeed = settings.deepspeed
    if deepspeed:
        deepspeed = deepspeed.removeprefix(f"{SHIPPED}/")
    return {
        "longest_context": longest,
        "on_host_bytes": best.peak(longest).on_host,
        "settings": {
            "tp": best.sizes.tp,
            "cp": best.cp,
            "dp": 1,
            "fsdp": settings.fsdp,
            "deepspeed": deepspeed,
            "sequence_parallel": settings.sequence_parallel,
            "activation_checkpointing": settings.activation_checkpointing,
            "offload_activations": settings.offload_activations,
        },
    }


def _report(plan: dict[str, Any], settings: Settings) -> str:
    rows = [
        ["weights, gradients, optimizer", readable(plan["state_bytes"])],
        ["activations kept", readable(plan["kept_bytes"])],
        ["activations in use", readable(plan["working_bytes"])],
        ["peak", readable(plan["peak_bytes"])],
    ]
    if plan["on_host_bytes"]:
        rows.append(["in host memory", readable(plan["on_host_bytes"])])

    layout = f"tp={plan['tp']} cp={plan['cp']} dp={plan['dp']}"
    lines = [
        f"{plan['batch']} x {plan['context']:,} tokens at {layout}, in {settings.precision}. "
        "On the fullest rank:",
        "",
        table(rows),
        "",
        f"Longest row in {readable(plan['gpu_memory'])}, of which {SPARE:.0%} stay free: "
        f"{plan['longest_context']:,} tokens",
        "The layouts of as many ranks that fit the longest, without and with offloading:",
        _describe_best(plan["best"]),
    ]
    with_offload = _describe_best(plan["best_with_offload"])
    if with_offload != lines[-1]:
        lines.append(with_offload)
    return "\n".join(lines)


def _describe_best(best: dict[str, Any]) -> str:
    """Return a line that ends in the key=value pairs to give to `train`."""
    if not best["longest_context"]:
        return "  nothing"
    pairs = []
    for key, value in best["settings"].items():
        if value is True:
            pairs.append(f"{key}=true")
        elif value:
            pairs.append(f"{key}={value}")
    needs = f"{best['longest_context']:,} tokens"
    if best["on_host_bytes"]:
        needs += f", and {readable(best['on_host_bytes'])} of host memory a rank"
    return f"  {needs}: {' '.join(pairs)}"
