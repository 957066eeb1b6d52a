"""transformers' encoders, encoder-decoders, and decoders that are not laid out like Llama."""

import copy
import json
import warnings
from importlib.util import find_spec

import pytest
import torch
import transformers
from torch import nn

import tp_attention as tpa
from tests.hf.test_sweep_in_place import compare, first_that_runs, trained
from tests.in_place import small_config, small_model
from tests.launch.commands import command
from tests.models import close, gradients, tokens
from tests.ranks import run_ranks
from tests.targets import Slow, cases
from tp_attention.hf.compat import enable_recomputation

IDS = tokens(2, 9)
FALCON_40B = {"new_decoder_architecture": True, "num_attention_heads": 10, "num_kv_heads": 2}
VARIANTS = {
    "bert": ("bert", {}),
    "gpt2": ("gpt2", {}),
    "t5": ("t5", {"relative_attention_num_buckets": 5}),  # as many as it has heads
    "whisper": ("whisper", {}),
    "vit": ("vit", {}),
    "bloom": ("bloom", {}),
    "flan-t5": ("t5", {"dense_act_fn": "gelu_new", "feed_forward_proj": "gated-gelu"}),
    "falcon-40b": ("falcon", FALCON_40B),
    "falcon-rw": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False}),
    "dinov2-giant": ("dinov2", {"use_swiglu_ffn": True}),
    "opt-350m": ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
}


def small_variant(name):
    model_type, changes = VARIANTS[name]
    return small_model(model_type, **changes)


def against_transformers(mesh, target, name):
    reference = small_variant(name)
    inputs = first_that_runs(reference)
    model = tpa.parallelize(target.put(copy.deepcopy(reference)), mesh)
    assert model.num_parameters() < reference.num_parameters() - 10_000

    def expected(dtype):
        rounded = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
        return trained(copy.deepcopy(reference).to(dtype), rounded, gradients)

    actual = trained(model, target.put(inputs), tpa.full_gradients)
    target._replace(dtype=target.dtype or torch.float32).check(actual, expected)


@cases(
    "name",
    ["bert", "t5", "whisper", "vit", "bloom", "falcon-40b"]
    + [Slow([name]) for name in ("flan-t5", "falcon-rw", "dinov2-giant", "opt-350m")],
    gpu=["bert", "t5", "gpt2"],
)
def test_outputs_and_gradients_are_transformers_own(target, name):
    target.run(3, against_transformers, name)


def task_heads(mesh, model_type, tasks, folder):
    for task in tasks:
        kind = getattr(transformers, f"AutoModel{task}")
        reference = small_model(model_type, kind, pad_token_id=0)
        assert compare(mesh, reference, folder / task) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "tasks"),
    [
        ("bert", ["", "ForPreTraining", "ForTokenClassification", "ForQuestionAnswering"]),
        ("roberta", ["ForSequenceClassification", "ForMultipleChoice"]),
        ("modernbert", ["ForSequenceClassification"]),
        ("gpt2", ["ForSequenceClassification", "ForTokenClassification"]),
        ("t5", ["ForTextEncoding", "ForSequenceClassification"]),
        ("bart", ["ForSequenceClassification", "ForQuestionAnswering"]),
        ("whisper", ["ForAudioClassification"]),
        ("clip", ["ForImageClassification"]),
        ("llama", ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]),
    ],
)
def test_task_heads_load_and_save(model_type, tasks, tmp_path):
    run_ranks(3, task_heads, model_type, tasks, tmp_path)


def composed(mesh, folder):
    decoder = small_config("gpt2", add_cross_attention=True, is_decoder=True)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        small_config("vit"), decoder
    )
    torch.manual_seed(0)
    assert compare(mesh, transformers.VisionEncoderDecoderModel(config).eval(), folder) is None


def test_an_encoder_and_a_decoder_of_two_families_go_together(tmp_path):
    run_ranks(2, composed, tmp_path)


def generating(mesh, name):
    reference = small_variant(name)
    model = tpa.parallelize(copy.deepcopy(reference), mesh)
    usual = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True}
    for options in (
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True},
        {"cache_implementation": "static"},
    ):
        torch.manual_seed(mesh.rank)
        out = model.generate(IDS, **usual, **options)
        torch.manual_seed(0)
        assert torch.equal(out.sequences, reference.generate(IDS, **usual, **options).sequences)
        cache = out.past_key_values
        caches = (
            [cache.self_attention_cache, cache.cross_attention_cache] if name == "t5" else [cache]
        )
        own_heads = len(tpa.plan_heads(5, 5, mesh.tp_size)[mesh.tp_rank].q)
        assert {layer.keys.shape[1] for each in caches for layer in each.layers} == {own_heads}


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_generate_gives_transformers_tokens_and_caches_only_this_ranks_heads(name):
    run_ranks(3, generating, name)


def with_new_head(mesh, folder):
    kind = transformers.AutoModelForSequenceClassification
    torch.manual_seed(mesh.rank)
    with pytest.warns(UserWarning) as caught:
        model = tpa.from_pretrained(folder, mesh, model_class=kind)
    assert any("no bert.pooler.dense.weight" in str(each.message) for each in caught)
    assert 0.01 < model.classifier.weight.std() < 0.03
    reference = kind.from_pretrained(folder)
    new = {
        name: x for name, x in model.state_dict().items() if "pooler" in name or "classi" in name
    }
    reference.load_state_dict(new, strict=False)
    close(model(IDS).logits, reference(IDS).logits)
    return model(IDS).logits.detach()


