"""`tp-attention verify`: compare a sharded model with transformers' own."""

import json
import math
from argparse import Namespace

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from ..hf.loading import from_pretrained
from ..hf.parallelize import parallelize
from ..inference.sharded_cache import ShardedCache
from ..parallel.mesh import Mesh
from ..parallel.saving.whole import full_gradients
from .models import checked_config, fetch_weights
from .ranks import choose_layout, run_on_ranks
from .table import table

TOLERANCE, PROMPT, NEW_TOKENS = 1e-3, 24, 16
MISMATCH = 3  # the exit status


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout)
    if args.model:
        checked_config(args.model, layout.tp)
        fetch_weights(args.model)
    return run_on_ranks(layout, verify, args.model, args.json)


def verify(mesh: Mesh, name: str | None, as_json: bool) -> int:
    if name:
        model = from_pretrained(name, mesh, torch.float32, model_class=AutoModelForCausalLM)
    else:
        model = parallelize(_unsharded(None, mesh), mesh)
    ids = torch.randint(model.config.vocab_size, (2, PROMPT), generator=torch.Generator().manual_seed(0)).to(
        mesh.device
    )
    cache = ShardedCache(model, PROMPT + NEW_TOKENS, len(ids))
    cache.chunk_size = PROMPT // 3
    logits, tokens = _exercise(model, ids, past_key_values=cache)
    gradients = full_gradients(model)
    del model, cache

    errors = []
    if mesh.tp_rank == 0:
        reference = _unsharded(name, mesh)
        expected_logits, expected_tokens = _exercise(reference, ids)
        expected = {key: parameter.grad.cpu() for key, parameter in reference.named_parameters()}
        # A gradient that is zero in theory, like a key bias's, is all rounding: measure it against the others.
        floor = 1e-3 * max(float(gradient.abs().max()) for gradient in expected.values())
        errors = [
            _error(logits, expected_logits),
            torch.stack([_error(gradients[key], expected[key], floor) for key in expected]).max(),
            (tokens != expected_tokens).sum(),
        ]
    found = mesh.world.gather_objects([float(error) for error in errors])[:: mesh.tp_size]
    logit_error, gradient_error, differing = torch.tensor(found).amax(0).tolist()
    ok = logit_error <= TOLERANCE and gradient_error <= TOLERANCE and not differing
    if mesh.rank == 0 and as_json:
        result = {"logit_error": logit_error, "gradient_error": gradient_error, "differing_tokens": int(differing)}
        print(json.dumps({key: value if math.isfinite(value) else None for key, value in result.items()} | {"ok": ok}))
    elif mesh.rank == 0:
        limit = f"of the largest value; at most {TOLERANCE:g}"
        rows = [["logits", f"{logit_error:.1e}", limit], ["gradients", f"{gradient_error:.1e}", limit]]
        print(table([*rows, ["greedy tokens", int(differing), f"of {tokens.numel()} differ"]]))
        print(f"{'OK' if ok else 'MISMATCH'} at tp={mesh.tp_size} on {mesh.device.type}")
    return 0 if ok else MISMATCH


def _unsharded(name: str | None, mesh: Mesh) -> PreTrainedModel:
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # SDPA would ignore a softcap
    if name:
        return AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **options).to(mesh.device)
    heads = 3 * max(3, -(-mesh.tp_size // 3))  # with 3 KV heads, most sizes split unevenly or share one
    config = LlamaConfig(
        hidden_size=16 * heads, intermediate_size=331, num_hidden_layers=2, vocab_size=1009,
        num_attention_heads=heads, num_key_value_heads=3, initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, **options).to(mesh.device).eval()


def _exercise(model: PreTrainedModel, ids: Tensor, **cache: ShardedCache) -> tuple[Tensor, Tensor]:
    """Leave gradients, and return the logits of the prompt and of each decode step, and the greedy tokens."""
    out = model(ids, labels=ids, use_cache=False)
    out.loss.backward()
    generated = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS,
        do_sample=False, cache_implementation=None, output_logits=True, return_dict_in_generate=True, **cache,
    )  # fmt: skip
    return torch.cat([out.logits.detach(), torch.stack(generated.logits, 1)], 1), generated.sequences[:, PROMPT:]


def _error(actual: Tensor, expected: Tensor, floor: float = 1e-30) -> Tensor:
    return (actual - expected).abs().max() / expected.abs().max().clamp(min=floor)
