"""The prepared decode step of a CPU, against transformers."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import tp_attention as tpa
from tests.hf.test_hosted import assert_engine_scores
from tests.kernels.test_fallbacks import run_apart
from tests.models import assert_generates, left_padded, model_pair, tokens
from tests.ranks import run_ranks
from tests.targets import CPU
from tp_attention.inference.steps.on_cpu import CpuLayers
from tp_attention.kernels import trial
from tp_attention.kernels.arrays.attention import TableAttention
from tp_attention.kernels.arrays.route import ArraysRoute

LAYERS = 2
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}


@contextmanager
def counted(owner):
    trial.passes(ArraysRoute(torch.device("cpu"), torch.float32))  # so that its calls do not count
    with mock.patch.object(owner, "__call__", autospec=True, side_effect=owner.__call__) as calls:
        yield calls


def usual_steps(mesh, family, changes):
    """Rows of a cache and of a pool, of which some are long enough to be read in blocks."""
    model, reference = model_pair(mesh, family, (6, 3), max_position_embeddings=512, **changes)
    long = tokens(1, 300)[0].tolist()
    for batch in ({"input_ids": tokens(1, 5)}, left_padded(300, (0, 290, 7))):
        cache = tpa.ShardedCache(model, 310, 4)
        with counted(TableAttention) as tables:
            assert_generates(CPU, model, reference, batch, 4, cache)
        assert tables.call_count == 3 * LAYERS

    prompts = [[*long, 5], [*long, 6, 7], long[:270], [9], long[1:40]]
    with counted(TableAttention) as tables:
        assert_engine_scores(CPU, model, reference, prompts, max_tokens=1024)
    assert tables.call_count == 2 * LAYERS


@pytest.mark.parametrize(
    "ranks, family, changes",
    [
        (1, "llama", {"rope_parameters": YARN, "hidden_size": 192, "intermediate_size": 200}),
        (2, "qwen3", {"sliding_window": 400}),
        (3, "phi3", {"sliding_window": None}),
    ],
)
def test_numpy_takes_the_usual_step(ranks, family, changes):
    run_ranks(ranks, usual_steps, family, changes)


def unusual_steps(mesh, family, kv_heads, expected_tables):
    model, reference = model_pair(mesh, family, (4, kv_heads))
    cache = tpa.ShardedCache(model, 12, 2)
    with counted(CpuLayers) as steps, counted(TableAttention) as tables:
        assert_generates(CPU, model, reference, left_padded(4, (0, 1)), 4, cache)
        assert_engine_scores(CPU, model, reference, [[1, 2, 3, 4], [1, 2, 5]])
    assert (steps.call_count, tables.call_count) == (5, expected_tables)


def test_the_layers_attend_themselves_once_a_window_hides_tokens():
    run_ranks(2, unusual_steps, "qwen2", 2, 2 * LAYERS)


def test_the_layers_attend_themselves_where_ranks_share_a_kv_head():
    run_ranks(2, unusual_steps, "llama", 1, 0)


def hooked_in_mid_call(mesh):
    model, reference = model_pair(mesh, heads=(4, 2))
    seen = []

    def processor(ids, scores):
        if ids.shape[1] == 11 and mesh.rank == 0:
            model.model.norm.register_forward_hook(lambda *_: seen.append(1))
        return scores

    cache = tpa.ShardedCache(model, 16, 2)
    with counted(CpuLayers) as steps:
        assert_generates(
            CPU, model, reference, left_padded(), 6, cache, logits_processor=[processor]
        )
    return steps.call_count, len(seen)


def test_a_hook_that_one_rank_registers_between_two_steps_runs_from_then_on():
    assert run_ranks(2, hooked_in_mid_call) == [(2, 3), (5, 0)]


def with_a_wrong_product(mesh, target):
    model, reference = model_pair(mesh, heads=(4, 2))
    with mock.patch("numpy.dot", lambda x, weight, out: out.fill(1)), counted(CpuLayers) as steps:
        assert_generates(CPU, model, reference, left_padded(), 3, tpa.ShardedCache(model, 16, 2))
    return steps.call_count


def test_the_modules_take_the_step_if_numpy_fails_its_trial(tmp_path):
    assert run_apart(CPU, 2, with_a_wrong_product, folder=tmp_path) == [0, 0]


def extreme_gates(mesh):
    model, reference = model_pair(mesh, heads=(4, 2))
    with torch.no_grad():
        for each in (model, reference):
            each.model.layers[0].mlp.gate_proj.bias[:2] = -1e4
    warnings.simplefilter("error", RuntimeWarning)
    with counted(CpuLayers) as steps:
        assert_generates(CPU, model, reference, left_padded(), 3, tpa.ShardedCache(model, 16, 2))
    return steps.call_count


def test_a_gate_whose_exponential_overflows_is_zero_and_gives_no_warning():
    assert run_ranks(1, extreme_gates) == [2]
