"""The real routes stand their trials, and a model is right whichever of them is broken."""

import json
import logging
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module, reload
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers

import tp_attention as tpa
from tests import replay
from tests.launch.commands import command
from tests.models import SMOL, assert_generates, close, gradients, model_pair, tokens
from tests.targets import INTERPRETED, Slow, cases, has_interpreter, slow_unless
from tp_attention.attention.core import attend as core
from tp_attention.inference.graphs import runner
from tp_attention.inference.graphs.decode_trial import DecodeRoute
from tp_attention.kernels import graph, measure, trial, verdicts

FP8 = torch.float8_e4m3fn


def run_apart(target, ranks, work, *args, folder, switch=lambda rank: "1"):
    """In new processes, on machines of their own that have kept no verdicts."""

    def environment(rank):
        return target.environment(ranks, rank) | {
            verdicts.FOLDER: str(folder / str(rank)),
            trial.SWITCH: switch(rank),
        }

    return target.run(ranks, work, *args, apart=True, may_drop=True, env=environment)


@contextmanager
def lines_said():
    """The log's lines, and then the warnings."""
    lines = []
    handler = BufferingHandler(100)
    logging.getLogger("tp_attention").addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lines
    lines += [record.getMessage() for record in handler.buffer]
    lines += [str(each.message) for each in caught if "CUDA graph" in str(each.message)]


def replace(name, make):
    """Put `make(original)` in the place of that name under `tp_attention`."""
    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    owner = import_module(f"tp_attention.{module}")
    for each in owners:
        owner = getattr(owner, each)
    setattr(owner, last, make(getattr(owner, last)))


def negated(original):
    return lambda *args, **kwargs: -original(*args, **kwargs)


def with_negated_results(original):
    return lambda *args, **kwargs: [-x for x in original(*args, **kwargs)]


def with_negated_keys(original):
    return lambda q, k, *args, **kwargs: original(q, -k, *args, **kwargs)


def with_negated_keys_in_16_bits(original):
    def launch(q, k, *args, **kwargs):
        if q.itemsize == 2:
            k = -k
        return original(q, k, *args, **kwargs)

    return launch


def too_large(original):
    def launch(*args, **kwargs):
        from triton.runtime.errors import OutOfResources

        raise OutOfResources(137_216, 101_376, "shared memory")

    return launch


def slowed(original):
    """The interpreter is slow enough by itself."""
    reload(measure)  # with the real clock
    measure._ROUNDS = 1

    def launch(q, *args, **kwargs):
        if q.is_cuda:
            torch.cuda._sleep(50_000_000)
        return original(q, *args, **kwargs)

    return launch


def never_captured(original):
    class Reading(original):
        def __init__(self, work, sibling=None):
            # Reading a value to the host spoils a real capture.
            super().__init__(lambda: work() * work().sum().item(), sibling)

    return Reading


def in_steps_only(change):
    """The graph passes its trial, and goes wrong with the model's step."""

    def make(original):
        def capture(*args, **kwargs):
            working = graph.Graph
            graph.Graph = change(working)
            try:
                return original(*args, **kwargs)
            finally:
                graph.Graph = working

        return capture

    return make


def failing_at_the_end(original):
    def capture(work, sibling=None):
        original(work, sibling)
        raise graph.CaptureError("operation not permitted when stream is capturing")

    return capture


def stale(original):
    class Stale(original):
        def replay(self):
            return super().replay().roll(1, -1)

    return Stale


@dataclass
class Fault:
    place: str  # the name that is replaced
    change: Callable  # from the original to what replaces it
    words: str  # what must be said
    replays: bool = False  # whether steps replay even so


DECODE = "kernels.jit.decode:append_and_attend"
MATVEC = "kernels.jit.matvec:Projection.by_kernel"
ROTARY = "kernels.jit.rotary:rotate"
CAPTURE = "inference.graphs.runner:capture"
FAULTS = {
    "wrong": Fault(DECODE, with_negated_keys, "it differs from its twin"),
    "too large": Fault(DECODE, too_large, "shared memory, Required: 137216"),
    "slow": Fault(DECODE, slowed, "times as long as its twin"),
    "wrong matvec": Fault(MATVEC, negated, "twin of the matvec kernel", replays=True),
    "wrong rotary": Fault(ROTARY, negated, "twin of the rotary kernel", replays=True),
    "no graphs": Fault("kernels.graph:Graph", never_captured, "twin of the CUDA graph"),
    "failed capture": Fault(CAPTURE, in_steps_only(failing_at_the_end), "its capture failed"),
    "wrong replay": Fault(CAPTURE, in_steps_only(stale), "its replay differs"),
}


