"""Things that are taken for the same must be the same."""

import warnings
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tp_attention as tpa
from tests.models import tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import cases
from tp_attention.inference.identity import settings_of, weights_of

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}
needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="needs PEFT")


def build(change=None, alpha=None, **settings):
    model = tiny_model(**settings)
    layers = model.model.layers
    weight = layers[0].self_attn.k_proj.weight
    if change == "layers":
        layers[0], layers[1] = layers[1], layers[0]
    elif change:
        weight.data = weight.data.flip(["rows", "columns"].index(change))
    model = tpa.parallelize(model, tpa.Mesh())
    if alpha:
        from peft import LoraConfig

        model = tpa.get_peft_model(model, LoraConfig(lora_alpha=alpha, init_lora_weights=False))
    return model


def save(model, path):
    cache = tpa.ShardedCache(model, 16)
    with torch.no_grad():
        model(tokens(1, 12), past_key_values=cache)
    cache.save(path)


@pytest.mark.parametrize(
    ("both", "other", "message"),
    [
        ({}, {"change": "layers"}, "weights differ"),
        ({}, {"change": "rows"}, "weights differ"),
        ({}, {"change": "columns"}, "weights differ"),
        ({}, {"rms_norm_eps": 1e-2}, "rms_norm_eps was 1e-06, not 0.01"),
        ({}, {"hidden_act": "relu"}, "hidden_act was 'silu', not 'relu'"),
        ({"family": "granite"}, {"residual_multiplier": 1.0}, "residual_multiplier"),
        (DYNAMIC, {"max_position_embeddings": 8}, "RoPE lengths differ"),
        pytest.param({"alpha": 8}, {"alpha": 16}, "lora_alpha", marks=needs_peft),
    ],
)
def test_a_saved_cache_is_refused_by_a_model_that_would_compute_another(
    both, other, message, tmp_path
):
    save(build(**both), tmp_path / "kv")
    harmless = {
        "attention_dropout": 0.5,
        "use_cache": False,
        "eos_token_id": 5,
        "initializer_range": 0.02,
    }
    tpa.ShardedCache(build(**both | harmless), 16).load(tmp_path / "kv")
    with pytest.raises(ValueError, match=f"another model: .*{message}"):
        tpa.ShardedCache(build(**both | other), 16).load(tmp_path / "kv")


def identity(mesh, target):
    model = target.put(tpa.parallelize(tiny_model("phi3"), mesh))
    return settings_of(model) | weights_of(model)


@cases("ranks", [3], gpu=[1])
def test_a_model_is_known_at_any_size_on_any_device_and_in_bfloat16(target, ranks):
    model = tpa.parallelize(tiny_model("phi3"), tpa.Mesh()).bfloat16()
    assert target.run(ranks, identity) == [settings_of(model) | weights_of(model)] * ranks


def with_tensors(folder, **extra):
    path = folder / "model.safetensors"
    save_file(load_file(path) | extra, path, {"format": "pt"})


def loaded_head(mesh, folder):
    model = tpa.from_pretrained(folder, mesh)
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    return is_tied, tpa.full_state_dict(model)["lm_head.weight"]


@pytest.mark.parametrize("step", [0, 1])
def test_a_head_stays_tied_only_if_all_of_it_equals_the_embedding(step, tmp_path):
    model = tiny_model(vocab_size=2000, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    head = model.lm_head.weight.detach().clone()
    head[-1, -1] += step
    with_tensors(tmp_path, **{"lm_head.weight": head})
    for is_tied, found in run_ranks(2, loaded_head, tmp_path):
        assert is_tied == (step == 0)
        assert torch.equal(found, head)


def test_tensors_that_the_model_does_not_use_are_named(tmp_path):
    tiny_model("phi3").save_pretrained(tmp_path)
    with_tensors(tmp_path, **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tpa.from_pretrained(tmp_path, tpa.Mesh())
    message = r"does not use the checkpoint's model\.layers\.1\..* and 3 more"
    with pytest.warns(UserWarning, match=message):
        tpa.from_pretrained(tmp_path, tpa.Mesh(), num_hidden_layers=1)


@needs_peft
def test_a_whole_model_saved_over_an_adapter_loads_without_it_and_the_adapter_is_kept(tmp_path):
    build(alpha=8).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="held an adapter"):
        build().save_pretrained(tmp_path)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens(1, 5)).logits
    torch.testing.assert_close(found, tiny_model()(tokens(1, 5)).logits)
    assert tpa.load_adapter(build(), tmp_path / "earlier-1")
