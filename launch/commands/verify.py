"""`tp-attention verify`: compare a sharded model with transformers' own, and list its routes."""

import copy
import math
from argparse import Namespace
from collections.abc import Mapping

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, PretrainedConfig, PreTrainedModel

from ...hf.architectures.plans import check_heads
from ...hf.parallelize import parallelize
from ...hf.weights.configs import describes_llama_like, read_config
from ...hf.weights.hub import TEXT_FILES, fetch, fetch_with_weights
from ...hf.weights.loading import from_pretrained, read_weights
from ...hf.weights.published import as_in_memory
from ...kernels import verdicts
from ...parallel.communication.mesh import Mesh
from ...parallel.sharding.shards import Sliceable
from ..models import default_dtype, dtype_name, dtypes, fetch_weights
from ..ranks import choose_layout, run_on_ranks
from ..verifying.exact import compare_exactly
from ..verifying.in_place import compare_in_place
from ..verifying.report import Report
from ..verifying.rounded import judge
from ..verifying.routes import gather_routes
from ..verifying.workloads import Workloads

MISMATCH = 3  # the exit status


def run(args: Namespace) -> int:
    layout = choose_layout(args.tp, None, args.device, args.timeout, cp=args.cp)
    config = _small_config(layout.tp)
    work = verify
    if args.model:
        config = read_config(fetch(args.model, TEXT_FILES))
        if describes_llama_like(config):
            check_heads(config, layout.tp)
        else:
            work = verify_in_place
        fetch_weights(args.model)
    return run_on_ranks(layout, work, args, default_dtype(config, layout.device))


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
    routes = gather_routes(mesh, workloads.why_no_graph)
    return _print(Report(exactness, dtype_name(dtype), works, routes, _machine(mesh)), mesh, args)


def verify_in_place(mesh: Mesh, args: Namespace, usual_dtype: torch.dtype) -> int:
    """Do the same for a model whose own code attends. Every rank must call it."""
    if args.kv_dtype:
        raise ValueError("--kv-dtype is for our cache, and this model keeps its own")
    dtype, _ = dtypes(args, usual_dtype)
    exactness, work = compare_in_place(args.model, mesh, dtype)
    report = Report(exactness, dtype_name(dtype), [work], [], _machine(mesh), judged="outputs")
    return _print(report, mesh, args)


def _machine(mesh: Mesh) -> Mapping[str, object]:
    return verdicts.machine(mesh.device) | {"transformers": transformers.__version__}


def _print(report: Report, mesh: Mesh, args: Namespace) -> int:
    """Print the report on the first rank, and return the exit status."""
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
    return model, as_in_memory(read_weights(fetch_with_weights(name)), model)
