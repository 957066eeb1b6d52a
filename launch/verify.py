"""`tp-attention verify`: compare a sharded model with transformers' own."""

import copy
import json
import math
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from ..hf.compat import CACHE
from ..hf.hub import WEIGHT_FILES, fetch
from ..hf.loading import from_pretrained, read_weights
from ..hf.parallelize import parallelize
from ..hf.published import as_in_memory
from ..hf.streamed import streamed
from ..inference.sharded_cache import ShardedCache
from ..parallel.inventory import by_stored_name, entries
from ..parallel.mesh import Mesh
from ..parallel.saving.whole import shares_of
from ..parallel.shards import Sliceable
from .models import checked_config, fetch_weights
from .ranks import choose_layout, run_on_ranks
from .table import table

TOLERANCE, PROMPT, NEW_TOKENS = 1e-3, 24, 16
MISMATCH = 3  # the exit status


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout, args.cp)
    if args.model:
        checked_config(args.model, layout.tp)
        fetch_weights(args.model)
    return run_on_ranks(layout, verify, args.model, args.json)


def verify(mesh: Mesh, name: str | None, as_json: bool) -> int:
    """Each rank runs the reference a layer at a time, and compares its own shares of the gradients."""
    model, weights = _model_and_weights(name, mesh)
    ids = torch.randint(model.config.vocab_size, (2, PROMPT), generator=torch.Generator().manual_seed(0))
    logits, text = _exercise(model, ids := ids.to(mesh.device))
    parts = by_stored_name(entries(model, buffers=False, ties=False))
    largest: dict[str, float] = {}

    def subtract(key: str, gradient: Tensor) -> None:
        largest[key] = max(largest.get(key, 0.0), float(gradient.abs().max()))
        for part, share in shares_of(parts[key], gradient):
            part.tensor.grad = -share if part.tensor.grad is None else part.tensor.grad.sub_(share)

    reference = streamed(copy.deepcopy(model.config), weights, mesh.device, subtract)  # eager: SDPA has no softcap
    reference(ids, labels=ids, use_cache=False).loss.backward()
    with torch.no_grad():
        expected = reference(text[:, :-1], use_cache=False).logits
    expected, tokens = torch.cat([expected[:, :PROMPT], expected[:, PROMPT - 1 :]], 1), text[:, PROMPT:]
    # A gradient that is zero in theory, like a key bias's, is all rounding: measure it against the others.
    floor = 1e-3 * max(largest.values())
    rests = [p.tensor.grad.abs().max() / max(size, floor) for key, size in largest.items() for p in parts[key]]  # type: ignore[union-attr]
    errors = [
        (logits - expected).abs().max() / expected.abs().max().clamp(min=1e-30),
        torch.stack(rests).max(),
        (logits.argmax(2) != expected.argmax(2))[:, PROMPT:].sum(),
    ]
    found = mesh.world.gather_objects([float(error) for error in errors])
    logit_error, gradient_error, differing = torch.tensor(found).amax(0).tolist()
    ok = logit_error <= TOLERANCE and gradient_error <= TOLERANCE and not differing
    if mesh.rank == 0 and as_json:
        result = {"logit_error": logit_error, "gradient_error": gradient_error, "differing_tokens": int(differing)}
        print(json.dumps({key: value if math.isfinite(value) else None for key, value in result.items()} | {"ok": ok}))
    elif mesh.rank == 0:
        limit = f"of the largest value; at most {TOLERANCE:g}"
        rows = [["logits", f"{logit_error:.1e}", limit], ["gradients", f"{gradient_error:.1e}", limit]]
        print(table([*rows, ["greedy tokens", int(differing), f"of {tokens.numel()} differ"]]))
        layout = f"tp={mesh.tp_size}" + f", cp={mesh.cp_size}" * (mesh.cp_size > 1)
        print(f"{'OK' if ok else 'MISMATCH'} at {layout} on {mesh.device.type}")
    return 0 if ok else MISMATCH


def _model_and_weights(name: str | None, mesh: Mesh) -> tuple[PreTrainedModel, Mapping[str, Sliceable]]:
    if name:
        model = from_pretrained(name, mesh, torch.float32, model_class=AutoModelForCausalLM)
        stored, prefix = as_in_memory(read_weights(fetch(name, WEIGHT_FILES)), model), f"{model.base_model_prefix}."
        return model, {start + key: tensor for key, tensor in stored.items() for start in ("", prefix)}
    heads = 3 * max(3, -(-mesh.tp_size // 3))  # with 3 KV heads, most sizes split unevenly or share one
    config = LlamaConfig(
        hidden_size=16 * heads, intermediate_size=331, num_hidden_layers=2, vocab_size=1009,
        num_attention_heads=heads, num_key_value_heads=3, initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(0)
    whole = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(mesh.device).eval()
    return parallelize(copy.deepcopy(whole), mesh), whole.state_dict()


def _exercise(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Leave gradients, and return the logits of the prompt and of each decode step, and the whole text."""
    cache = ShardedCache(model, PROMPT + NEW_TOKENS, len(ids))
    cache.chunk_size = PROMPT // 3
    out = model(ids, labels=ids, use_cache=False)
    out.loss.backward()
    generated = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS,
        do_sample=False, cache_implementation=None, output_logits=True, return_dict_in_generate=True, **{CACHE: cache},
    )  # fmt: skip
    return torch.cat([out.logits.detach(), torch.stack(generated.logits, 1)], 1), generated.sequences
