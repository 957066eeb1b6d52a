"""Training on long rows, on CPU ranks: the loss, context parallelism, and what `plan` predicts."""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig

import tp_attention as tpa
from benchmarks.common import check, on_cpu_ranks, peak_memory
from benchmarks.training_memory import saved_bytes
from tp_attention.hf.compat import enable_recomputation
from tp_attention.launch.planning.peak import TrainingStep
from tp_attention.launch.planning.sizes import RankSizes
from tp_attention.launch.training.engines import DeepSpeedEngine, TorchEngine
from tp_attention.launch.training.model import build_model, config_for
from tp_attention.launch.training.settings import Settings, read_settings

PARTS = ("loss", "saved", "speed", "growth", "plan")
# Short rows through a wide model, so that the weights and their state make the peak.
_WIDE = "dp=2 sequence_length=256 model_config.hidden_size=1024"
PLANS = (
    "tp=2",
    "tp=2 activation_checkpointing=true precision=bfloat16",
    "tp=2 sequence_parallel=true activation_checkpointing=true",
    "cp=2",
    "cp=2 activation_checkpointing=true",
    "cp=2 activation_checkpointing=true lora.r=8",
    "tp=2 cp=2 sequence_parallel=true activation_checkpointing=true fsdp=true precision=bfloat16",
    "cp=4 activation_checkpointing=true deepspeed=zero3.json precision=bfloat16",
    "cp=2 model_config.model_type=qwen3",
    _WIDE,
    f"{_WIDE} fsdp=true",
    f"{_WIDE} deepspeed=zero2.json",
    f"{_WIDE} deepspeed=zero3.json precision=bfloat16",
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--plans", nargs="+", default=PLANS, help="each is key=value pairs of `train`"
    )
    args = parser.parse_args(argv)
    jobs = {
        "loss": [partial(on_cpu_ranks, 2, 1, loss, args.rounds)],
        "saved": [partial(on_cpu_ranks, tp, 1, saved, cp=4 // tp) for tp in (1, 2)],
        "speed": [partial(on_cpu_ranks, 1, 1, speed, args.rounds, cp=2)],
        "growth": [partial(on_cpu_ranks, 1, 1, growth, cp=2)],
        "plan": [partial(_start_planned, pairs.split()) for pairs in args.plans],
    }
    return max(job() for part in args.only for job in jobs[part])


def llama(**changes: int) -> LlamaConfig:
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 4,
        "vocab_size": 8000,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2**17,
    }
    return LlamaConfig(**sizes | changes, use_cache=False)


def whole_model(**changes: int) -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(llama(**changes)).train()


def say(mesh: tpa.Mesh, text: str) -> None:
    if mesh.rank == 0:
        print(text, flush=True)


def fullest(mesh: tpa.Mesh, work: Callable[[], Any]) -> int:
    return max(mesh.world.gather_objects(peak_memory(work)))


def medians(mesh: tpa.Mesh, steps: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Return each step's median seconds. They take turns, after one round that does not count."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            mesh.world.gather_objects(None)
            start = time.perf_counter()
            step()
            times[name].append(max(mesh.world.gather_objects(time.perf_counter() - start)))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def train_step(
    model: Any, ids: torch.Tensor, call: Callable[..., Any] | None = None
) -> torch.Tensor:
    model.zero_grad()
    found = (call or model)(input_ids=ids, labels=ids).loss
    found.backward()
    return found.detach()


def loss(mesh: tpa.Mesh, rounds: int) -> None:
    """One thin layer, so that the loss is nearly all of the step."""
    sizes = {
        "vocab_size": 128256,
        "num_hidden_layers": 1,
        "intermediate_size": 64,
        "tie_word_embeddings": True,
    }
    model = tpa.parallelize(whole_model(**sizes), mesh)
    ids = torch.randint(128256, (1, 4096))
    # A caller who asks for logits by their number gets the loss from this rank's share of them.
    with_all_logits = partial(model, logits_to_keep=ids.shape[1])
    steps = {
        "in chunks": partial(train_step, model, ids),
        "from all of a rank's logits": partial(train_step, model, ids, with_all_logits),
    }
    check("the loss", *(step() for step in steps.values()), 1e-5)
    times = medians(mesh, steps, rounds)
    gradients = sum(each.nbytes for each in model.parameters())
    for name, step in steps.items():
        model.zero_grad()
        extra = (fullest(mesh, step) - gradients) / 1e6
        memory = f"{extra:.0f} MB beyond weights and gradients"
        say(mesh, f"loss {name}: {memory}, {times[name]:.2f} s a step")


def saved(mesh: tpa.Mesh) -> None:
    whole = whole_model()
    ids = torch.randint(8000, (1, 2048))
    sharded = tpa.parallelize(copy.deepcopy(whole), mesh, sequence_parallel=True)
    own = max(mesh.world.gather_objects(saved_bytes(sharded, ids)))
    ours = saved_bytes(tpa.parallelize(copy.deepcopy(whole), tpa.Mesh()), ids)
    theirs = saved_bytes(whole, ids)
    say(
        mesh,
        f"saved at tp {mesh.tp_size} x cp {mesh.cp_size}: {own / ours:.1%} of one rank's, "
        f"{own / theirs:.1%} of transformers' on one device",
    )


def speed(mesh: tpa.Mesh, rounds: int) -> None:
    whole = whole_model(num_hidden_layers=2)
    ids = torch.randint(8000, (1, 8192))
    one = tpa.parallelize(copy.deepcopy(whole), tpa.Mesh())
    ours = tpa.parallelize(copy.deepcopy(whole), mesh)

    def on_one_rank() -> None:
        if mesh.rank == 0:
            train_step(one, ids)

    steps = {
        "cp 2": partial(train_step, tpa.data_parallel(ours, mesh), ids),
        "one rank": on_one_rank,
    }
    with redirect_stdout(sys.stderr):
        steps["DeepSpeed's Ulysses"] = _ulysses(mesh, copy.deepcopy(whole), ids)
    expected = train_step(one, ids)
    for name in ("cp 2", "DeepSpeed's Ulysses"):
        check(name, steps[name](), expected, 1e-5)
    times = medians(mesh, steps, rounds)
    for name, seconds in times.items():
        say(mesh, f"a step at 8K, {name}: {seconds:.2f} s, {seconds / times['cp 2']:.2f}x ours")


def _ulysses(mesh: tpa.Mesh, model: Any, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return a step of transformers' model under DDP, with Ulysses' attention around SDPA."""
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention
    from transformers import AttentionInterface

    def local(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        heads = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    deepspeed.init_distributed("gloo")
    world = torch.distributed.group.WORLD
    attention = DistributedAttention(local, world, scatter_idx=2, gather_idx=1)

    def ulysses(module: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> tuple[Any, None]:
        by_token = (x.transpose(1, 2) for x in (q, k, v))
        return attention(*by_token, 0), None

    AttentionInterface.register("ulysses", ulysses)
    model.config._attn_implementation = "ulysses"
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    labels = ids.roll(-1, 1)
    labels[:, -1] = -100
    whole = {
        "input_ids": ids,
        "position_ids": torch.arange(ids.shape[1])[None],
        "shift_labels": labels,
    }
    own = {name: x.chunk(mesh.size, 1)[mesh.rank] for name, x in whole.items()}

    def step() -> torch.Tensor:
        model.zero_grad()
        term = wrapped(**own, labels=own["input_ids"], num_items_in_batch=ids.shape[1] - 1).loss
        (term * mesh.size).backward()
        return mesh.world.all_reduce(term.detach())

    return step


def growth(mesh: tpa.Mesh) -> None:
    model = tpa.parallelize(
        whole_model(hidden_size=256, intermediate_size=896, num_hidden_layers=2), mesh
    )
    enable_recomputation(model)

    def peak_at(length: int) -> int:
        return fullest(mesh, partial(train_step, model, torch.randint(8000, (1, length))))

    peak_at(2048)  # warms up
    short = peak_at(2048)
    long = peak_at(20480)
    say(mesh, f"a step's peak at 20K over that at 2K, cp 2: {long / short:.1f}x")


def _start_planned(pairs: list[str]) -> int:
    given = dict(pair.split("=") for pair in pairs)
    tp, cp, dp = (int(given.get(axis, 1)) for axis in ("tp", "cp", "dp"))
    return on_cpu_ranks(tp, dp, planned, pairs, cp=cp)


def planned(mesh: tpa.Mesh, pairs: list[str]) -> None:
    """Compare `plan` with the resident memory that a model and three steps of `train` add."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        settings = _settings_for(pairs, mesh, Path(folder, "config.json"))
        warm_up = copy.copy(settings)
        warm_up.sequence_length = 64
        warm_up.model_config = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
        _build_and_train(mesh, warm_up)
        measured = fullest(mesh, partial(_build_and_train, mesh, settings))
        sizes = RankSizes(settings, config_for(settings, mesh.tp_size), mesh.tp_size)
    step = TrainingStep(sizes, settings, cp=mesh.cp_size, dp=mesh.dp_size, device="cpu")
    error = step.peak(settings.sequence_length).total / measured - 1
    say(mesh, f"plan {error:+.0%} against {measured / 1e6:.0f} MB: {' '.join(pairs)}")


def _settings_for(pairs: list[str], mesh: tpa.Mesh, config_path: Path) -> Settings:
    """Write the model's config, which has to hold any `model_type`, and read the other pairs."""
    overrides = [
        f"model={config_path}",
        "sequence_length=4096",
        "micro_batch_size=2",
        f"batch_size={2 * mesh.dp_size}",
        "steps=3",
    ]
    model_type = "llama"
    for pair in pairs:
        if "model_type" in pair:
            model_type = pair.partition("=")[2]
        else:
            overrides.append(pair)
    config = llama(head_dim=64).to_json_string()
    config_path.write_text(config.replace('"llama"', f'"{model_type}"'))
    return read_settings(None, overrides)


def _build_and_train(mesh: tpa.Mesh, settings: Settings) -> None:
    model = build_model(settings, mesh)[0].train()
    engine_class = DeepSpeedEngine if settings.deepspeed else TorchEngine
    engine = engine_class(model, mesh, settings)
    ids = torch.randint(model.config.vocab_size, (2, settings.sequence_length))
    batch = {"input_ids": ids, "labels": ids, "num_items_in_batch": ids.numel()}
    for _ in range(3):  # DDP's final buckets are first written in the second step
        engine.accumulate(dict(batch), is_last=True)
        engine.step(1e-4)
