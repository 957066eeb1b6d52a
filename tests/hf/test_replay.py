"""Decode steps that replay: from a CUDA graph, or from a recording in Triton's interpreter."""

import os
import time
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import tp_attention as tpa
from tests import replay
from tests.models import assert_generates, left_padded, model_pair, tokens
from tests.targets import Exhaustive, Slow, cases
from tp_attention.kernels import graph
from tp_attention.kernels.transfer import HostCopy
from tp_attention.parallel import CollectiveError

FP8 = torch.float8_e4m3fn


@contextmanager
def reasons_given():
    reasons = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield reasons
    reasons += [str(each.message) for each in caught if "without a CUDA graph" in str(each.message)]


def replayed(mesh, target, family, path):
    head_dim = 64 if target.device == "cuda" else 8
    model, reference = model_pair(mesh, family, (4, 1), head_dim=head_dim)
    cache = tpa.ShardedCache(target.put(model), 30, 3)
    padded = left_padded(11)
    cache.chunk_size = 4
    with replay.counted() as counts, reasons_given() as reasons:
        text = assert_generates(target, model, reference, padded, 4, cache)
        cache.save(path)
        cache.reset()
        with torch.inference_mode():
            assert_generates(target, model, reference, left_padded(7, (2, 0)), 3, cache)
        cache.load(path)
        mask = torch.cat([padded["attention_mask"], torch.ones(2, 4, dtype=torch.long)], 1)
        longer = {"input_ids": text, "attention_mask": mask}
        assert_generates(target, model, reference, longer, 2, cache)
        counts_when_padded = dict(counts)
        cache.reset()
        one_unpadded_row = {"input_ids": tokens(1, 3)}
        assert_generates(target, model, reference, one_unpadded_row, 4, cache)
    assert not reasons
    if target.replays:
        assert counts_when_padded == {"captures": 1, "replays": 7}
        assert counts == {"captures": 2, "replays": 10}


@cases(
    "ranks family",
    interpreted=[Slow((1, "gemma2")), (2, "qwen2")],
    gpu=[(1, "llama"), (1, "gemma2")],
    gpu_float32=[(3, "qwen2")],
    gpu_bfloat16=[(2, "gemma2")],
)
def test_steps_replay_and_a_later_call_on_the_same_cache_captures_nothing(
    target, ranks, family, tmp_path
):
    target.run(ranks, replayed, family, tmp_path / "cache")


def prepared(mesh, target, family, rows):
    from tp_attention.inference.steps import by_kernels

    model, reference = model_pair(mesh, family, (4, 2), head_dim=16)
    cache = tpa.ShardedCache(target.put(model), 9, rows)
    batch = {"input_ids": tokens(rows, 4)}

    def is_prepared():
        with mock.patch.object(by_kernels, "run_layers", wraps=by_kernels.run_layers) as steps:
            assert_generates(target, model, reference, batch, 2, cache)
        return steps.called

    assert is_prepared() or not target.replays
    for each in (model, reference):
        each.model.layers[0].post_attention_layernorm.register_forward_hook(
            lambda _, args, out: out * 2
        )
    assert not is_prepared()


@cases(
    "ranks family rows",
    interpreted=[(1, "llama", 1), (2, "llama", 1), (2, "qwen3", 3), (1, "phi3", 1)],
    gpu=[(1, "llama", 1), (1, "qwen3", 3)],
    gpu_bfloat16=[(2, "llama", 1), (2, "phi3", 2), (1, "mistral", 1)],
)
def test_a_step_runs_on_bare_weights_unless_a_layer_is_watched(target, ranks, family, rows):
    target.run(ranks, prepared, family, rows)


def beams_and_fp8(mesh, target):
    model, reference = model_pair(mesh, "qwen2", (4, 1), head_dim=64)
    ids = tokens(1, 7)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for_beams = tpa.ShardedCache(target.put(model), 12, 2)
    in_fp8 = tpa.ShardedCache(model, 12, 1, FP8)
    with replay.counted() as counts:
        beams = model.generate(
            target.put(ids), max_new_tokens=4, num_beams=2, past_key_values=for_beams
        )
        out = model.generate(target.put(ids), past_key_values=in_fp8, **options)
    if not target.is_narrow:
        assert torch.equal(beams.cpu(), reference.generate(ids, max_new_tokens=4, num_beams=2))
    exact = reference(out.sequences[:, :-1].cpu()).logits[0, -4:]
    assert 0 < (torch.cat(out.logits).cpu() - exact).norm() < 0.1 * exact.norm()
    assert not target.replays or counts["replays"] == 6


