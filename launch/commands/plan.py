"""`tp-attention plan`: what each rank would hold and send."""

import json
from argparse import Namespace
from collections import Counter
from fractions import Fraction
from functools import cache, partial
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig

from ...hf.architectures.layout import heads_of
from ...hf.weights.loading import check_sizes
from ...parallel.sharding.heads import plan_heads
from ..models import dtypes, model_or_shape
from ..planning import training as plan_training
from ..planning.footprint import Footprint, readable
from ..shapes import SHAPES
from ..table import table


def run(args: Namespace) -> int:
    if args.train is not None:
        return plan_training.run(args, partial(_config, args))
    if args.dp:
        raise ValueError("--dp goes with --train; in inference every replica holds the same")
    tp, cp, batch = args.tp or 1, args.cp or 1, args.batch or 1
    config = _config(args, tp)
    dtype, kv_dtype = dtypes(args, config.dtype or torch.bfloat16)
    context = args.context or config.max_position_embeddings
    footprint = Footprint(config, tp, dtype, kv_dtype, batch, cp)
    longest = footprint.longest_context(args.gpu_memory)
    result = {
        "tp": tp,
        "cp": cp,
        "heads": config.num_attention_heads,
        "kv_heads": heads_of(config)[1],
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "context": context,
        "batch": batch,
        "dtype": str(dtype).removeprefix("torch."),
        "kv_dtype": str(kv_dtype).removeprefix("torch."),
        "gpu_memory": args.gpu_memory,
        "ranks": [
            {
                "q_heads": list(heads.q),
                "kv_heads": list(heads.kv),
                "weight_bytes": footprint.weights[rank],
                "cache_bytes": footprint.cache(rank, context),
                "sent_bytes_per_token": footprint.sent(rank, context),
            }
            for rank, heads in enumerate(footprint.plan)
        ],
        "longest_context": longest,
        "better_tp": _better_sizes(config, tp),
    }
    print(json.dumps(result) if args.json else _report(result))
    return 0


def _config(args: Namespace, tp: int) -> PretrainedConfig:
    sizes = (
        args.heads,
        args.kv_heads,
        args.head_dim,
        args.layers,
        args.hidden_size,
        args.mlp_size,
        args.vocab_size,
    )
    if (args.model or args.shape) and not any(sizes):
        return model_or_shape(args, tp, args.shape)
    if args.model or args.shape or not args.heads:
        raise ValueError("give one of --model, --shape, or --heads with the other sizes")
    keys = "num_attention_heads num_key_value_heads head_dim num_hidden_layers hidden_size intermediate_size vocab_size"
    check_sizes(dict(zip(keys.split(), sizes, strict=True)))
    plan_heads(args.heads, args.kv_heads or args.heads, tp)
    head_dim = args.head_dim or (args.hidden_size // args.heads if args.hidden_size else 128)
    check_sizes({"head_dim": head_dim})
    config = transformers.LlamaConfig(**SHAPES["llama-3-8b"])  # the rest is in its proportions
    config.num_attention_heads, config.num_key_value_heads = args.heads, args.kv_heads or args.heads
    config.head_dim, config.hidden_size = head_dim, args.hidden_size or args.heads * head_dim
    config.intermediate_size = args.mlp_size or config.hidden_size * 7 // 2
    config.num_hidden_layers = args.layers or config.num_hidden_layers
    config.vocab_size = args.vocab_size or config.vocab_size
    return config


def _better_sizes(config: PretrainedConfig, tp: int) -> dict[str, int | None]:
    """The fewest ranks whose fullest has no more of the cache than now, and the next size at which it has less."""

    @cache
    def share(size: int) -> Fraction:
        held = Counter(rank.kv for rank in plan_heads(*heads_of(config), size))
        return max(Fraction(*each) for each in {(len(kv), ranks) for kv, ranks in held.items()})

    fewer = (size for size in range(1, tp) if share(size) == share(tp))
    more = (
        size for size in range(tp + 1, config.num_attention_heads + 1) if share(size) < share(tp)
    )
    return {"same_cache": next(fewer, None), "less_cache": next(more, None)}


def _report(plan: dict[str, Any]) -> str:
    def span(heads: list[int]) -> str:
        return f"{heads[0]}-{heads[-1]}" if len(heads) > 1 else str(heads[0])

    group = plan["heads"] // plan["kv_heads"]
    rows = [["rank", "query", "KV", "weights", "cache", "sent/token", "heads, by KV group"]]
    for number, rank in enumerate(plan["ranks"]):
        marks = "".join("#" if head in rank["q_heads"] else "." for head in range(plan["heads"]))
        picture = (
            " ".join(marks[start : start + group] for start in range(0, len(marks), group))
            if group > 1
            else marks
        )
        sizes = (
            readable(rank[key]) for key in ("weight_bytes", "cache_bytes", "sent_bytes_per_token")
        )
        rows.append([str(number), span(rank["q_heads"]), span(rank["kv_heads"]), *sizes, picture])
    longest = (
        "unlimited" if plan["longest_context"] is None else f"{plan['longest_context']:,} tokens"
    )
    lines = [
        "{heads}/{kv_heads} heads, {layers} layers, hidden size {hidden_size}, {dtype}; "
        "a {kv_dtype} cache of {batch} x {context:,} tokens\n".format(**plan),
        table(rows),
        f"\nLongest context in {readable(plan['gpu_memory'])} on the fullest rank, activations aside: {longest}",
    ]
    if plan["cp"] > 1:
        lines.append(f"Each of the {plan['cp']} TP groups holds this much.")
    if plan["longest_context"] == 0:
        lines.append("The weights alone do not fit.")
    if fewer := plan["better_tp"]["same_cache"]:
        lines.append(
            f"The heads fall unevenly: at --tp {fewer} the fullest rank holds no more of the cache."
        )
    if more := plan["better_tp"]["less_cache"]:
        lines.append(
            f"The next size at which the fullest rank holds less of the cache is --tp {more}."
        )
    return "\n".join(lines)
