from functools import cache, partial
from importlib import import_module, reload
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import tp_attention as tpa
from tests.models import close, tiny_model, tokens
from tests.ranks import run_ranks
from tests.targets import Target, cases
from tests.training import assert_trained_alike

pytestmark = pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
ROWS = [{"input_ids": tokens(1, 5 + seed % 4, seed)[0]} for seed in range(24)]
LOAD_THE_BEST = {
    "load_best_model_at_end": True,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "greater_is_better": True,
}


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def accuracy(outputs):
    labels = outputs.label_ids[:, 1:]
    is_real = labels != -100
    logits = torch.from_numpy(outputs.predictions[:, :-1][is_real])
    nll = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[is_real]))
    return {"rows": len(labels), "nll": nll.item()}


def saved_weights(folder):
    return dict(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict())


def logged_steps(trainer):
    return [row for row in trainer.state.log_history if "grad_norm" in row]


class Outcome(NamedTuple):
    history: torch.Tensor  # each step's loss and gradient norm
    eval_loss: torch.Tensor
    counts: tuple[int, int]  # the rows evaluated, and the tokens trained on
    state: dict[str, torch.Tensor]


def run(mesh, folder, resume=None, **changes):
    """Train with our Trainer if `mesh` shards the model, and otherwise with transformers' own."""
    model = tiny_model("qwen3", (6, 1), use_cache=False)
    trainer_class = transformers.Trainer
    if mesh.store is not None and mesh.cp_tp.size > 1:
        model = tpa.parallelize(model, mesh)
        trainer_class = tpa.Trainer
    options = {
        "per_device_train_batch_size": 2 // mesh.dp_size,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "max_steps": 6,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.05,
        "logging_steps": 1,
        "save_steps": 3,
        "use_cpu": mesh.device.type == "cpu",
        "disable_tqdm": True,
        "include_num_input_tokens_seen": "non_padding",
    }
    arguments = transformers.TrainingArguments(str(folder), **options | changes)
    trainer = trainer_class(model, arguments, collate, ROWS, ROWS[:7], compute_metrics=accuracy)
    trainer.train(str(resume) if resume else None)
    history = [[row["loss"], row["grad_norm"]] for row in logged_steps(trainer)]
    metrics = trainer.evaluate()
    trainer.save_model(str(folder / "final"))
    return Outcome(
        history=torch.tensor(history),
        eval_loss=torch.tensor(metrics["eval_nll"]),
        counts=(metrics["eval_rows"], trainer.state.num_input_tokens_seen),
        state=tpa.full_state_dict(trainer.model),
    )


def assert_matches(found, expected, folder):
    close(found.history, expected.history)
    close(found.eval_loss, expected.eval_loss)
    close(found.state, expected.state)
    assert found.counts == expected.counts
    close(saved_weights(folder / "final"), found.state)


def test_training_evaluation_saving_and_resuming_match_one_process(tmp_path):
    expected = run_ranks(1, run, tmp_path / "one")[0]
    checkpoint = tmp_path / "four" / "checkpoint-3"
    for size, tp, name, resume in [
        (4, 2, "four", None),
        (4, 2, "again", checkpoint),
        (3, 3, "three", checkpoint),
    ]:
        found = run_ranks(size, run, tmp_path / name, resume, tp=tp)[-1]
        assert_matches(found, expected, tmp_path / name)
    assert (checkpoint / "checkpoint.json").exists()
    assert not (checkpoint / "optimizer.pt").exists()  # which would be one rank's state


AUTO = {
    "train_batch_size": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": {
            "torch_adam": True,
            **dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
        },
    },
}


def under_zero(mesh, folder, stage, resume=None, **changes):
    sizes = {"stage": stage, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": 0}
    config = (AUTO if stage % 2 else {}) | {"zero_optimization": sizes}
    return run(mesh, folder, resume, deepspeed=config, **changes)


SHORT_LAST_STEP = {"gradient_accumulation_steps": 5, "save_steps": 4}  # at the end of an epoch


@pytest.fixture(scope="module")
def with_short_last_step(tmp_path_factory):
    return run_ranks(1, partial(run, **SHORT_LAST_STEP), tmp_path_factory.mktemp("one"))[0]


@needs_deepspeed
@pytest.mark.slow
@pytest.mark.parametrize(
    "stage", [*(pytest.param(n, marks=pytest.mark.exhaustive) for n in (0, 1)), 2, 3]
)
def test_deepspeed_with_auto_values_matches_one_process_also_on_resuming(
    stage, with_short_last_step, tmp_path
):
    work = partial(under_zero, **SHORT_LAST_STEP)
    checkpoint = tmp_path / "four" / "checkpoint-4"
    for name, resume in (("four", None), ("again", checkpoint)):
        found = run_ranks(4, work, tmp_path / name, stage, resume, tp=2)[-1]
        assert_matches(found, with_short_last_step, tmp_path / name)
    assert (checkpoint / "global_step4").is_dir()


def as_a_script_would(mesh, folder, source):
    schedule = {
        "type": "WarmupLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
    }
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=6,
        warmup_steps=2,
        learning_rate=1e-2,
        save_steps=3,
        logging_steps=1,
        bf16=True,
        use_cpu=True,
        deepspeed=AUTO | {"scheduler": schedule, "zero_optimization": {"stage": 3}},
        **LOAD_THE_BEST,
    )
    model = tpa.from_pretrained(source, mesh)  # after the arguments, which name ZeRO-3
    trainer = tpa.Trainer(model, arguments, collate, ROWS, ROWS)
    trainer.train()
    assert logged_steps(trainer)[-1]["learning_rate"] == 1e-2
    saved = saved_weights(folder / "checkpoint-3")
    close(tpa.full_state_dict(trainer.model), saved)
    assert saved["lm_head.weight"].dtype == torch.bfloat16


@needs_deepspeed
def test_deepspeeds_own_scheduler_bfloat16_and_the_best_model_work(tmp_path):
    tiny_model(use_cache=False).save_pretrained(tmp_path / "model")
    run_ranks(2, as_a_script_would, tmp_path / "run", tmp_path / "model")


def best_in_bf16(mesh, folder):
    found = run(mesh, folder, bf16=True, save_only_model=True, **LOAD_THE_BEST)
    close(saved_weights(folder / "checkpoint-3"), found.state)
    with pytest.raises(ValueError, match="auto_find"):
        run(mesh, folder, auto_find_batch_size=True)


def test_the_best_model_is_loaded_at_the_end_and_unsound_options_are_refused(tmp_path):
    run_ranks(2, best_in_bf16, tmp_path)


def import_without_a_private_method(mesh):
    module = import_module(tpa.Trainer.__module__)
    del transformers.Trainer._load_rng_state
    with pytest.raises(ImportError, match=r"transformers .* has no Trainer\._load_rng_state"):
        reload(module)


def test_a_transformers_without_a_method_that_we_override_is_refused():
    run_ranks(1, import_without_a_private_method)


def on_target(mesh, target, folder):
    found = run(mesh, folder, bf16=target.is_narrow)
    return found.history, found.state


@cases("ranks", gpu=[2])
def test_it_trains_like_transformers_own_on_the_cpu(target, ranks, tmp_path):
    @cache
    def reference(dtype):
        return Target("cpu", dtype).run(1, on_target, tmp_path / str(dtype))[0]

    found = target.run(ranks, on_target, tmp_path / "ours")[0]
    assert_trained_alike(target, found, reference, tiny_model("qwen3", (6, 1)).state_dict())
