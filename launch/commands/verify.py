"""`tp-attention verify`: compare a sharded model with transformers' own, and list its routes."""

import copy
import math
from argparse import Namespace
from collections.abc import Mapping

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, PretrainedConfig, PreTrainedModel

from ...hf.parallelize import parallelize
from ...hf.weights.hub import fetch_with_weights
from ...hf.weights.loading import from_pretrained, read_weights
from ...hf.weights.published import as_in_memory
from ...kernels import verdicts
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.shards import Sliceable
from ..models import checked_config, default_dtype, dtype_name, dtypes, fetch_weights
from ..ranks import choose_layout, run_on_ranks
from ..verifying.exact import compare_exactly
from ..verifying.report import Report
from ..verifying.rounded import judge
from ..verifying.routes import gather_routes
from ..verifying.workloads import Workloads

MISMATCH = 3  # the exit status


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout, cp=args.cp)
    if args.model:
        config = checked_config(args.model, layout.tp)
        fetch_weights(args.model)
    else:
        config = _small_config(layout.tp)
    return run_on_ranks(layout, verify, args, default_dtype(config, layout.device))


def verify(mesh: Mesh, args: Namespace, usual_dtype: torch.dtype) -> int:
    """Compare in float32 and then in the chosen dtype. Every rank must call it."""
    dtype, kv_dtype = dtypes(args, usual_dtype)
    model, weights = _model_and_weights(args.model, mesh, torch.float32)
    exactness = compare_exactly(model, weights, mesh)
    if dtype != torch.float32:
        del model  # first, to free its memory
        model, weights = _model_and_weights(args.model, mesh, dtype)

    workloads = Workloads(model, kv_dtype)
    works = judge(workloads.run(), model, weights, mesh)
    report = Report(
        exactness=exactness,
        dtype=dtype_name(dtype),
        works=works,
        routes=gather_routes(mesh, workloads.why_no_graph),
        machine=verdicts.machine(mesh.device) | {"transformers": transformers.__version__},
    )
    if mesh.rank == 0:
        print(report.as_json() if args.json else report.as_text(mesh))
    return 0 if report.ok else MISMATCH


def _small_config(tp: int) -> PretrainedConfig:
    kv_heads = 3  # so that at most sizes the heads split unevenly, or ranks share one
    heads = kv_heads * max(3, math.ceil(tp / kv_heads))
    return LlamaConfig(
        hidden_size=16 * heads,
        head_dim=64,
        intermediate_size=331,
        num_hidden_layers=2,
        vocab_size=1009,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        initializer_range=0.1,
    )


def _model_and_weights(
    name: str | None, mesh: Mesh, dtype: torch.dtype
) -> tuple[PreTrainedModel, Mapping[str, Sliceable]]:
    """Return the sharded model and its whole weights. With no `name` it is a small random one."""
    if not name:
        torch.manual_seed(0)
        whole = AutoModelForCausalLM.from_config(_small_config(mesh.tp_size), dtype=dtype)
        whole = whole.to(mesh.device).eval()
        return parallelize(copy.deepcopy(whole), mesh), whole.state_dict()

    model = from_pretrained(name, mesh, dtype, model_class=AutoModelForCausalLM)
    stored = as_in_memory(read_weights(fetch_with_weights(name)), model)
    weights = {}
    for key, tensor in stored.items():
        weights[key] = tensor
        weights[f"{model.base_model_prefix}.{key}"] = tensor  # a base model's file has no prefix
    return model, weights
