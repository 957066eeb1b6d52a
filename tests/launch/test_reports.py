"""`plan`, `verify` and `bench`."""

import os
import re
import sys
from functools import partial
from itertools import product

import pytest
import torch

import tp_attention as tpa
from tests import replay
from tests.launch.commands import command, finish, start, with_quick_rates
from tests.models import tiny_model, tokens
from tests.ranks import run_ranks, traced
from tests.targets import Exhaustive, Slow, cases, has_interpreter
from tp_attention.attention import cached
from tp_attention.inference.steps import cpu_attention
from tp_attention.launch.ranks import host_store


@torch.no_grad()
def measured_bytes(mesh, folder, kv_dtype):
    """Return the bytes of this rank's weights, of its cache, and that it sends in a step."""
    model = tpa.from_pretrained(folder, mesh, torch.bfloat16)
    cache = tpa.ShardedCache(model, 33, 2, getattr(torch, kv_dtype))
    with traced() as calls:
        model.generate(tokens(2, 1), past_key_values=cache, max_new_tokens=1)
    calls = [call for call in calls if call[2] != len(torch.get_rng_state())]  # shared once a call
    return [
        sum(p.nbytes for p in model.parameters()),
        cache.nbytes,
        sum(size for _, _, size in calls),
    ]


@pytest.mark.parametrize(
    ("family", "ranks", "cp", "kv_dtype"),
    [
        ("gemma2", 5, 1, "float8_e4m3fn"),
        ("olmo2", 3, 1, "bfloat16"),
        ("llama", 1, 1, "float32"),
        ("qwen2", 3, 2, "float32"),
    ],
)
def test_the_plans_bytes_are_what_is_really_allocated_and_sent(
    family, ranks, cp, kv_dtype, tmp_path
):
    tiny_model(family).save_pretrained(tmp_path)
    argv = ["plan", "--model", tmp_path, "--tp", ranks, "--cp", cp, "--batch", 2, "--json"]
    argv += ["--dtype", "bfloat16", "--kv-dtype", kv_dtype, "--gpu-memory", "1MiB"]

    def on_fullest_rank(context):
        by_rank = command(*argv, "--context", context).json["ranks"]
        return max(rank["weight_bytes"] + rank["cache_bytes"] for rank in by_rank)

    plan = command(*argv, "--context", 33).json
    planned = [
        [rank["weight_bytes"], rank["cache_bytes"], rank["sent_bytes_per_token"]]
        for rank in plan["ranks"]
    ]
    assert planned * cp == run_ranks(ranks * cp, measured_bytes, tmp_path, kv_dtype, cp=cp)
    longest = plan["longest_context"]
    assert on_fullest_rank(longest) <= 2**20 < on_fullest_rank(longest + 1)


def test_the_plan_draws_the_heads_and_names_the_sizes_that_balance():
    shape = ["--heads", 16, "--kv-heads", 8, "--layers", 2]
    out = command("plan", *shape, "--tp", 12, "--context", 1000).out
    assert ".. .. .# .. .. .. .. .." in out
    assert "--tp 8 " in out
    assert "--tp 16." in out


def misplace_keys():
    original = cached.decode
    cached.decode = lambda q, k, *args: original(q, -k, *args)
    cpu_attention.prepare_rotation = lambda *_: lambda: None


def test_verify_passes_and_notices_a_fault_in_decoding(folder):
    assert command("verify", "--json", ranks=4).json["ok"]
    assert "OK at tp=3" in command("verify", "--model", folder, ranks=3).out
    outcome = command("verify", ranks=2, before=misplace_keys)
    assert outcome.status and "MISMATCH" in outcome.out


def misplace_keys_in_16_bits():
    original = cached.decode
    cached.decode = lambda q, k, *args: original(q, -k if k.itemsize == 2 else k, *args)


