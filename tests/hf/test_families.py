import copy
import json

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import tp_attention as tpa
from tests.models import FAMILIES, close, gradients, left_padded, model_pair, tiny_model, tokens
from tests.ranks import assert_no_deadlock, run_ranks, traced
from tp_attention.hf.loading import from_config


def against_transformers(mesh, family):
    with traced() as calls:
        for split in (False, True):
            model, reference = model_pair(mesh, family, sequence_parallel=split)
            size, whole = (sum(p.numel() for p in m.parameters()) for m in (model, reference))
            assert size < 1.4 * whole / mesh.tp_size
            batch = left_padded(11)
            real = batch["attention_mask"].bool()
            close(model(**batch).logits[real], reference(**batch).logits[real])
            for micro_batch in range(2):
                ids = tokens(2, 11, micro_batch)
                ours, theirs = (m.train()(ids, labels=ids) for m in (model, reference))
                assert ours.logits is None
                close(ours.loss, theirs.loss)
                (ours.loss + theirs.loss).backward()
            close(tpa.full_gradients(model), gradients(reference))
            expected = reference.eval().generate(**batch, max_new_tokens=6)
            for cache in (None, tpa.ShardedCache(model, 17, 2)):
                assert torch.equal(model.eval().generate(**batch, max_new_tokens=6, past_key_values=cache), expected)
    return calls


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_tokens_match_transformers(family, ranks):
    assert_no_deadlock(run_ranks(ranks, against_transformers, family))


def round_trip(mesh, folder):
    model = tpa.from_pretrained(folder / "in", mesh)
    assert model.model.layers[0].mlp.up_proj.weight.shape[0] <= 17
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    model.save_pretrained(folder / "out")
    model.save_pretrained(folder / "out", max_shard_size="20KB")
    return model(tokens(1, 9)).logits.detach(), tpa.full_state_dict(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_loads_in_slices_and_saves_as_one_that_transformers_loads(family, tmp_path):
    reference = tiny_model(family, tie_word_embeddings=len(family) % 2 == 0)
    reference.save_pretrained(tmp_path / "in", max_shard_size="30KB" if "2" in family else "1GB")
    logits, state = run_ranks(3, round_trip, tmp_path)[2]
    close(logits, reference(tokens(1, 9)).logits)
    close(state, dict(reference.state_dict()))
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and not (tmp_path / "out" / "model.safetensors").exists()
    close(dict(loaded.state_dict()), state)


def other_heads(mesh, folder):
    batch = left_padded()
    for kind, extra in ((AutoModel, {}), (AutoModelForSequenceClassification, {"labels": torch.tensor([0, 1])})):
        model, reference = model_pair(mesh, "qwen3", kind=kind, sequence_parallel=True)
        ours, theirs = (m.train()(**batch, **extra)[0] for m in (model, reference))
        ours, theirs = (ours, theirs) if extra else (ours[:, -1], theirs[:, -1])
        close(ours, theirs)
        (ours + theirs).mean().backward()
        close(tpa.full_gradients(model), gradients(reference))
    base = tpa.from_pretrained(folder, mesh, model_class=AutoModel)
    close(base(tokens(1, 5))[0], tiny_model().model(tokens(1, 5))[0])
    torch.manual_seed(mesh.rank)
    with pytest.warns(UserWarning, match="score.weight"):
        classifier = tpa.from_pretrained(folder, mesh, model_class=AutoModelForSequenceClassification, num_labels=3)
    return classifier(**batch).logits.detach()


def test_base_models_and_classifiers_work_too(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    first, second = run_ranks(2, other_heads, tmp_path)
    assert first.shape == (2, 3) and torch.equal(first, second)


def untrained(mesh):
    return tpa.full_state_dict(from_config(tiny_model("olmo2").config, mesh, torch.float32))


def test_one_seed_gives_the_same_untrained_model_at_every_size():
    whole = run_ranks(1, untrained)[0]
    close(run_ranks(3, untrained)[0], whole)
    assert whole["model.layers.0.self_attn.q_norm.weight"].eq(1).all() and 0.015 < whole["lm_head.weight"].std() < 0.025


def own_family(mesh):
    with pytest.raises(ValueError, match=r"'seed_oss' is not supported.*register_family"):
        model_pair(mesh, "seed_oss")
    tpa.register_family("seed_oss", tpa.Family(qk_norm="head"))
    with pytest.raises(ValueError, match=r"its family needs.*q_norm"):
        model_pair(mesh, "seed_oss")
    tpa.register_family("seed_oss", tpa.Family())
    model, reference = model_pair(mesh, "seed_oss")
    close(copy.deepcopy(model)(tokens(1, 5)).logits, reference(tokens(1, 5)).logits)


def test_users_can_register_a_family():
    run_ranks(2, own_family)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "evil.Config"}}, "'mine' is not supported"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"is_causal": False}, "bidirectional"),
        ({"intermediate_size": 60}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "missing for model.layers.2"),
        (None, "truncated"),
    ],
)
def test_a_checkpoint_that_cannot_be_honoured_is_refused_by_name(change, message, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "evil.py").write_text("raise SystemExit('remote code ran')")
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (change or {})))
    if change is None:
        weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ValueError, match=message):
        tpa.from_pretrained(tmp_path, tpa.init())


def test_options_that_cannot_be_honoured_are_refused_by_name():
    model, ids = model_pair(tpa.Mesh())[0], tokens(1, 4)
    for call, message in [
        (lambda: model(ids, output_attentions=True), "output_attentions"),
        (
            lambda: model.generate(ids, max_new_tokens=1, output_attentions=True, return_dict_in_generate=True),
            "output_att",
        ),
        (lambda: model(ids, attention_mask=torch.ones(1, 3)), r"attention_mask has shape \(1, 3\); expected \(1, 4\)"),
        (lambda: model.resize_token_embeddings(200), "resize"),
        (lambda: tpa.parallelize(model, tpa.Mesh()), "sharded already"),
        (lambda: tpa.parallelize(transformers.GPT2Model(transformers.GPT2Config(n_layer=0)), tpa.Mesh()), "gpt2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def forward_options(mesh):
    model, reference = model_pair(mesh, "mistral")
    ids, mask = tokens(2, 9), torch.randn(2, 1, 9, 9)
    for options in ({"attention_mask": mask}, {"logits_to_keep": 2}, {"labels": ids}):
        close(model(ids, **options).logits, reference(ids, **options).logits)
    close(model(ids, labels=ids, return_dict=False)[0], reference(ids, labels=ids).loss)
    close(*(torch.stack(m(ids, output_hidden_states=True).hidden_states) for m in (model, reference)))
    apart = torch.cat([reference(part).logits for part in ids.split([7, 2], 1)], 1)
    close(model(ids, position_ids=torch.arange(9)[None] % 7).logits, apart)
    padded = left_padded(9, (0, 2))["attention_mask"]
    close(model(ids, padded, torch.arange(9)[None] % 7).logits[:, 7:], apart[:, 7:])


def test_masks_packing_and_other_forward_options_work():
    run_ranks(3, forward_options)
