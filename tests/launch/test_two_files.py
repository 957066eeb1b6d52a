"""A run's YAML file beside a DeepSpeed file."""

import json

import pytest

from tp_attention.launch.training.deepspeed_config import deepspeed_config
from tp_attention.launch.training.settings import read_settings

pytest.importorskip("deepspeed")


@pytest.fixture
def joined(tmp_path):
    def join(overrides, **sections):
        config = {
            name: {"type": kind, "params": params} for name, (kind, params) in sections.items()
        }
        (tmp_path / "ds.json").write_text(json.dumps(config))
        settings = read_settings(
            None, ["steps=10", f"deepspeed={tmp_path / 'ds.json'}", *overrides.split()]
        )
        settings.fit_to(80)
        return deepspeed_config(settings, 1, 64)

    return join


@pytest.mark.parametrize(
    ("overrides", "sections", "message"),
    [
        (
            "schedule=linear",
            {"scheduler": ("WarmupLR", {})},
            "schedule is linear, but .* has the scheduler WarmupLR",
        ),
        (
            "warmup_steps=3",
            {"scheduler": ("WarmupLR", {"warmup_num_steps": 5})},
            "warmup_steps is 3.*steps to 5",
        ),
        (
            "warmup_ratio=0.2",
            {"scheduler": ("WarmupLR", {"warmup_num_steps": 5})},
            "warmup_ratio is 0.2",
        ),
        ("warmup_steps=3", {"scheduler": ("OneCycle", {})}, "warmup_steps is 3.*OneCycle"),
        (
            "",
            {"scheduler": ("WarmupDecayLR", {"total_num_steps": 99})},
            "steps is 10.*total_num_steps to 99",
        ),
        (
            "min_learning_rate=1e-5",
            {"scheduler": ("WarmupCosineLR", {"cos_min_ratio": 0.1})},
            "min_learning_rate",
        ),
        (
            "learning_rate=5e-4",
            {"optimizer": ("AdamW", {"lr": 1e-3})},
            "learning_rate is 0.0005.*lr to 0.001",
        ),
        (
            "learning_rate=5e-4",
            {"scheduler": ("WarmupLR", {"warmup_max_lr": 1e-3})},
            "warmup_max_lr to 0.001",
        ),
        (
            "",
            {
                "optimizer": ("AdamW", {"lr": 5e-4}),
                "scheduler": ("WarmupLR", {"warmup_max_lr": 1e-3}),
            },
            "learning_rate is 0.0005.*warmup_max_lr to 0.001",
        ),
        (
            "adam_beta2=0.95",
            {"optimizer": ("AdamW", {"betas": [0.9, 0.999]})},
            "adam_beta2 is 0.95",
        ),
        ("weight_decay=0.1", {"optimizer": ("AdamW", {"weight_decay": 0})}, "weight_decay is 0.1"),
        ("adam_beta1=0.8", {"optimizer": ("SGD", {})}, "adam_beta1 is 0.8.*optimizer SGD"),
    ],
)
def test_a_setting_with_two_values_is_refused(overrides, sections, message, joined):
    with pytest.raises(ValueError, match=message):
        joined(overrides, **sections)


def test_what_only_one_file_gives_counts_and_both_may_agree(joined):
    overrides = "schedule=linear warmup_steps=3 min_learning_rate=1e-4 adam_beta1=0.8"
    config = joined(
        overrides,
        optimizer=("AdamW", {"lr": 5e-3, "betas": [0.8, 0.99]}),
        scheduler=("WarmupDecayLR", {}),
    )
    assert config["optimizer"]["params"] == {"lr": 5e-3, "betas": [0.8, 0.99]}
    expected = {
        "warmup_num_steps": 3,
        "total_num_steps": 10,
        "warmup_max_lr": 5e-3,
        "warmup_min_lr": 1e-4,
    }
    assert config["scheduler"]["params"] == expected
