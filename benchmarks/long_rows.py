"""Training on long rows, on CPU ranks with one thread each: the loss, context parallelism, and what `plan` predicts."""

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
from transformers import AutoModelForCausalLM, LlamaConfig

import tp_attention as tpa
from benchmarks.common import check, on_cpu_ranks, peak_memory
from benchmarks.training_memory import saved_bytes
from tp_attention.hf.compat import enable_recomputation
from tp_attention.hf.running.loss import forward_with_split_logits
from tp_attention.launch.planning.peak import Share, Step
from tp_attention.launch.training.engines import DeepSpeedEngine, TorchEngine
from tp_attention.launch.training.model import build_model, config_for
from tp_attention.launch.training.settings import read_settings

PARTS = ("loss", "saved", "speed", "growth", "plan")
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
    "dp=2 sequence_length=256 model_config.hidden_size=1024",
    "dp=2 sequence_length=256 model_config.hidden_size=1024 fsdp=true",
    "dp=2 sequence_length=256 model_config.hidden_size=1024 deepspeed=zero2.json",
    "dp=2 sequence_length=256 model_config.hidden_size=1024 deepspeed=zero3.json precision=bfloat16",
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
        "loss": [(2, 1, 1, loss, args.rounds)],
        "saved": [(1, 4, 1, saved), (2, 2, 1, saved)],
        "speed": [(1, 2, 1, speed, args.rounds)],
        "growth": [(1, 2, 1, growth)],
        "plan": [(*_layout(pairs.split()), planned, pairs.split()) for pairs in args.plans],
    }
    return max(
        on_cpu_ranks(tp, dp, *work, cp=cp) for part in args.only for tp, cp, dp, *work in jobs[part]
    )


def llama(**changes: int) -> LlamaConfig:
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 4,
        "vocab_size": 8000,
    }
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 2**17}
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
    """Seconds. They take turns, after one round that does not count."""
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
    model, ids = tpa.parallelize(whole_model(**sizes), mesh), torch.randint(128256, (1, 4096))
    steps = {
        "in chunks": partial(train_step, model, ids),
        "from all of a rank's logits": partial(
            train_step, model, ids, partial(forward_with_split_logits, model)
        ),
    }
    check("the loss", *(step() for step in steps.values()), 1e-5)
    times, gradients = medians(mesh, steps, rounds), sum(each.nbytes for each in model.parameters())
    for name, step in steps.items():
        model.zero_grad()
        extra = (fullest(mesh, step) - gradients) / 1e6
        say(
            mesh,
            f"loss {name}: {extra:.0f} MB beyond weights and gradients, {times[name]:.2f} s a step",
        )


def saved(mesh: tpa.Mesh) -> None:
    whole, ids = whole_model(), torch.randint(8000, (1, 2048))
    own = max(
        mesh.world.gather_objects(
            saved_bytes(tpa.parallelize(copy.deepcopy(whole), mesh, True), ids)
        )
    )
    ours, theirs = (
        saved_bytes(tpa.parallelize(copy.deepcopy(whole), tpa.Mesh()), ids),
        saved_bytes(whole, ids),
    )
    layout = f"tp {mesh.tp_size} x cp {mesh.cp_size}"
    say(
        mesh,
        f"saved at {layout}: {own / ours:.1%} of one rank's, {own / theirs:.1%} of transformers' on one device",
    )


def speed(mesh: tpa.Mesh, rounds: int) -> None:
    whole, ids = whole_model(num_hidden_layers=2), torch.randint(8000, (1, 8192))
    one, ours = (
        tpa.parallelize(copy.deepcopy(whole), tpa.Mesh()),
        tpa.parallelize(copy.deepcopy(whole), mesh),
    )
    steps = {
        "cp 2": partial(train_step, tpa.data_parallel(ours, mesh), ids),
        "one rank": lambda: train_step(one, ids) if mesh.rank == 0 else None,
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
    """Its attention around SDPA, in transformers' model under DDP."""
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention
    from transformers import AttentionInterface

    def local(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads, is_causal=True, enable_gqa=True
        ).transpose(1, 2)

    deepspeed.init_distributed("gloo")
    attention = DistributedAttention(
        local, torch.distributed.group.WORLD, scatter_idx=2, gather_idx=1
    )
    AttentionInterface.register(
        "ulysses",
        lambda _, q, k, v, *__, **___: (
            attention(*(x.transpose(1, 2) for x in (q, k, v)), 0),
            None,
        ),
    )
    model.config._attn_implementation = "ulysses"
    wrapped, labels = torch.nn.parallel.DistributedDataParallel(model), ids.roll(-1, 1)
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
    peaks = [
        fullest(mesh, partial(train_step, model, torch.randint(8000, (1, n))))
        for n in (2048, 2048, 20480)
    ]
    say(mesh, f"a step's peak at 20K over that at 2K, cp 2: {peaks[2] / peaks[1]:.1f}x")


def _layout(pairs: list[str]) -> list[int]:
    given = dict(pair.split("=") for pair in pairs)
    return [int(given.get(axis, 1)) for axis in ("tp", "cp", "dp")]


def planned(mesh: tpa.Mesh, pairs: list[str]) -> None:
    """The resident memory that building the model and three steps of `train` add to a process that has warmed up."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        kind = next((pair.partition("=")[2] for pair in pairs if "model_type" in pair), "llama")
        text = llama(head_dim=64).to_json_string().replace('"llama"', f'"{kind}"')
        (path := Path(folder, "config.json")).write_text(text)
        usual = [
            f"model={path}",
            "sequence_length=4096",
            "micro_batch_size=2",
            f"batch_size={2 * mesh.dp_size}",
            "steps=3",
        ]
        settings = read_settings(None, usual + [pair for pair in pairs if "model_type" not in pair])
        warm_up = copy.copy(settings)
        warm_up.sequence_length, warm_up.model_config = (
            64,
            {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64},
        )

        def run(settings: Any) -> None:
            model = build_model(settings, mesh)[0].train()
            engine = (DeepSpeedEngine if settings.deepspeed else TorchEngine)(model, mesh, settings)
            ids = torch.randint(model.config.vocab_size, (2, settings.sequence_length))
            for _ in range(3):  # DDP's final buckets are first written in the second
                engine.accumulate(
                    {"input_ids": ids, "labels": ids, "num_items_in_batch": ids.numel()},
                    is_last=True,
                )
                engine.step(1e-4)

        run(warm_up)
        measured = fullest(mesh, partial(run, settings))
        share = Share(settings, config_for(settings, mesh.tp_size), mesh.tp_size)
    peak = Step(share, settings, mesh.cp_size, mesh.dp_size, "cpu").peak(settings.sequence_length)
    say(
        mesh,
        f"plan {peak.total / measured - 1:+.0%} against {measured / 1e6:.0f} MB: {' '.join(pairs)}",
    )
