from functools import partial

import pytest
import torch

import tp_attention as tpa
from tests.models import cast, close, gradients, left_padded, model_pair, tiny_model, tokens
from tests.ranks import run_ranks, traced
from tests.targets import cases
from tp_attention.parallel.loss import scores


def plain(model, batch, temperature=1.0):
    logits = model(**batch).logits[:, :-1].float() / temperature
    return logits.log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]


def scored(mesh, target, family, split):
    model, reference = model_pair(mesh, family, (6, 1), sequence_parallel=split, head_dim=16)
    batch, weights = left_padded(), torch.randn(2, 8) * left_padded()["attention_mask"][:, :-1]
    whole, scores.CHUNK = scores.CHUNK, 200
    found = tpa.token_logprobs(target.put(model), **target.put(batch), temperature=0.7)
    scores.CHUNK = whole
    (found * weights.to(found.device)).sum().backward()
    assert found.dtype == torch.float32

    def expected(dtype, part):
        twin = cast(reference, dtype)
        (out := plain(twin, batch, 0.7) * weights).sum().backward()
        return (out, gradients(twin))[part]

    target.check(found.cpu() * weights, partial(expected, part=0))
    target.check(tpa.full_gradients(model), partial(expected, part=1))


@cases(
    "ranks family split",
    [(1, "llama", False), (3, "gemma2", True), (2, "granite", False)],
    gpu=[(1, "gemma2", False)],
    gpu_bfloat16=[(2, "granite", True)],
)
def test_log_probabilities_and_their_gradients_match_transformers(target, ranks, family, split):
    target.run(ranks, scored, family, split)


def wrapped(mesh, wrapper):
    model, reference = model_pair(mesh, tie_word_embeddings=True)
    rows, scores.CHUNK = [tokens(1, 5 + 9 * replica, replica) for replica in range(2)], 200
    if wrapper == "zero":
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
        }
        config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0}
        engine = tpa.initialize_deepspeed(model=model, config=config)[0]
        engine.backward(tpa.token_logprobs(engine, rows[mesh.dp_rank]).mean())
    else:
        engine = tpa.data_parallel(model, mesh, shard=wrapper == "fsdp")
        tpa.token_logprobs(engine, rows[mesh.dp_rank]).mean().backward()
    sum(plain(reference, {"input_ids": ids}).mean() / 2 for ids in rows).backward()
    found = tpa.full_gradients(engine)
    close({name: found[name] for name in gradients(reference)}, gradients(reference))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "zero"])
def test_it_goes_through_any_wrapper_though_the_replicas_lengths_differ(wrapper):
    if wrapper == "zero":
        pytest.importorskip("deepspeed")
    run_ranks(4, wrapped, wrapper, tp=2)


def small(mesh):
    model, scores.CHUNK = model_pair(mesh, vocab_size=5000)[0], 10_000
    with torch.profiler.profile(profile_memory=True) as profile, traced() as calls:
        tpa.token_logprobs(model, tokens(1, 250)).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 250 * 2500
    assert [size for name, _, size in calls if name == "all_gather"] == [2 * 249 * 4]
    assert tpa.token_logprobs(model, tokens(3, 1)).shape == (3, 0)


def test_no_rank_holds_all_the_logits_and_two_numbers_a_token_are_sent():
    run_ranks(2, small)


def test_an_unsharded_model_and_a_temperature_of_zero_are_refused():
    with pytest.raises(ValueError, match="from_pretrained"):
        tpa.token_logprobs(tiny_model(), tokens(1, 4))
    with pytest.raises(ValueError, match="temperature"):
        tpa.token_logprobs(tpa.parallelize(tiny_model(), tpa.Mesh()), tokens(1, 4), temperature=0)
