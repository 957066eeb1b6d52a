"""A model that is sharded in place trains, saves and takes adapters as one device does."""

import copy
from functools import cache
from importlib.util import find_spec

import pytest
import torch
import transformers
from torch import nn

import tp_attention as tpa
from tests.in_place import small_model
from tests.models import close, gradients, tokens
from tests.plans.models import LanguageModel, TorchModel, sharded
from tests.ranks import run_ranks
from tests.targets import Slow, cases
from tests.test_zero import configured, fit_engine, start
from tests.training import adam, assert_trained_alike, fit

needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="needs PEFT")
NO_DROPOUT = {
    "t5": {"dropout_rate": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "falcon": {},
}


class SummedLoss(nn.Module):
    """Around a transformers model, whose own loss need not heed `num_items_in_batch`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels, num_items_in_batch):
        more = {"decoder_input_ids": input_ids} if self.model.config.is_encoder_decoder else {}
        logits = self.model(input_ids=input_ids, **more).logits[:, :-1].float()
        total = nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="sum")
        return {"loss": total / num_items_in_batch}


def build(kind):
    if kind == "own":  # two ranks share its one KV head, in a fused projection
        return LanguageModel((5, 1), "fused", extras=True)
    if kind == "torch":
        return TorchModel()
    return SummedLoss(small_model(kind, **NO_DROPOUT[kind]))


def shard(model, mesh):
    if isinstance(model, LanguageModel):
        return sharded(model, mesh)
    return tpa.parallelize(model, mesh)


@cache
def one_process(kind, dtype=None):
    model = build(kind)
    return fit(model, adam(model), range(4), dtype=dtype), dict(model.state_dict())


def first_half(mesh, target, kind, uses_fsdp, folder):
    model = shard(build(kind).to(mesh.device), mesh)
    model = tpa.data_parallel(model, mesh, shard=uses_fsdp)
    optimizer = adam(model)
    history = fit(model, optimizer, range(2), mesh, dtype=target.dtype)
    tpa.save_checkpoint(folder, model, optimizer)
    return history


def second_half(mesh, target, kind, uses_fsdp, folder):
    model = shard(build(kind).to(mesh.device), mesh)
    if uses_fsdp:
        model = tpa.data_parallel(model, mesh, shard=True)
    optimizer = adam(model)
    tpa.load_checkpoint(folder, model, optimizer)
    history = fit(model, optimizer, range(2, 4), mesh, dtype=target.dtype)
    return history, tpa.full_state_dict(model)


@cases(
    "kind uses_fsdp",
    [("own", True), ("torch", True), ("t5", False), ("gpt2", True), Slow(("bert", False))],
    gpu=[("own", True), ("t5", False)],
)
def test_a_clipped_run_that_changes_its_layout_matches_one_process(
    target, kind, uses_fsdp, tmp_path
):
    first = target.run(4, first_half, kind, uses_fsdp, tmp_path, tp=2)[0]
    second, state = target.run(3, second_half, kind, not uses_fsdp, tmp_path)[0]
    found = (torch.cat([first, second]), state)
    initial = dict(build(kind).state_dict())
    assert_trained_alike(target, found, lambda dtype: one_process(kind, dtype), initial)


def under_zero(mesh, kind, stage):
    engine = start(mesh, shard(build(kind), mesh), configured(stage))
    return fit_engine(engine, range(4), mesh), tpa.full_state_dict(engine)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize(
    ("kind", "stage"),
    [
        ("own", 3),
        ("falcon", 2),
        *(pytest.param(kind, 3, marks=pytest.mark.slow) for kind in ("torch", "t5", "bert")),
    ],
)
def test_zero_matches_one_process(kind, stage):
    history, state = run_ranks(4, under_zero, kind, stage, tp=2)[0]
    close(history, one_process(kind)[0])
    close(state, one_process(kind)[1])


def with_adafactor(mesh):
    reference = build("own")
    model = shard(copy.deepcopy(reference), mesh)
    for each in (model, reference):
        optimizer = torch.optim.Adafactor(each.parameters(), lr=0.02)
        if each is model:
            optimizer = tpa.whole_tensor_optimizer(model, optimizer)
        fit(each, optimizer, range(2), mesh if each is model else None)
    close(tpa.full_state_dict(model), dict(reference.state_dict()), 1e-4)


def test_an_optimizer_of_whole_tensors_takes_fused_shards():
    run_ranks(3, with_adafactor)


def by_the_chain_rule(adapted_model, logits):
    """Return the factors' gradients from those of the merged weights.

    PEFT's own are off for `nn.MultiheadAttention`, since it unmerges a weight that backward needs.
    """
    merged = build("torch")
    pairs = {}
    for path, layer in adapted_model.named_modules():
        if hasattr(layer, "lora_A"):
            name = path.removeprefix("base_model.model.").replace(".base_layer", "")
            name += ".in_proj_weight" if name.endswith("attn") else ".weight"
            pairs[path] = (layer, merged.get_parameter(name))
            merged.get_parameter(name).data += layer.get_delta_weight("default").detach()
    logits(merged).sin().mean().backward()
    found = {}
    for path, (layer, weight) in pairs.items():
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        gradient = weight.grad * layer.scaling["default"]
        found[f"{path}.lora_A.default.weight"] = b.T @ gradient
        found[f"{path}.lora_B.default.weight"] = gradient @ a.T
    return found


def adapted(mesh, kind, targets, folder):
    import peft

    def inner(model):
        return model.model if isinstance(model, SummedLoss) else model

    def logits(model):
        ids = tokens(2, 9)
        if kind in ("own", "torch"):
            return model(ids, ids)["logits"]
        return model(input_ids=ids, **({"decoder_input_ids": ids} if kind == "t5" else {})).logits

    settings = {"r": 3, "target_modules": targets, "init_lora_weights": False}
    model = tpa.get_peft_model(shard(inner(build(kind)), mesh), peft.LoraConfig(**settings))
    model.save_pretrained(folder)
    reference = peft.PeftModel.from_pretrained(inner(build(kind)), folder, is_trainable=True)
    found = [logits(each) for each in (model, reference)]
    for each in found:
        each.sin().mean().backward()
    close(*found, 1e-4)
    expected = gradients(reference)
    if kind == "torch":
        expected = by_the_chain_rule(reference, logits)
    close(tpa.full_gradients(model), expected, 1e-4)

    with model.disable_adapter():
        close(logits(model), logits(inner(build(kind))), 1e-4)
    loaded = tpa.load_adapter(shard(inner(build(kind)), mesh), folder).merge_and_unload()
    close(logits(loaded), logits(reference.merge_and_unload()), 1e-4)


@needs_peft
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("own", ["qkv", "proj", "gate", "up", "down"]),
        ("torch", ["self_attn", "linear1", "linear2"]),
        ("gpt2", "all-linear"),
        ("t5", ["q", "v", "o", "wo"]),
    ],
)
def test_an_adapter_is_pefts_own(kind, targets, tmp_path):
    run_ranks(3, adapted, kind, targets, tmp_path)


def wrongly_adapted(mesh):
    import peft

    for targets in (["head"], ["distances"], "all-linear"):
        with pytest.raises(ValueError, match="LoRA can be sharded on attention and MLP"):
            tpa.get_peft_model(shard(build("own"), mesh), peft.LoraConfig(target_modules=targets))
    # PEFT takes a Conv1D's size from its shard, so this would run.
    model = peft.get_peft_model(shard(build("gpt2").model, mesh), peft.LoraConfig())
    with pytest.raises(ValueError, match="has an adapter that is not sharded"):
        model(tokens(1, 4))


@needs_peft
def test_an_adapter_that_would_be_wrong_is_refused():
    run_ranks(2, wrongly_adapted)


ROWS = [{"input_ids": tokens(1, 7, seed)[0], "labels": seed % 2} for seed in range(12)]


def with_trainer(mesh, folder, resume=None):
    kind = transformers.AutoModelForSequenceClassification
    model = small_model("bert", kind, **NO_DROPOUT["bert"])
    trainer_class = transformers.Trainer
    if mesh.tp_size > 1:
        model = tpa.parallelize(model, mesh)
        trainer_class = tpa.Trainer
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4 // mesh.dp_size,
        max_steps=3,
        save_steps=2,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = trainer_class(model, arguments, train_dataset=ROWS)
    trainer.train(resume)
    trainer.save_model()
    return torch.from_numpy(trainer.predict(ROWS[:5]).predictions)


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_trainer_tunes_a_classifier_as_on_one_device(tmp_path):
    (expected,) = run_ranks(1, with_trainer, tmp_path / "one")
    close(run_ranks(2, with_trainer, tmp_path / "two")[0], expected)
    checkpoint = str(tmp_path / "two" / "checkpoint-2")
    close(run_ranks(3, with_trainer, tmp_path / "three", checkpoint)[0], expected)
    kind = transformers.AutoModelForSequenceClassification
    saved = [dict(kind.from_pretrained(tmp_path / name).state_dict()) for name in ("two", "one")]
    close(*saved)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_trainer_with_replicas_equals_transformers_own_with_as_many(tmp_path):
    expected = run_ranks(2, with_trainer, tmp_path / "stock", tp=1)[0]
    close(run_ranks(4, with_trainer, tmp_path / "ours", tp=2)[0], expected)
