"""Stored K and V answer only for the model, and the text, that they came from."""

import copy

import pytest
import torch

import tp_attention as tpa
from tests.models import close, model_pair, tiny_config, tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import cases

pytestmark = pytest.mark.filterwarnings("ignore:decoding without a CUDA graph")
TEXT = tokens(1, 12)
OTHER = tokens(1, 12, 2)
OPTIONS = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}


@torch.no_grad()
def filled(model, **inputs):
    cache = tpa.ShardedCache(model, 20)
    if not inputs:
        inputs = {"input_ids": TEXT[:, :8].to(model.device)}
    model(**inputs, past_key_values=cache)
    return cache


def assert_answers(model, reference, cache, computed):
    """`generate` on the text gives the reference's logits, and prefills `computed` tokens."""
    counts = []
    cache.on_prefill = counts.append
    found = model.generate(TEXT.to(model.device), past_key_values=cache, **OPTIONS).logits
    close(torch.stack(found).cpu(), torch.stack(reference.generate(TEXT, **OPTIONS).logits), 1e-4)
    assert sum(counts) == computed


def another_model(mesh):
    model, other = (tpa.parallelize(tiny_model(), mesh) for _ in range(2))
    cache = filled(model)
    refused = {"expected_exception": ValueError, "match": "made for another model"}
    for call in (other, other.model, other.generate):
        with pytest.raises(**refused):
            call(TEXT, past_key_values=cache)
    assert cache.get_seq_length() == 8
    first, second = (tpa.GroupedQueryAttention(tiny_config(), mesh=mesh) for _ in range(2))
    with pytest.raises(**refused):
        second(torch.randn(1, 3, 36), torch.arange(3), tpa.ShardedCache(first, 9))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_cache_refuses_another_model(ranks):
    run_ranks(ranks, another_model)


def changes(mesh, target, folder):
    import peft

    model, reference = model_pair(mesh)
    cache = filled(target.put(model))
    assert_answers(model, reference, copy.deepcopy(cache), 4)

    settings = peft.LoraConfig(
        r=2, target_modules=["k_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = tpa.get_peft_model(model, settings).eval()
    reference = peft.get_peft_model(reference, settings).eval()
    tpa.load_full_state_dict(model, reference.state_dict())
    rest = TEXT[:, 8:].to(mesh.device)
    mask = torch.ones_like(TEXT).to(mesh.device)
    for call in (
        lambda: model(rest, past_key_values=cache),
        lambda: model.generate(rest, attention_mask=mask, past_key_values=cache),
    ):
        with pytest.raises(ValueError, match=r"adapters have changed.*cache\.reset"):
            call()
    assert_answers(model, reference, cache, 12)

    filled(model).save(folder / "cache")
    cache.load(folder / "cache")
    assert_answers(model, reference, copy.deepcopy(cache), 4)
    with model.disable_adapter(), reference.disable_adapter():
        assert_answers(model, reference, cache, 12)

    cache = filled(model)
    for each in (model, reference):
        each.base_model.model.model.layers[0].input_layernorm.weight.data *= 2
    assert_answers(model, reference, cache, 12)


@cases("ranks", [2, 3], gpu_float32=[1])
def test_after_other_adapters_or_weights_generate_starts_over_and_a_bare_pass_is_refused(
    target, ranks, tmp_path
):
    pytest.importorskip("peft")
    target.run(ranks, changes, tmp_path)


def from_embeddings(mesh, folder):
    model, reference = model_pair(mesh)
    embeddings = reference.model.embed_tokens(OTHER).detach()
    cache = filled(model, inputs_embeds=embeddings[:, :8])
    cache.save(folder / "cache")
    assert_answers(model, reference, cache, 12)
    cache.load(folder / "cache")
    assert_answers(model, reference, cache, 12)
    cache = filled(model)
    found = model.generate(inputs_embeds=embeddings, past_key_values=cache, **OPTIONS).logits
    close(torch.stack(found), torch.stack(reference.generate(OTHER, **OPTIONS).logits))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_prompt_given_as_embeddings_matches_no_other(ranks, tmp_path):
    run_ranks(ranks, from_embeddings, tmp_path)


def steered(mesh, target):
    model, reference = model_pair(mesh)
    strength = [0.0]  # None: the hooks are gone.
    engine = tpa.Engine(target.put(model), 99)
    hooks = [
        each.model.layers[0].register_forward_hook(lambda _, args, out: out + strength[0])
        for each in (model, reference)
    ]
    cache = filled(model)
    for strength[0], computed in ((0.0, 12), (3.0, 12), (None, 12), (None, 1)):
        if strength[0] is None:
            for hook in hooks:
                hook.remove()
        before = engine.prefilled_tokens
        (completion,) = engine.generate(TEXT, 1)
        best = reference(TEXT).logits[0, -1].log_softmax(0).max().item()
        assert completion.logprobs[0] == pytest.approx(best, 1e-4)
        assert engine.prefilled_tokens - before == computed
        assert_answers(model, reference, cache, 12 if computed == 12 else 0)


@cases("ranks", [2, 3], gpu_float32=[1])
def test_nothing_outlasts_a_hook_since_its_effect_may_have_changed(target, ranks):
    target.run(ranks, steered)
