"""The command on experts and latent attention."""

from importlib.util import find_spec

import pytest
import torch
import transformers

from tests.architectures import small_config, small_model
from tests.launch.commands import command, metrics, with_quick_rates
from tests.launch.test_train import history, weights
from tests.models import close


def saved(family, folder, tokenizer_from):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_from)
    model = small_model(small_config(family, vocab_size=len(tokenizer)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def test_plan_verify_and_bench_take_latent_attention_with_experts(offline_folder, tmp_path):
    model = saved("deepseek_v3", tmp_path, offline_folder)
    plan = ["plan", "--model", tmp_path, "--context", 30, "--json"]
    (whole,) = command(*plan, "--tp", 1).json["ranks"]
    assert whole["weight_bytes"] == sum(x.nbytes for x in model.state_dict().values())
    split = command(*plan, "--tp", 3).json["ranks"]
    assert [rank["cache_bytes"] for rank in split] == [4 * 10 * (12 + 4) * 4] * 3

    assert command("verify", "--model", tmp_path, "--json", ranks=3).json["ok"]
    bench = ["bench", "--model", tmp_path, "--tokens", 8, "--context", 8, "--repeats", 2, "--json"]
    assert command(*bench, before=with_quick_rates).json["results"]


@pytest.mark.slow
def test_a_multimodal_checkpoint_trains_generates_and_is_exported_with_a_word_on_what_is_left_out(
    training, offline_folder, tmp_path
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(offline_folder)
    config = small_config("mistral3", vocab_size=len(tokenizer))
    model = small_model(config, transformers.AutoModelForImageTextToText)
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    training += [f"model={tmp_path / 'model'}", f"output={tmp_path / 'run'}"]
    training += ["steps=1", "warmup_steps=1", "sequence_length=400"]
    assert command(*training, "--json", ranks=2).json
    assert "are left out" in command("export", tmp_path / "run", tmp_path / "out").err
    ask = "--prompt", "why", "--raw", "--max-new-tokens", 4, "--json"
    found = command("generate", "--model", tmp_path / "out", *ask, ranks=3).json
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = theirs.generate(**tokenizer("why", return_tensors="pt"), max_new_tokens=4)
    assert found["token_ids"] == expected[0, -4:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    ["tp=2 fsdp=true activation_checkpointing=true", "tp=2 deepspeed=zero3.json", "lora.r=2"],
)
def test_train_weighs_the_balancing_loss_alike_in_any_layout_and_export_joins_the_experts(
    layout, training, offline_folder, tmp_path
):
    if not (find_spec("deepspeed") and find_spec("peft")):
        pytest.skip("needs DeepSpeed and PEFT")
    saved("qwen2_moe", tmp_path / "model", offline_folder)
    training += [f"model={tmp_path / 'model'}", "steps=2", "warmup_steps=1"]
    training += ["micro_batch_size=1", "sequence_length=400", "--json"]
    ranks = 4
    if "lora" in layout:
        training += ["lora.r=2"]
        ranks = 2
    balanced = ["model_config.output_router_logits=true", "model_config.router_aux_loss_coef=0.5"]
    assert command(*training, f"output={tmp_path / 'plain'}").json
    assert command(*training, *balanced, f"output={tmp_path / 'one'}").json
    assert command(*training, *balanced, *layout.split(), ranks=ranks).json
    close(history(tmp_path / "out"), history(tmp_path / "one"), 1e-4)
    # With two experts a token, a balancing loss is a little over 2.
    assert 1 <= metrics(tmp_path / "one")[0]["loss"] - metrics(tmp_path / "plain")[0]["loss"] < 1.5
    assert command("export", tmp_path / "out", tmp_path / "exported" / "final", "--json").json
    trained = weights(tmp_path / "out")
    for name, exported in weights(tmp_path / "exported").items():
        assert torch.equal(exported, trained[name]), name
