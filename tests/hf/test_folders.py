"""A model's or an adapter's folder gives what it gives in transformers and PEFT."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import tp_attention as tpa
from tests.models import close, tiny_model, tokens
from tests.ranks import run_ranks


def configure(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("size", ["5GB", "20KB"], ids=["one file", "an index"])
def test_the_config_may_name_the_weights(size, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    other = tiny_model()
    other.model.norm.weight.data *= 2
    other.save_pretrained(tmp_path / "other", max_shard_size=size)
    for path in (tmp_path / "other").glob("model*"):
        path.rename(tmp_path / path.name.replace("model.", "tuned."))
    configure(tmp_path, transformers_weights=next(tmp_path.glob("tuned.*")).name)
    model = tpa.from_pretrained(tmp_path, tpa.Mesh())
    close(tpa.full_state_dict(model), dict(other.state_dict()))
    model.save_pretrained(tmp_path / "saved")
    close(
        dict(AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict()),
        dict(other.state_dict()),
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../model.safetensors", "outside"),
        ("model.bin", "only safetensors"),
        ("gone.safetensors", "has no gone"),
    ],
)
def test_a_bad_name_is_refused(name, message, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    configure(tmp_path, transformers_weights=name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        tpa.from_pretrained(tmp_path, tpa.Mesh())


def test_generation_settings_may_stand_in_the_config(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    ids = tokens(1, 9)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path).generate(ids, max_new_tokens=12)
    configure(tmp_path, repetition_penalty=3.0, temperature=0.7)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).generate(ids, max_new_tokens=12)
    model = tpa.from_pretrained(tmp_path, tpa.Mesh())
    assert torch.equal(model.generate(ids, max_new_tokens=12), expected) and not torch.equal(
        plain, expected
    )
    assert tpa.Engine(model, 64).generate(ids.tolist(), 12)[0].token_ids == expected[0, 9:].tolist()
    model.save_pretrained(tmp_path / "saved")
    assert (
        AutoModelForCausalLM.from_pretrained(
            tmp_path / "saved"
        ).generation_config.repetition_penalty
        == 3
    )


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "hidden_act", "SILU"),
        ("generation_config.json", "eos_token_id", ["2"]),
        ("adapter/adapter_config.json", "peft_type", "lora"),
        ("adapter/adapter_config.json", "use_rslora", "false"),
        ("adapter/adapter_config.json", "r", "8"),
    ],
)
def test_a_setting_that_was_mistyped_is_named(name, key, value, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model().save_pretrained(tmp_path)
    peft.get_peft_model(tiny_model(), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    configure(tmp_path, name, **{key: value})
    with pytest.raises(ValueError, match=rf"\b{key}\b.*{value[0]}"):
        tpa.load_adapter(tpa.from_pretrained(tmp_path, tpa.Mesh()), tmp_path / "adapter")


def test_an_adapter_beside_the_model_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds an adapter beside the model"):
        tpa.from_pretrained(tmp_path, tpa.Mesh())


def adapted(mesh, folder, tied):
    model = tpa.load_adapter(tpa.parallelize(tiny_model(tie_word_embeddings=tied), mesh), folder)
    model.save_pretrained(folder / "again")
    return model(tokens(2, 7)).logits.detach()


@pytest.mark.parametrize(("tied", "copied"), [(True, None), (False, None), (False, ["lm_head"])])
def test_an_adapters_embeddings_replace_the_models_and_are_saved_with_it_again(
    tied, copied, tmp_path
):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, modules_to_save=copied
    )
    reference = peft.get_peft_model(tiny_model(tie_word_embeddings=tied), config)
    for layer in (reference.get_input_embeddings(), reference.get_output_embeddings()):
        layer.weight.data *= 1.5
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    expected = reference.eval()(tokens(2, 7)).logits
    close(run_ranks(2, adapted, tmp_path, tied)[1], expected)
    again = peft.PeftModel.from_pretrained(tiny_model(tie_word_embeddings=tied), tmp_path / "again")
    close(again(tokens(2, 7)).logits, expected)
