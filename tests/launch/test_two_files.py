"""A DeepSpeed file beside a run's YAML file, or beside Trainer's arguments."""

import json
from types import SimpleNamespace

import pytest
import transformers

from tests.ranks import run_ranks
from tp_attention.launch.training.deepspeed_config import deepspeed_config
from tp_attention.launch.training.settings import SHIPPED, read_settings
from tp_attention.zero.config import auto_paths

pytest.importorskip("deepspeed")
STEPS = 10
HIDDEN_SIZE = 64


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def auto(*names):
    return dict.fromkeys(names, "auto")


@pytest.fixture
def filled_for_command(tmp_path):
    def fill(overrides, config, replicas=1):
        path = tmp_path / "ds.json"
        path.write_text(json.dumps(config))
        settings = read_settings(None, [f"steps={STEPS}", f"deepspeed={path}", *overrides.split()])
        settings.fit_to(80)
        return deepspeed_config(settings, replicas, HIDDEN_SIZE)

    return fill


def filled_for_trainer(mesh, folder, arguments, config, replicas=1):
    from tp_attention.hf.training.trainer_zero import filled_config

    args = transformers.TrainingArguments(str(folder), use_cpu=True, **arguments)
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=HIDDEN_SIZE))
    return filled_config(config, args, model, replicas=replicas, steps=STEPS)


@pytest.mark.parametrize(
    ("overrides", "config", "message"),
    [
        ("schedule=linear", scheduler("WarmupLR"), "schedule is linear, but .* scheduler WarmupLR"),
        (
            "warmup_steps=3",
            scheduler("WarmupLR", warmup_num_steps=5),
            "warmup_steps is 3.*steps to 5",
        ),
        ("warmup_ratio=0.2", scheduler("WarmupLR", warmup_num_steps=5), "warmup_ratio is 0.2"),
        ("warmup_steps=3", scheduler("OneCycle"), "warmup_steps is 3.*OneCycle"),
        ("", scheduler("WarmupDecayLR", total_num_steps=99), "steps is 10.*total_num_steps to 99"),
        (
            "min_learning_rate=1e-5",
            scheduler("WarmupCosineLR", cos_min_ratio=0.1),
            "min_learning_rate",
        ),
        ("learning_rate=5e-4", optimizer("AdamW", lr=1e-3), "learning_rate is 0.0005.*lr to 0.001"),
        ("learning_rate=5e-4", scheduler("WarmupLR", warmup_max_lr=1e-3), "warmup_max_lr to 0.001"),
        (
            "",
            optimizer("AdamW", lr=5e-4) | scheduler("WarmupLR", warmup_max_lr=1e-3),
            "learning_rate is 0.0005.*warmup_max_lr to 0.001",
        ),
        ("adam_beta2=0.95", optimizer("AdamW", betas=[0.9, 0.999]), "adam_beta2 is 0.95"),
        ("weight_decay=0.1", optimizer("AdamW", weight_decay=0), "weight_decay is 0.1"),
        ("adam_beta1=0.8", optimizer("SGD"), "adam_beta1 is 0.8.*optimizer SGD"),
        ("precision=float32", {"bfloat16": {"enabled": True}}, "sets bf16.enabled to True"),
    ],
)
def test_a_setting_with_two_values_is_refused(overrides, config, message, filled_for_command):
    with pytest.raises(ValueError, match=message):
        filled_for_command(overrides, config)