def test_verify_runs_each_work_in_the_models_dtype_and_notices_a_fault_that_only_that_has(
    offline_folder,
):
    argv = "verify", "--model", offline_folder, "--dtype", "bfloat16"
    report = command(*argv, "--json", ranks=2).json
    assert report["ok"]
    assert len(report["works"]) == 8
    assert all(work["error"] > 1e-4 for work in report["works"])
    in_bfloat16 = [route for route in report["routes"] if route["call"].startswith("bfloat16")]
    used = [route for route in in_bfloat16 if route["used"]]
    assert used
    for route in used:
        assert route["ranks"] == [0, 1]
        assert route["error"] > 0
        assert route["speedup"]

    outcome = command(*argv, before=misplace_keys_in_16_bits)
    assert outcome.status == 3 and "MISMATCH" in outcome.out
    assert re.search(r"the decode kernel .* dropped: Triton needs a GPU", outcome.out)


def with_a_wrong_matvec(folder):
    from tp_attention.kernels.jit.matvec import Projection

    os.environ["TP_ATTENTION_CACHE"] = str(folder)
    replay.install(tried=True)
    Projection.by_kernel = lambda self, x: -self.by_twin(x)


@cases("", interpreted=[Slow(())], gpu_bfloat16=[()])
def test_verify_reaches_every_kernel_and_reports_one_that_is_dropped(target, tmp_path):
    if target.device == "cpu" and not (target.interpreted and has_interpreter()):
        pytest.skip("needs a GPU or Triton's interpreter")
    model = tiny_model(heads=(2, 1), head_dim=16, num_hidden_layers=1, max_position_embeddings=32)
    model.save_pretrained(tmp_path)
    before = partial(with_a_wrong_matvec, tmp_path / "verdicts") if target.interpreted else None
    argv = ["verify", "--model", tmp_path, "--dtype", "float16", "--json"]
    report = command(*argv, before=before, target=target).json
    assert report["ok"]
    used = {
        (each["route"], word)
        for each in report["routes"]
        if each["used"]
        for word in each["call"].split(", ")
    }
    assert used >= {
        ("the decode kernel", "stored=float16"),
        ("the decode kernel", "pooled"),
        ("the flash kernel", "backward"),
        ("the rotary kernel", "float16"),
        ("PyTorch's attention ops", "float16"),
        ("the CUDA graph", "this model's decode step"),
    }
    assert any(
        "float8" in each["call"] or "fp8" in (each["why"] or "") for each in report["routes"]
    )
    matvecs = [each for each in report["routes"] if each["route"] == "the matvec kernel"]
    assert matvecs
    for route in matvecs:
        assert route["used"] != target.interpreted
        assert route["error"] is not None


@cases("ranks", gpu_float32=[Exhaustive([2])])
def test_verify_passes_in_processes_that_then_exit_by_themselves(target, ranks):
    _store, shared = host_store(ranks)
    visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}
    argv = [sys.executable, "-m", "tp_attention", "verify", "--json", "--device", target.device]
    processes = []
    for rank in range(ranks):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} | target.environment(ranks, rank)
        processes.append(start(*argv, **(shared | visible | own)))
    outcomes = [finish(process) for process in processes]
    assert outcomes[0].json["ok"]
    for outcome in outcomes:
        assert outcome.status == 0
        assert "CUDA graph" not in outcome.err


