"""Published checkpoints: quantised, with experts one by one, or inside a multimodal model."""

import json
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tp_attention as tpa
from tests.architectures import small_config, small_model
from tests.models import close, tokens
from tests.ranks import run_ranks


def rewrite(folder, tensors, quantisation):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


def loaded(mesh, folder):
    model = tpa.from_pretrained(folder, mesh, torch.float32)
    model.save_pretrained(folder / "out", max_shard_size="300KB")
    return tpa.full_state_dict(model)


def test_mxfp4_experts_load_as_transformers_dequantises_them(tmp_path):
    model = small_model(small_config("gpt_oss", (8, 2), intermediate_size=64))
    model.save_pretrained(tmp_path)
    stored, expected = load_file(tmp_path / "model.safetensors"), dict(model.state_dict())
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = stored[f"{name}_scales"] = torch.randint(
            118, 129, blocks.shape[:-1], dtype=torch.uint8
        )
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    rewrite(tmp_path, stored, {"quant_method": "mxfp4"})
    close(run_ranks(3, loaded, tmp_path)[0], expected, 1e-12)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


def test_block_fp8_with_a_tensor_for_each_expert_loads_and_is_saved_in_that_form(tmp_path):
    small_model(small_config("deepseek_v3")).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    expected = dict(stored)
    assert "model.layers.1.mlp.experts.5.up_proj.weight" in stored
    for name, x in expected.items():
        if "_proj" in name:
            factors = stored[f"{name}_scale_inv"] = (
                torch.rand(-(-len(x) // 12), -(-x.shape[1] // 32)) + 0.5
            )
            stored[name] = x.to(torch.float8_e4m3fn)
            expected[name] = (
                stored[name].float() * factors.kron(torch.ones(12, 32))[: len(x), : x.shape[1]]
            )
    rewrite(tmp_path, stored, {"quant_method": "fp8", "weight_block_size": [12, 32]})
    run_ranks(3, loaded, tmp_path)
    close(
        {k: v for file in tmp_path.glob("out/*.safetensors") for k, v in load_file(file).items()},
        expected,
        1e-12,
    )
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == expected.keys()

    for settings, lost, message in [
        ({"quant_method": "awq"}, "", "quantised with awq"),
        ({"quant_method": "fp8", "weight_block_size": None}, "", "per-tensor fp8"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "", "scale_inv has shape"),
        (None, "", "no scales"),
        (
            {"quant_method": "fp8", "weight_block_size": [12, 32]},
            "2.mlp.experts.3.up_proj",
            "experts 0 to 5",
        ),
    ]:
        rewrite(
            tmp_path,
            {name: x for name, x in stored.items() if not (lost and lost in name)},
            settings,
        )
        with pytest.raises(ValueError, match=message):
            tpa.from_pretrained(tmp_path, tpa.Mesh())


def multimodal(family):
    return small_model(small_config(family), AutoModelForImageTextToText)


def text_only(mesh, family, folder):
    ids, reference = tokens(1, 12), multimodal(family)
    model = tpa.from_pretrained(folder, mesh, model_class=AutoModelForCausalLM)
    close(model(ids).logits, reference(ids).logits, 1e-4)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="need a multimodal model"):
            call(ids, pixel_values=torch.zeros(1, 3, 8, 8))
    assert model.generate(ids, token_type_ids=0 * ids, max_new_tokens=1).shape == (1, 13)
    with pytest.raises(ValueError, match="whose vision tower this would delete"):
        model.save_pretrained(folder)
    with pytest.warns(UserWarning, match="vision tower and multimodal projector are left out"):
        model.save_pretrained(folder / "out")
    close(
        AutoModelForCausalLM.from_pretrained(folder / "out")(ids).logits,
        reference(ids).logits,
        1e-4,
    )
    if find_spec("peft"):
        import peft

        model = tpa.get_peft_model(
            model, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
        )
        model.save_pretrained(folder / "adapter")
        expected = peft.PeftModel.from_pretrained(reference, folder / "adapter")(ids).logits
        for each in (
            model,
            tpa.load_adapter(tpa.from_pretrained(folder, mesh), folder / "adapter"),
        ):
            close(each(ids).logits, expected, 1e-4)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_the_text_model_of_a_multimodal_checkpoint_runs_and_says_what_it_leaves_out(
    family, tmp_path
):
    multimodal(family).save_pretrained(tmp_path)
    run_ranks(2, text_only, family, tmp_path)
