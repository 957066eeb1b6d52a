import copy
import io
import json
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import tp_attention as tpa
from tests.models import (
    FAMILIES,
    assert_generates,
    cast,
    close,
    gradients,
    left_padded,
    model_pair,
    tiny_model,
    tokens,
)
from tests.ranks import run_ranks
from tests.targets import CPU, cases
from tp_attention.attention.core import attend as core
from tp_attention.hf.weights.loading import from_config


def trained(model, gradients_of, target=CPU):
    batch, found = left_padded(11), {}
    found["logits"] = model.eval()(**target.put(batch)).logits[batch["attention_mask"].bool()]
    for micro_batch in range(2):
        ids = target.put(tokens(2, 11, micro_batch))
        out = model.train()(ids, labels=ids)
        assert (out.logits is None) == (gradients_of is tpa.full_gradients)
        out.loss.backward()
        found[f"loss {micro_batch}"] = out.loss
    return found | gradients_of(model)


def against_transformers(mesh, target, family, head_dim):
    for split in (False, True)[: mesh.tp_size]:
        model, reference = model_pair(mesh, family, sequence_parallel=split, head_dim=head_dim)
        size, whole = (sum(p.numel() for p in m.parameters()) for m in (model, reference))
        assert size < 1.4 * whole / mesh.tp_size
        found = trained(target.put(model), tpa.full_gradients, target)
        target.check(
            found, lambda dtype, reference=reference: trained(cast(reference, dtype), gradients)
        )
        for cache in (None, tpa.ShardedCache(model, 17, 2)):
            assert_generates(target, model.eval(), reference, left_padded(11), 6, cache)


@cases(
    "ranks family head_dim",
    [(ranks, family, 8) for family in FAMILIES for ranks in (2, 3, 4)],
    interpreted=[(1, family, 8) for family in ("gemma3_text", "olmo2", "granite")],
    gpu=[
        (1, family, size)
        for family, size in zip(FAMILIES, (128, 128, 64, 128, 256, 256, 96, 80, 64), strict=True)
    ],
    gpu_bfloat16=[(3, "olmo2", 64)],
)
def test_logits_gradients_and_tokens_match_transformers(target, ranks, family, head_dim):
    target.run(ranks, against_transformers, family, head_dim)


@mock.patch.object(core, "BLOCK", 8)  # so that masks are built in tiles
def uneven_rows(mesh, target, family, packed):
    model, reference = model_pair(mesh, family, sequence_parallel=True)
    batch, lengths = left_padded(21, (0, 5)), [12, 1, 8] if packed else [21]
    ids, mask = batch.values()
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    labels = ids.masked_fill((mask.cumsum(1) < 2) | (positions == 0), -100)
    count = int((labels != -100).sum())

    def apart(dtype):
        whole = cast(reference, dtype).train()
        documents = zip(*(x.split(lengths, 1) for x in (ids, mask, labels)), strict=True)
        loss = sum(
            whole(i, m, labels=wanted, num_items_in_batch=count).loss for i, m, wanted in documents
        )
        loss.backward()
        return {"loss": loss} | gradients(whole)

    loss = (
        target.put(model)
        .train()(**target.put(batch | {"position_ids": positions, "labels": labels}))
        .loss
    )
    loss.backward()
    target.check({"loss": loss} | tpa.full_gradients(model), apart)


UNEVEN = [("qwen2", False), ("qwen2", True), ("gemma2", True)]


@cases("ranks family packed", [(3, *case) for case in UNEVEN], gpu=[(1, *case) for case in UNEVEN])
def test_padded_and_packed_rows_train_like_their_documents_apart(target, ranks, family, packed):
    target.run(ranks, uneven_rows, family, packed)


def round_trip(mesh, folder):
    model = tpa.from_pretrained(folder / "in", mesh)
    assert model.model.layers[0].mlp.up_proj.weight.shape[0] <= 17
    assert (
        model.lm_head.weight is model.model.embed_tokens.weight
    ) == model.config.tie_word_embeddings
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
    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values()) and not (tmp_path / "out" / "model.safetensors").exists()
    close(dict(loaded.state_dict()), state)