@cases("ranks", [2], gpu_bfloat16=[1])
def test_bench_reports_each_work_against_its_floor_and_says_when_it_times_one_share(
    target, ranks, offline_folder
):
    argv = ["bench", "--model", offline_folder, "--tokens", 16, "--context", 8, 40, "--repeats", 2]
    result = command(*argv, "--json", ranks=ranks, before=with_quick_rates, target=target).json
    rows = result["results"]
    assert [(row["work"], row["tokens"]) for row in rows] == [
        ("decode", 8),
        ("decode", 40),
        ("prefill", 16),
        ("train", 16),
    ]
    assert all(
        0 < row["quartiles_ms"][0] <= row["median_ms"] <= row["quartiles_ms"][1] for row in rows
    )

    # By hand, for hidden size 36, 6/2 heads of 8, an MLP of 50, 258 tokens, and one of two layers
    # with a window of 5.
    itemsize = getattr(torch, result["dtype"]).itemsize
    layer = (36 * (48 + 16 + 16 + 48 + 3 * 50) + 48 + 16 + 16) / ranks + 36 + 2 * 36 + 2 * 8
    head = 258 * 36 / ranks
    vector = 2 * 16 / ranks
    read = (2 * layer + head + vector * (5 + 40 + 19)) * itemsize
    pairs = sum(position + min(position, 5) for position in range(1, 17))
    flops = 16 * 2 * 2 * layer + 4 * 48 / ranks * pairs
    # The floor is the slowest rank's, and the rates are rank 0's.
    floors = [row["floor_ms"] / 1e3 for row in rows]
    assert floors[1] * result["copy_bytes_per_second"] >= 0.999 * read
    assert floors[0] / floors[1] == pytest.approx(1 - 32 * vector * itemsize / read)
    assert floors[3] / floors[2] == pytest.approx(3 * (flops + 16 * 2 * head) / (flops + 2 * head))

    transports = [(row["bytes"], row["transport"]) for row in result["transports"]]
    scaled_sizes = [row["tp"] for row in result["scaling"]]
    if ranks == 1:
        assert transports == scaled_sizes == []
    else:
        carriers = ["shared memory", "gloo"] if target.device == "cpu" else ["NCCL"]
        assert transports == list(product([36 * itemsize, 16 * 36 * itemsize], carriers))
        assert scaled_sizes == [1, 1, 1, 2, 2, 2]
    assert all(row["median_ms"] > 0 for row in result["transports"] + result["scaling"])

    argv += ["--shard-of", 4, "--kv-dtype", "fp8"]
    share = command(*argv, before=with_quick_rates, target=target).out
    assert "share of 4, without communication" in share


@pytest.mark.slow
def test_transports_are_timed_without_the_model_which_need_not_fit():
    job = ["--shape", "llama-3-70b", "--tokens", 2, "--repeats", 1, "--json"]
    result = command("bench", "--work", "transports", *job, ranks=2).json
    assert result["results"] == []
    assert {row["bytes"] for row in result["transports"]} == {4 * 8192, 8 * 8192}


def test_a_training_plan_names_a_layout_that_it_then_finds_to_fit():
    pytest.importorskip("deepspeed")
    shape = "plan", "--shape", "llama-3-8b", "--json", "--train"
    plan = command(*shape, "llama-3-8b.yaml").json  # whose data does not exist
    assert (plan["tp"], plan["context"]) == (8, 8192)
    assert 16e9 < plan["state_bytes"] < plan["peak_bytes"]
    for best in (plan["best"], plan["best_with_offload"]):
        keys = [f"{key}={value}" for key, value in best["settings"].items()]
        again = command(*shape, *keys, "--context", best["longest_context"]).json
        assert again["longest_context"] == best["longest_context"] > plan["longest_context"]
        assert again["on_host_bytes"] == best["on_host_bytes"]
        assert 0.89 < again["peak_bytes"] / 80 / 2**30 <= 0.9
    assert "offload_activations=true" in command("plan", "--train", "--heads", 6, "--cp", 3).out
    offload_alone = ["offload_activations=true", "activation_checkpointing=false"]
    for arguments, cause in [
        (["--train", "fdsp=true"], "did you mean 'fsdp'"),
        (["--train", *offload_alone], "set that to true"),
        (["--dp", 2], "--dp goes with --train"),
    ]:
        assert cause in command("plan", "--heads", 6, *arguments).err


@pytest.mark.slow
def test_verify_and_generate_take_cp(offline_folder):
    assert command("verify", "--cp", 2, "--json", ranks=4).json["ok"]
    ask = "generate", "--model", offline_folder, "--prompt", "why", "--max-new-tokens", 6, "--json"
    assert command(*ask, "--cp", 3, ranks=3).json["token_ids"] == command(*ask).json["token_ids"]
    assert "cp=3 × dp=1 does not fit the 2 ranks" in command(*ask, "--cp", 3, ranks=2).err