TWO_VALUES_FOR_TRAINER = [
    ({"learning_rate": 5e-4}, optimizer("AdamW", lr=1e-3), "learning_rate is 0.0005.*lr to 0.001"),
    ({"learning_rate": 5e-5}, optimizer("AdamW", lr=1e-3), "learning_rate is 5e-05"),  # the default
    ({"adam_beta2": 0.9}, optimizer("AdamW", betas=[0.9, 0.999]), "adam_beta2 is 0.9,"),
    ({"optim": "sgd"}, optimizer("AdamW"), "optim is sgd.*optimizer AdamW"),
    ({"warmup_steps": 3}, scheduler("WarmupLR", warmup_num_steps=5), "warmup_steps is 3"),
    ({}, scheduler("WarmupDecayLR", total_num_steps=99), "steps is 10.*total_num_steps to 99"),
    ({"max_grad_norm": 2.0}, {"gradient_clipping": 5}, "gradient_clipping to 5.*needs 2"),
    ({"per_device_train_batch_size": 2}, {"train_batch_size": 4}, "train_batch_size to 4"),
    ({"bf16": True}, {"bf16": {"enabled": False}}, "bf16.enabled to False"),
]


def trainers_refusals(mesh, folder):
    for arguments, config, message in TWO_VALUES_FOR_TRAINER:
        with pytest.raises(ValueError, match=message):
            filled_for_trainer(mesh, folder, arguments, config)


def test_an_argument_of_trainers_with_two_values_is_refused(tmp_path):
    pytest.importorskip("accelerate")
    run_ranks(1, trainers_refusals, tmp_path)


def test_what_only_one_file_gives_counts_and_both_may_agree(filled_for_command):
    config = filled_for_command(
        "schedule=linear warmup_steps=3 min_learning_rate=1e-4 adam_beta1=0.8",
        optimizer("AdamW", lr=5e-3, betas=[0.8, 0.99]) | scheduler("WarmupDecayLR"),
    )
    assert config["optimizer"]["params"] == {"lr": 5e-3, "betas": [0.8, 0.99]}
    assert config["scheduler"]["params"] == {
        "warmup_num_steps": 3,
        "total_num_steps": STEPS,
        "warmup_max_lr": 5e-3,
        "warmup_min_lr": 1e-4,
    }


def test_an_auto_that_we_have_no_value_for_stays_only_if_deepspeed_has_one(filled_for_command):
    config = filled_for_command("", {"zero_optimization": auto("sub_group_size")})
    assert auto_paths(config) == ["zero_optimization.sub_group_size"]
    for config in ({"zero_optimization": auto("stage")}, optimizer("SGD", momentum="auto")):
        with pytest.raises(ValueError, match="which needs a value"):
            filled_for_command("", config)


ALL_AUTO = optimizer("AdamW", **auto("lr", "betas", "eps", "weight_decay"))
WARMUP = auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps")


@pytest.mark.parametrize(
    ("sections", "schedule", "warmup_steps"),
    [
        (ALL_AUTO | scheduler("WarmupDecayLR", **WARMUP, total_num_steps="auto"), "linear", 3),
        (ALL_AUTO | scheduler("WarmupLR", **WARMUP), "constant", 0),
        (optimizer("AdamW") | scheduler("WarmupCosineLR"), "cosine", 3),
    ],
    ids=["all auto", "no warm-up", "all left out"],
)
def test_the_command_and_trainer_fill_in_the_same_from_the_same_settings(
    sections, schedule, warmup_steps, filled_for_command, tmp_path
):
    pytest.importorskip("accelerate")
    config = json.loads((SHIPPED / "zero3.json").read_text()) | sections
    shared = {
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-6,
        "max_grad_norm": 0.5,
        "warmup_steps": warmup_steps,
    }
    keys = {"batch_size": 24, "micro_batch_size": 3, "precision": "bfloat16", "schedule": schedule}
    overrides = " ".join(f"{key}={value}" for key, value in (shared | keys).items())
    arguments = shared | {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 4,
        "bf16": True,
        "lr_scheduler_type": schedule,
    }

    filled = filled_for_command(overrides, config, replicas=2)
    assert filled == run_ranks(1, filled_for_trainer, tmp_path, arguments, config, 2)[0]
    assert not auto_paths(filled)
    assert filled["train_batch_size"] == 24
    assert filled["optimizer"]["params"]["betas"] == [0.8, 0.9]
    assert filled["scheduler"]["params"]["warmup_num_steps"] == max(1, warmup_steps)