def other_heads(mesh, folder):
    batch = left_padded()
    for kind, extra in (
        (AutoModel, {}),
        (AutoModelForSequenceClassification, {"labels": torch.tensor([0, 1])}),
    ):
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
        classifier = tpa.from_pretrained(
            folder, mesh, model_class=AutoModelForSequenceClassification, num_labels=3
        )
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
    assert (
        whole["model.layers.0.self_attn.q_norm.weight"].eq(1).all()
        and 0.015 < whole["lm_head.weight"].std() < 0.025
    )


def own_family(mesh):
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
        (
            {"model_type": "mine", "auto_map": {"AutoConfig": "evil.Config"}},
            "'mine' is not supported",
        ),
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
            lambda: model.generate(
                ids, max_new_tokens=1, output_attentions=True, return_dict_in_generate=True
            ),
            "output_att",
        ),
        (
            lambda: model(ids, attention_mask=torch.ones(1, 3)),
            r"attention_mask has shape \(1, 3\); expected \(1, 4\)",
        ),
        (lambda: model.resize_token_embeddings(200), "resize"),
        (lambda: tpa.parallelize(model, tpa.Mesh()), "sharded already"),
        (
            lambda: tpa.parallelize(
                transformers.GPT2Model(transformers.GPT2Config(n_layer=0)), tpa.Mesh()
            ),
            "gpt2",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def forward_options(mesh):
    model, reference = model_pair(mesh, "mistral")
    ids, mask = tokens(2, 9), torch.randn(2, 1, 9, 9)
    for options in ({"attention_mask": mask}, {"logits_to_keep": 2}, {"labels": ids}):
        close(model(ids, **options).logits, reference(ids, **options).logits)
    close(model(ids, labels=ids, return_dict=False)[0], reference(ids, labels=ids).loss)
    close(
        *(torch.stack(m(ids, output_hidden_states=True).hidden_states) for m in (model, reference))
    )
    apart = torch.cat([reference(part).logits for part in ids.split([7, 2], 1)], 1)
    close(model(ids, position_ids=torch.arange(9)[None] % 7).logits, apart)
    padded = left_padded(9, (0, 2))["attention_mask"]
    close(model(ids, padded, torch.arange(9)[None] % 7).logits[:, 7:], apart[:, 7:])
    repeating = {"position_ids": torch.arange(9)[None] // 2, "attention_mask": torch.ones_like(ids)}
    close(model(ids, **repeating).logits, reference(ids, **repeating).logits)


def test_masks_packing_and_other_forward_options_work():
    run_ranks(3, forward_options)


def pickled(mesh, path):
    model, reference = model_pair(mesh, "qwen3")
    ids = tokens(1, 9)
    model(ids, output_hidden_states=True)
    if mesh.tp_size > 1:
        with pytest.raises(TypeError, match="cannot be pickled"):
            torch.save(model, io.BytesIO())
        return
    torch.save(model, path)
    loaded = torch.load(path, weights_only=False)
    close(loaded(ids, labels=ids).loss, reference(ids, labels=ids).loss)
    assert_generates(CPU, loaded, reference, {"input_ids": ids}, 4, tpa.ShardedCache(loaded, 13))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_of_one_rank_survives_torch_save_and_a_split_one_refuses(ranks, tmp_path):
    run_ranks(ranks, pickled, tmp_path / "model.pt")


def head_in_a_loss(mesh):
    model, reference = model_pair(mesh, "granite")
    hidden, seen = torch.randn(1, 2, 36), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(model.lm_head(hidden)))
    model.train()(tokens(1, 5), labels=tokens(1, 5))
    close(seen[0], reference.lm_head(hidden))


def test_the_head_gives_whole_logits_also_while_a_loss_is_taken_from_split_ones():
    run_ranks(2, head_in_a_loss)