@cases("", interpreted=[()], gpu=[()])
def test_beams_and_an_fp8_cache_replay_too(target):
    target.run(1, beams_and_fp8)


def changes(mesh, target):
    import peft

    model, reference = model_pair(mesh, heads=(4, 1), head_dim=16, num_hidden_layers=1)
    cache = tpa.ShardedCache(target.put(model), 9)
    batch = {"input_ids": tokens(1, 4)}

    def captures():
        with replay.counted() as counts:
            assert_generates(target, model, reference, batch, 2, cache)
        assert counts["replays"]
        return counts["captures"]

    assert (captures(), captures()) == (1, 0)
    model(**target.put(batch), output_hidden_states=True)
    captures()
    for each in (model, reference):
        each.lm_head.weight.data = each.lm_head.weight.data.flip(0)
    assert captures() == 1
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = tpa.get_peft_model(model, config)
    reference = peft.get_peft_model(reference, config).eval()
    tpa.load_full_state_dict(model, reference.state_dict())
    assert (captures(), captures()) == (1, 0)
    with model.disable_adapter(), reference.disable_adapter():
        assert captures() == 1
    for each in (model, reference):
        each.get_base_model().model.layers[0].self_attn.v_proj.scaling["default"] = 3.0
    assert captures() == 1


@pytest.mark.skipif(not find_spec("peft"), reason="needs PEFT")
@cases("", interpreted=[()], gpu_float32=[()])
def test_new_weights_and_adapters_are_captured_anew_and_hidden_states_end_nothing(target):
    target.run(1, changes)


class Reading(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(x) + 0 * x.sum().item()


def obstacles(mesh, target):
    model, reference = model_pair(mesh, heads=(4, 1), head_dim=16, num_hidden_layers=1)
    cache = tpa.ShardedCache(target.put(model), 9)
    batch = {"input_ids": tokens(1, 4)}

    def said(cache=cache, **options):
        with reasons_given() as reasons:
            for _ in range(2):
                assert_generates(target, model, reference, batch, 2, cache, **options)
        (reason,) = reasons
        return reason

    assert "DynamicCache is no tpa.ShardedCache" in said(None)
    assert "hidden states" in said(output_hidden_states=True)
    with model.model.norm.register_forward_hook(lambda *_: None):
        assert "model.norm has a forward hook" in said()
    with register_module_forward_hook(lambda *_: None):
        assert "global forward hook" in said()
    mesh.check = True
    assert "check=True" in said()
    mesh.check = False
    model.model.layers[0].mlp.act_fn = Reading()
    assert "its capture failed" in said()
    assert mesh.device.type == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream()
    model.model.layers[0].mlp.act_fn = torch.nn.SiLU()
    with replay.counted() as counts:
        model.generate(**target.put(batch), max_new_tokens=2, do_sample=True, past_key_values=cache)
    assert counts["replays"]


@cases("", interpreted=[()], gpu_float32=[()])
def test_each_reason_for_decoding_without_a_graph_is_said_once_and_a_failed_capture_harms_nothing(
    target,
):
    target.run(1, obstacles, apart=True)  # a failed capture could spoil the cases after it


def stalled(mesh, target, options):
    model = target.put(model_pair(mesh, heads=(4, 2), head_dim=16, num_hidden_layers=1)[0])
    cache = tpa.ShardedCache(model, 9)
    ids = target.put(tokens(1, 4))
    model.generate(ids, max_new_tokens=2, past_key_values=cache)
    cache.reset()
    mesh.timeout = 1
    start = time.monotonic()
    if target.device == "cpu" and options:  # where a replay is over when it returns
        graph.Graph.is_done = lambda _: False
    elif target.device == "cpu":
        HostCopy.is_done = lambda _: cache.get_seq_length() == ids.shape[1]
    elif mesh.rank == 1:
        graph.Graph.replay = lambda _: os._exit(time.sleep(20) or 0)
    with pytest.raises(
        CollectiveError, match=r"decode step among ranks \[0, 1\] failed.*within 1 s"
    ):
        model.generate(ids, max_new_tokens=2, past_key_values=cache, **options)
    mesh.close()
    return time.monotonic() - start


@cases("reads_device", interpreted=[False, True], gpu_float32=[False, Exhaustive([True])])
def test_the_timeout_bounds_a_replay_that_waits_for_a_stalled_peer(target, reads_device):
    options = {"no_repeat_ngram_size": 2} if reads_device else {}
    assert target.run(2, stalled, options, may_die=True, closes=False)[0] < 20
