from functools import cache, partial
from importlib.util import find_spec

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
ROWS = [{"input_ids": tokens(1, 5 + seed % 4, seed)[0]} for seed in range(24)]


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def accuracy(outputs):
    real = outputs.label_ids[:, 1:] != -100
    chosen = torch.from_numpy(outputs.predictions[:, :-1][real]).log_softmax(-1)
    return {
        "rows": len(real),
        "nll": -chosen.gather(1, torch.from_numpy(outputs.label_ids[:, 1:][real])[:, None])
        .mean()
        .item(),
    }


def run(mesh, folder, resume=None, **changes):
    is_ours, model = (
        mesh.store is not None and mesh.cp_tp.size > 1,
        tiny_model("qwen3", (6, 1), use_cache=False),
    )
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
    trainer = (tpa.Trainer if is_ours else transformers.Trainer)(
        tpa.parallelize(model, mesh) if is_ours else model,
        transformers.TrainingArguments(str(folder), **options | changes),
        collate,
        ROWS,
        ROWS[:7],
        compute_metrics=accuracy,
    )
    trainer.train(resume and str(resume))
    history = [
        [row["loss"], row["grad_norm"]] for row in trainer.state.log_history if "grad_norm" in row
    ]
    metrics = trainer.evaluate()
    trainer.save_model(str(folder / "final"))
    counts = metrics["eval_rows"], trainer.state.num_input_tokens_seen
    return (
        torch.tensor(history),
        torch.tensor(metrics["eval_nll"]),
        counts,
        tpa.full_state_dict(trainer.model),
    )


def test_training_evaluation_saving_and_resuming_match_one_process(tmp_path):
    expected = run_ranks(1, run, tmp_path / "one")[0]
    checkpoint = tmp_path / "four" / "checkpoint-3"
    for size, tp, folder, resume in [
        (4, 2, "four", None),
        (4, 2, "again", checkpoint),
        (3, 3, "three", checkpoint),
    ]:
        history, loss, counts, state = run_ranks(size, run, tmp_path / folder, resume, tp=tp)[-1]
        close(history, expected[0])
        close(loss, expected[1])
        close(state, expected[3])
        assert counts == expected[2]
        close(
            dict(
                transformers.AutoModelForCausalLM.from_pretrained(
                    tmp_path / folder / "final"
                ).state_dict()
            ),
            state,
        )
    names = {path.name for path in checkpoint.iterdir()}
    assert (
        "checkpoint.json" in names and "optimizer.pt" not in names
    )  # which would be one rank's state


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


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.slow
@pytest.mark.parametrize("stage", range(4))
def test_deepspeed_with_auto_values_matches_one_process_also_on_resuming(stage, tmp_path):
    changes = {"gradient_accumulation_steps": 5, "save_steps": 4}  # an epoch ends on a shorter step
    expected = run_ranks(1, partial(run, **changes), tmp_path / "one")[0]
    for folder, resume in (("four", None), ("again", tmp_path / "four" / "checkpoint-4")):
        history, loss, counts, state = run_ranks(
            4, partial(under_zero, **changes), tmp_path / folder, stage, resume, tp=2
        )[-1]
        close(
            {"history": history, "loss": loss} | state,
            {"history": expected[0], "loss": expected[1]} | expected[3],
        )
        close(
            dict(
                transformers.AutoModelForCausalLM.from_pretrained(
                    tmp_path / folder / "final"
                ).state_dict()
            ),
            state,
        )
        assert (
            counts == expected[2] and (tmp_path / "four" / "checkpoint-4" / "global_step4").is_dir()
        )


def as_a_script_would(mesh, folder, source):
    schedule = {
        "type": "WarmupLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
    }
    config = AUTO | {"scheduler": schedule, "zero_optimization": {"stage": 3}}
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "greater_is_better": True,
    }
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=6, warmup_steps=2, learning_rate=1e-2, save_steps=3, logging_steps=1, bf16=True,
        use_cpu=True, deepspeed=config, **best,
    )  # fmt: skip
    trainer = tpa.Trainer(
        tpa.from_pretrained(source, mesh), arguments, collate, ROWS, ROWS
    )  # after the arguments
    trainer.train()
    assert [row["learning_rate"] for row in trainer.state.log_history if "grad_norm" in row][
        -1
    ] == 1e-2
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-3").state_dict()
    close(tpa.full_state_dict(trainer.model), dict(saved))
    assert saved["lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeeds_own_scheduler_bfloat16_and_the_best_model_work(tmp_path):
    tiny_model(use_cache=False).save_pretrained(tmp_path / "model")
    run_ranks(2, as_a_script_would, tmp_path / "run", tmp_path / "model")


def best_in_bf16(mesh, folder):
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "greater_is_better": True,
    }
    state = run(mesh, folder, bf16=True, save_only_model=True, **best)[3]
    close(
        dict(
            transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-3").state_dict()
        ),
        state,
    )
    with pytest.raises(ValueError, match="auto_find"):
        run(mesh, folder, auto_find_batch_size=True)


def test_the_best_model_is_loaded_at_the_end_and_unsound_options_are_refused(tmp_path):
    run_ranks(2, best_in_bf16, tmp_path)


def on_target(mesh, target, folder):
    history, _, _, state = run(mesh, folder, bf16=target.is_narrow)
    return history, state


@cases("ranks", gpu=[2])
def test_it_trains_like_transformers_own_on_the_cpu(target, ranks, tmp_path):
    @cache
    def reference(dtype):
        return Target("cpu", dtype).run(1, on_target, tmp_path / str(dtype))[0]

    found = target.run(ranks, on_target, tmp_path / "ours")[0]
    assert_trained_alike(target, found, reference, tiny_model("qwen3", (6, 1)).state_dict())
