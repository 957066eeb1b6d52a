"""`plan`, `verify` and `bench`."""

import pytest
import torch

import tp_attention as tpa
from tests.launch.commands import command
from tests.models import tiny_model, tokens
from tests.ranks import run_ranks, traced
from tp_attention.cache import attention


@torch.no_grad()
def really(mesh, folder, kv_dtype):
    model = tpa.from_pretrained(folder, mesh, torch.bfloat16)
    cache = tpa.ShardedCache(model, 33, 2, getattr(torch, kv_dtype))
    with traced() as calls:
        model(tokens(2, 1), past_key_values=cache)
    return [sum(p.nbytes for p in model.parameters()), cache.nbytes, sum(size for _, _, size in calls)]


@pytest.mark.parametrize(
    ("family", "ranks", "kv_dtype"), [("gemma2", 5, "float8_e4m3fn"), ("olmo2", 3, "bfloat16"), ("llama", 1, "float32")]
)
def test_the_plans_bytes_are_what_is_really_allocated_and_sent(family, ranks, kv_dtype, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    argv = [
        "plan",
        "--model",
        tmp_path,
        "--tp",
        ranks,
        "--batch",
        2,
        "--dtype",
        "bfloat16",
        "--kv-dtype",
        kv_dtype,
        "--json",
    ]

    def at(context):
        plan = command(*argv, "--context", context, "--gpu-memory", "1MiB").json
        rows = [[rank["weight_bytes"], rank["cache_bytes"], rank["sent_bytes_per_token"]] for rank in plan["ranks"]]
        return rows, plan["longest_context"], max(weights + cache for weights, cache, _ in rows)

    rows, longest, _ = at(33)
    assert rows == run_ranks(ranks, really, tmp_path, kv_dtype)
    assert at(longest)[2] <= 2**20 < at(longest + 1)[2]


def test_the_plan_draws_the_heads_and_names_the_sizes_that_balance():
    out = command("plan", "--heads", 16, "--kv-heads", 8, "--layers", 2, "--tp", 12, "--context", 1000).out
    assert ".. .. .# .. .. .. .. .." in out and "--tp 8 " in out and "--tp 16." in out


def misplace_keys():
    original = attention.decode
    attention.decode = lambda layer, q, k, *args: original(layer, q, -k, *args)


def test_verify_passes_and_notices_a_fault_on_the_tuned_path(folder):
    assert command("verify", "--json", ranks=4).json["ok"]
    assert "OK at tp=3" in command("verify", "--model", folder, ranks=3).out
    outcome = command("verify", ranks=2, before=misplace_keys)
    assert outcome.status and "MISMATCH" in outcome.out


def test_bench_reports_each_work_against_its_floor_and_says_when_it_times_one_share(folder):
    argv = ["bench", "--model", folder, "--tokens", 16, "--context", 8, 40, "--repeats", 2]
    rows = command(*argv, "--json", ranks=2).json["results"]
    assert [(row["work"], row["tokens"]) for row in rows] == [
        ("decode", 8),
        ("decode", 40),
        ("prefill", 16),
        ("train", 16),
    ]
    assert all(row["ratio"] == pytest.approx(row["median_ms"] / row["floor_ms"]) for row in rows)
    assert "share of 4, without communication" in command(*argv, "--shard-of", 4, "--kv-dtype", "fp8").out