def test_a_head_that_the_checkpoint_lacks_starts_untrained_and_alike_on_all_ranks(tmp_path):
    small_variant("bert").save_pretrained(tmp_path)
    assert torch.equal(*run_ranks(2, with_new_head, tmp_path))


def in_float16(mesh, folder):
    model = tpa.from_pretrained(folder, mesh, torch.float16)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float16)
    ours, theirs = tpa.full_state_dict(model), reference.state_dict()
    assert {x.dtype for x in ours.values()} == {torch.float16, torch.float32}
    assert all(ours[name].dtype == x.dtype and ours[name].equal(x) for name, x in theirs.items())
    assert not ours["lm_head.weight"].equal(ours["shared.weight"])


def test_t5_keeps_its_own_head_and_what_overflows_float16_in_float32(tmp_path):
    model = small_variant("flan-t5")
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    run_ranks(2, in_float16, tmp_path)


def edited(mesh):
    reference = small_variant("bert")
    reference.bert.encoder.layer[1].attention.self.scaling = 2.0
    reference.cls = nn.Linear(40, 3)
    close(tpa.parallelize(copy.deepcopy(reference), mesh)(IDS).logits, reference(IDS).logits)

    reference.bert.encoder.layer[1].intermediate.intermediate_act_fn = nn.Softmax(-1)
    with pytest.raises(ValueError, match=r"layer.1 \(BertLayer\) is the first to differ"):
        tpa.parallelize(reference, mesh)


def test_a_model_that_was_edited_is_proven_as_it_is():
    run_ranks(2, edited)


def planned_by_hand(mesh, folder):
    reference = small_variant("gpt2")
    plan = {"transformer.h.*.mlp": tpa.MLPParallel(up="c_fc", down="c_proj")}
    model = tpa.parallelize(copy.deepcopy(reference), mesh, plan=plan, example=(IDS,))
    assert model.transformer.h[0].attn.c_proj.weight.shape == (40, 40)
    assert model.transformer.h[0].mlp.c_proj.weight.shape == (80, 40)
    assert torch.equal(*(each.generate(IDS, max_new_tokens=4) for each in (model, reference)))
    model.save_pretrained(folder)
    close(dict(type(reference).from_pretrained(folder).state_dict()), dict(reference.state_dict()))


def test_a_users_plan_replaces_ours_and_the_model_still_generates_and_saves(tmp_path):
    run_ranks(2, planned_by_hand, tmp_path)


def recomputed(mesh):
    model = tpa.parallelize(small_variant("t5"), mesh).train()
    found = []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        found.append(tpa.full_gradients(model))
        enable_recomputation(model)
    close(*found)


def test_recomputation_repeats_each_ranks_dropout():
    run_ranks(3, recomputed)


def predicted(mesh, folder):
    model = small_variant("t5")
    kind = transformers.Seq2SeqTrainer
    if mesh.tp_size > 1:
        model = tpa.parallelize(model, mesh)
        kind = type("Trainer", (tpa.Trainer, kind), {})
    arguments = transformers.Seq2SeqTrainingArguments(
        folder, predict_with_generate=True, generation_max_length=5, use_cpu=True
    )
    out = kind(model, arguments).predict([{"input_ids": row, "labels": row} for row in IDS])
    return out.predictions.tolist(), round(out.metrics["test_loss"], 4)


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_seq2seq_trainer_can_be_mixed_in(tmp_path):
    assert run_ranks(2, predicted, tmp_path)[0] == run_ranks(1, predicted, tmp_path)[0]


def refusals(mesh, folder):
    with pytest.raises(ValueError, match="sequence_parallel is not supported for BertForMaskedLM"):
        tpa.parallelize(small_variant("bert"), mesh, sequence_parallel=True)
    model = tpa.parallelize(small_variant("bert"), mesh)
    for call, message in [
        (lambda: tpa.Engine(model), "ShardedCache and Engine serve only"),
        (lambda: tpa.ShardedCache(model, 8), "ShardedCache and Engine serve only"),
        (lambda: tpa.token_logprobs(model, IDS), "needs a causal language model"),
        (lambda: model(IDS, output_attentions=True), "output_attentions is not supported"),
        (lambda: model.bert.resize_token_embeddings(200), "resize first"),
        (lambda: model(IDS, labels=IDS + mesh.rank), "ranks disagree on labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    states = model(IDS, output_hidden_states=True).hidden_states
    close(states[1], small_variant("bert")(IDS, output_hidden_states=True).hidden_states[1])
    model.bert.save_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):
        base = transformers.AutoModel.from_pretrained(folder)
    close(base(IDS).last_hidden_state, states[-1])


def under_cp(mesh):
    with pytest.raises(ValueError, match="context parallelism is not supported for GPT2"):
        tpa.parallelize(small_variant("gpt2"), mesh)


def test_what_does_not_apply_is_refused_by_name(tmp_path):
    run_ranks(2, refusals, tmp_path)
    run_ranks(2, under_cp, cp=2)


def test_verify_takes_such_a_model_and_the_other_commands_refuse_it(tmp_path):
    small_variant("t5").save_pretrained(tmp_path)
    outcome = command("verify", "--model", tmp_path, "--tp", 3, "--dtype", "bfloat16", "--json")
    report = json.loads(outcome.out)
    assert outcome.status == 0 and report["ok"], outcome.err
    assert 0 < report["gradient_error"] < 1e-4 < report["works"][0]["error"]
    outcome = command("plan", "--model", tmp_path)
    assert outcome.status != 0 and "laid out like Llama" in outcome.err
