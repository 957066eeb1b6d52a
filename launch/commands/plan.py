"""`tp-attention plan`: what each rank would hold and send."""

import json
from argparse import Namespace
from collections import Counter
from fractions import Fraction
from functools import partial
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig

from ...hf.architectures.plans import heads_of
from ...hf.weights.configs import check_sizes
from ...parallel.sharding.heads import plan_heads
from ...tables import readable, table
from ..models import dtype_name, dtypes, model_or_shape
from ..planning import training as plan_training
from ..planning.footprint import Footprint
from ..shapes import SHAPES

_DEFAULT_HEAD_DIM = 128


def run(args: Namespace) -> int:
    if args.train is not None:
        return plan_training.run(args, partial(_config_from_flags, args))
    if args.dp:
        raise ValueError("--dp goes with --train; in inference every replica holds the same")
    plan = _plan_inference(args)
    print(json.dumps(plan) if args.json else _report(plan))
    return 0


def _plan_inference(args: Namespace) -> dict[str, Any]:
    tp = args.tp or 1
    cp = args.cp or 1
    batch = args.batch or 1
    config = _config_from_flags(args, tp)
    _, kv_heads = heads_of(config)
    dtype, kv_dtype = dtypes(args, config.dtype or torch.bfloat16)
    context = args.context or config.max_position_embeddings
    footprint = Footprint(config, tp, dtype, kv_dtype, batch=batch, cp=cp)
    ranks = [
        {
            "q_heads": list(heads.q),
            "kv_heads": list(heads.kv),
            "weight_bytes": footprint.weights[rank],
            "cache_bytes": footprint.cache(rank, context),
            "sent_bytes_per_token": footprint.sent(rank, context),
        }
        for rank, heads in enumerate(footprint.plan)
    ]
    return {
        "tp": tp,
        "cp": cp,
        "heads": config.num_attention_heads,
        "kv_heads": kv_heads,
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "context": context,
        "batch": batch,
        "dtype": dtype_name(dtype),
        "kv_dtype": dtype_name(kv_dtype),
        "gpu_memory": args.gpu_memory,
        "ranks": ranks,
        "longest_context": footprint.longest_context(args.gpu_memory),
        "better_tp": _better_sizes(config, tp),
    }


def _config_from_flags(args: Namespace, tp: int) -> PretrainedConfig:
    """Return the config of --model or --shape, or of a Llama with --heads and the other sizes."""
    sizes = {
        "num_attention_heads": args.heads,
        "num_key_value_heads": args.kv_heads,
        "head_dim": args.head_dim,
        "num_hidden_layers": args.layers,
        "hidden_size": args.hidden_size,
        "intermediate_size": args.mlp_size,
        "vocab_size": args.vocab_size,
    }
    names_a_model = args.model or args.shape
    if names_a_model and not any(sizes.values()):
        return model_or_shape(args, tp, args.shape)
    if names_a_model or not args.heads:
        raise ValueError("give one of --model, --shape, or --heads with the other sizes")

    check_sizes(sizes)
    kv_heads = args.kv_heads or args.heads
    plan_heads(args.heads, kv_heads, tp)
    if args.head_dim:
        head_dim = args.head_dim
    elif args.hidden_size:
        head_dim = args.hidden_size // args.heads
    else:
        head_dim = _DEFAULT_HEAD_DIM
    check_sizes({"head_dim": head_dim})

    # What the flags leave open is as in Llama-3-8B, or in its proportions.
    config = transformers.LlamaConfig(**SHAPES["llama-3-8b"])
    config.num_attention_heads = args.heads
    config.num_key_value_heads = kv_heads
    config.head_dim = head_dim
    config.hidden_size = args.hidden_size or args.heads * head_dim
    config.intermediate_size = args.mlp_size or config.hidden_size * 7 // 2
    config.num_hidden_layers = args.layers or config.num_hidden_layers
    config.vocab_size = args.vocab_size or config.vocab_size
    return config


def _better_sizes(config: PretrainedConfig, tp: int) -> dict[str, int | None]:
    """Find the fewest ranks that need no more cache each than `tp`, and the next that need less."""
    current = _cached_heads(config, tp)
    smaller = range(1, tp)
    larger = range(tp + 1, config.num_attention_heads + 1)
    same = (size for size in smaller if _cached_heads(config, size) == current)
    less = (size for size in larger if _cached_heads(config, size) < current)
    return {"same_cache": next(same, None), "less_cache": next(less, None)}


def _cached_heads(config: PretrainedConfig, tp: int) -> Fraction:
    """Return the fullest rank's cache, in KV heads. Ranks that share a head split its tokens."""
    holders = Counter(rank.kv for rank in plan_heads(*heads_of(config), tp))
    shares = {(len(kv_heads), ranks) for kv_heads, ranks in holders.items()}
    return max(Fraction(heads, ranks) for heads, ranks in shares)


def _report(plan: dict[str, Any]) -> str:
    longest = "unlimited"
    if plan["longest_context"] is not None:
        longest = f"{plan['longest_context']:,} tokens"
    lines = [
        f"{plan['heads']}/{plan['kv_heads']} heads, {plan['layers']} layers, "
        f"hidden size {plan['hidden_size']}, {plan['dtype']}; "
        f"a {plan['kv_dtype']} cache of {plan['batch']} x {plan['context']:,} tokens",
        "",
        _rank_table(plan),
        "",
        f"Longest context in {readable(plan['gpu_memory'])} on the fullest rank, "
        f"activations aside: {longest}",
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


def _rank_table(plan: dict[str, Any]) -> str:
    rows = [["rank", "query", "KV", "weights", "cache", "sent/token", "heads, by KV group"]]
    for number, rank in enumerate(plan["ranks"]):
        row = [
            str(number),
            _span(rank["q_heads"]),
            _span(rank["kv_heads"]),
            readable(rank["weight_bytes"]),
            readable(rank["cache_bytes"]),
            readable(rank["sent_bytes_per_token"]),
            _draw_heads(rank["q_heads"], plan["heads"], plan["kv_heads"]),
        ]
        rows.append(row)
    return table(rows)


def _span(heads: list[int]) -> str:
    if len(heads) == 1:
        return str(heads[0])
    return f"{heads[0]}-{heads[-1]}"


def _draw_heads(own: list[int], heads: int, kv_heads: int) -> str:
    """Draw a rank's query heads among all, as in ".. ## ..", with a space between KV groups."""
    marks = "".join("#" if head in own else "." for head in range(heads))
    group = heads // kv_heads
    if group == 1:
        return marks
    return " ".join(marks[start : start + group] for start in range(0, heads, group))