def with_a_fault(mesh, target, name):
    """The last rank alone has it. Two ranks share a KV head, so each step exchanges queries."""
    if target.interpreted:
        replay.install(tried=True)
    fault = FAULTS[name]
    if mesh.rank == mesh.size - 1:
        replace(fault.place, fault.change)
    model, reference = model_pair(
        mesh, heads=(4, 1), head_dim=16, num_hidden_layers=1, mlp_bias=False
    )
    cache = tpa.ShardedCache(target.put(model), 9)
    ids = tokens(1, 4)
    with lines_said() as lines, replay.counted() as counts:
        text = assert_generates(target, model, reference, {"input_ids": ids}, 4, cache)
    assert (cache.runner.obstacle is None) == fault.replays
    assert (counts["replays"] == 3) == fault.replays
    assert mesh.device.type == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream()
    if mesh.size > 1:  # there the kernel and its twin lay the rows out otherwise
        completions = tpa.Engine(model, 64).generate([ids[0].tolist(), text[0, :5].tolist()], 3)
        expected = [text[0, 4:7].tolist(), text[0, 5:].tolist()]
        assert [each.token_ids for each in completions] == expected
    return [line for line in lines if fault.words in line]


ON_ONE_RANK = [(1, fault) for fault in FAULTS]
ON_ONE_OF_TWO = [(2, "too large"), (2, "failed capture")]
QUICK = [(1, "wrong"), (1, "too large"), (1, "slow"), (1, "failed capture"), (2, "too large")]


@cases(
    "ranks fault",
    interpreted=slow_unless(QUICK, ON_ONE_RANK + ON_ONE_OF_TWO),
    gpu_float32=ON_ONE_RANK + ON_ONE_OF_TWO,
)
def test_a_broken_route_is_named_and_the_tokens_are_right(target, ranks, fault, tmp_path):
    said = run_apart(target, ranks, with_a_fault, fault, folder=tmp_path)
    assert said[0]  # even if another rank has the fault
    if FAULTS[fault].place == DECODE:
        assert sum("twin of the decode kernel" in line for line in said[-1]) == 1


def under_an_inner_autocast(mesh, target):
    """Accelerate wraps `forward` so.

    The runner has then asked about float32 alone, for which the kernel is right.
    """
    if target.interpreted:
        replay.install(tried=True)
    replace(DECODE, with_negated_keys_in_16_bits)
    model, _ = model_pair(mesh, heads=(4, 1), head_dim=16, num_hidden_layers=1)
    target.put(model).forward = torch.autocast(target.device, torch.float16)(model.forward)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ids = target.put(tokens(2, 4))
    with lines_said() as lines:
        ours = model.generate(ids, past_key_values=tpa.ShardedCache(model, 9, 2), **options)
    theirs = model.generate(ids, **options)
    close(torch.stack(ours.logits).float(), torch.stack(theirs.logits).float(), 2e-2)
    return lines


@cases("", interpreted=[()], gpu_float32=[()])
def test_a_step_that_takes_the_twin_is_never_replayed(target, tmp_path):
    (lines,) = run_apart(target, 1, under_an_inner_autocast, folder=tmp_path)
    assert any("without a CUDA graph" in line and "differs from its twin" in line for line in lines)


def training(mesh, target, broken):
    """On padded rows that count as long."""
    if target.interpreted:
        replay.install(tried=True)
    if broken == "flash":
        replace("kernels.jit.flash:attend_spans", with_negated_keys)
    else:
        replace("attention.core.attend:sdpa_backward", with_negated_results)
    core.BLOCK = 4
    dtype = torch.float16 if broken == "flash" else torch.float32
    model, reference = model_pair(mesh, heads=(2, 1), num_hidden_layers=1)
    batch = {
        "input_ids": tokens(2, 9),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long(),
    }
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with lines_said() as lines, torch.autocast(target.device, dtype, enabled=broken == "flash"):
        model.to(target.device)(**target.put(batch)).loss.backward()
    reference(**batch).loss.backward()
    ours = {name: x.cpu() for name, x in gradients(model).items()}
    close(ours, gradients(reference), 2e-2 if broken == "flash" else 1e-4)
    return lines


@cases("broken", ["ops"], interpreted=[Slow(["flash"])], gpu_float32=["ops", "flash"])
def test_training_is_right_with_a_broken_attention_route(target, broken, tmp_path):
    ((line,),) = run_apart(target, 1, training, broken, folder=tmp_path)
    route = "the flash kernel" if broken == "flash" else "PyTorch's attention ops"
    assert route in line and "differs" in line


def switched_off(mesh, target):
    model, reference = model_pair(mesh, heads=(4, 1), head_dim=16, num_hidden_layers=1)
    cache = tpa.ShardedCache(target.put(model), 9)
    cache.chunk_size = 2
    with lines_said():
        assert_generates(target, model, reference, {"input_ids": tokens(1, 4)}, 3, cache)
    assert "TP_ATTENTION_KERNELS=0" in cache.runner.obstacle
    return {route.name: verdict.reason for route, verdict in trial.reached().items()}


@cases("", interpreted=[()], gpu_float32=[()])
def test_the_switch_turns_every_route_off_and_may_be_set_on_one_rank(target, tmp_path):
    off, on = run_apart(target, 2, switched_off, folder=tmp_path, switch=str)
    assert set(off) == {"the decode kernel", "the rotary kernel", "PyTorch's attention ops"}
    assert set(off.values()) == {"TP_ATTENTION_KERNELS=0"}
    assert on["the decode kernel"] == "on another rank, TP_ATTENTION_KERNELS=0"
    assert not on["PyTorch's attention ops"]


def standing(mesh, target, changes):
    if target.interpreted:
        replay.install(tried=True)
    kind = {
        "stored": target.dtype,
        "head_size": 24,
        "heads": 6,
        "kv_heads": 2,
        "spread": 0,
        "rotated": 24,
        "latent": None,
    }
    kind |= dict.fromkeys(["window", "softcap", "pooled"], False) | changes
    route = DecodeRoute(mesh.device, target.dtype, **kind)
    assert trial.why_dropped([route]) in (None, route.why_not())


KINDS = {
    "ring": {"window": True, "softcap": True, "rotated": 12},
    "spread fp8": {"stored": FP8, "spread": 3, "kv_heads": 1, "rotated": 0},
    "pool": {"pooled": True, "window": True, "spread": 2, "kv_heads": 1, "stored": torch.float16},
    "latent": {"latent": 16, "kv_heads": 1, "rotated": 0},
}


@cases("kind", interpreted=[Slow([kind]) for kind in KINDS], gpu_bfloat16=KINDS)
def test_the_decode_kernel_stands_its_trial_with_every_feature(target, kind):
    target._replace(dtype=target.dtype or torch.float32).run(1, standing, KINDS[kind])


def as_on_a_gpu(path):
    """Let the routes stand their real trials, and note in `path` what became of them."""
    from tp_attention.kernels.jit import matvec

    replay.install(tried=True)
    tile = matvec._tile

    def tall_tile(*args):  # the interpreter's time goes by the programs
        _, columns = tile(*args)
        return 256, columns

    matvec._tile = tall_tile
    step = runner.DecodeRunner.step
    steps = []

    def noting(self, *args, **kwargs):
        logits = step(self, *args, **kwargs)
        steps.append(self.obstacle)
        routes = [[route.name, verdict.reason] for route, verdict in trial.reached().items()]
        path.write_text(json.dumps({"obstacles": steps, "routes": routes}))
        return logits

    runner.DecodeRunner.step = noting


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not has_interpreter(), reason="needs Triton's interpreter")
def test_generate_gives_transformers_tokens_for_smollm2_through_the_kernels_and_the_runner(
    tokenizer, tmp_path
):
    prompt = "The sky is"
    count = 3
    argv = ["generate", "--model", SMOL, "--raw", "--json"]
    argv += ["--prompt", prompt, "--max-new-tokens", count]
    result = command(*argv, before=partial(as_on_a_gpu, tmp_path / "seen"), target=INTERPRETED).json

    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = reference.generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=count, do_sample=False
    )
    assert result["token_ids"] == expected[0, -count:].tolist()
    seen = json.loads((tmp_path / "seen").read_text())
    assert seen["obstacles"] == [None] * (count - 1)
    used = {name for name, reason in seen["routes"] if reason is None}
    assert used >= {"the decode kernel", "the matvec kernel", "the rotary kernel", "the CUDA graph"}
    assert {name for name, reason in seen["routes"] if reason} == {"chained launches"}
