"""Absurd or misspelt input gets one line, under a cap on memory."""

import resource

import psutil
import pytest
import torch

import tp_attention as tpa
from tests.launch.commands import command
from tests.launch.test_train import needs_deepspeed, needs_peft
from tests.models import tiny_model
from tp_attention.launch.training.settings import read_settings

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
FILES = {
    "bomb.yaml": BOMB,
    "circle.yaml": "lora: &a {r: *a}",
    "deep.yaml": "lora: " + "[" * 100_000,
    "long.yaml": "data: [" + "a," * 10**6 + "]",
    "twice.yaml": "steps: 1\nlora:\n  r: 1\n  r: 2\n",
    "deep.json": '{"a":' * 100_000,
    "deep.jsonl": "[" * 100_000,
    "empty.json": "\n",
    "text.json": '{"optimizer": {"type": "AdamW", "params": {"weight_decay": "0.1"}}}',
    "typo.json": '{"optimizer": {"type": "Adamm"}}',
    "twice.json": '{"fp16": {}, "fp16": {}}',
}


def capped():
    size = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("verify --tp 10000", "is 10000 processes"),
        ("TRAIN --dp 10000", "is 10000 processes"),
        ("train {tmp}/bomb.yaml", "counting each use of an alias"),
        ("train {tmp}/long.yaml", "more than 32768 values"),
        ("train {tmp}/circle.yaml", "levels deep"),
        ("train {tmp}/deep.yaml", "levels deep"),
        ("train {tmp}/twice.yaml", "line 4: the key 'r' stands twice"),
        ("TRAIN batch_size=1e12", "batch_size must be at least 1 and below"),
        ("TRAIN sequence_length=1e7 batch_size=1000", "batch_size × sequence_length"),
        ("TRAIN steps=1" + "0" * 400, "steps must be"),
        ("TRAIN data=deep.jsonl", "deep.jsonl, line 1"),
        (
            "TRAIN model_config.num_hidden_layers=1000000000",
            "num_hidden_layers must be from 1 to 1024",
        ),
        ("TRAIN model_config.vocab_size=16000000 model_config.hidden_size=600000", "do not fit"),
        ("plan --heads 32 --layers 1000000000", "num_hidden_layers must be from 1 to 1024"),
        ("plan --heads 1000000000 --tp 1000000000", "num_attention_heads must be"),
        ("plan --heads 8 --hidden-size 4", "head_dim must be from 1"),
        ("plan --model {tmp}/deep.json", "deep.json is not valid JSON"),
        ("bench --model {model} --context 1000000000000", "do not fit"),
        ("generate --model {model} --prompt Hi --max-new-tokens 1000000000000", "do not fit"),
        pytest.param(
            "TRAIN lora.use_rslora=maybe", "use_rslora must be true or false", marks=needs_peft
        ),
        pytest.param("TRAIN lora.r=1000000000", "r must be a number from", marks=needs_peft),
        pytest.param("TRAIN deepspeed=empty.json", "it is empty", marks=needs_deepspeed),
        pytest.param("TRAIN deepspeed=twice.json", "'fp16' stands twice", marks=needs_deepspeed),
        pytest.param(
            "TRAIN deepspeed=text.json",
            "weight_decay to '0.1', which is no number",
            marks=needs_deepspeed,
        ),
        pytest.param(
            "TRAIN deepspeed=typo.json", "optimizer.type Adamm is unknown", marks=needs_deepspeed
        ),
        pytest.param(
            "TRAIN deepspeed=deep.json", "deep.json is no DeepSpeed", marks=needs_deepspeed
        ),
    ],
    ids=lambda value: value[:40],
)
def test_the_command_says_what_is_wrong(argv, message, training, offline_folder, tmp_path):
    for name, text in FILES.items():
        if name in argv:
            (tmp_path / name).write_text(text)
    argv = argv.replace("TRAIN", "train {tmp}/run.yaml model={model} sequence_length=512")
    argv = argv.format(tmp=tmp_path, model=offline_folder)
    outcome = command(*argv.split(), before=capped)
    assert outcome.status == 1, outcome.err
    assert message in outcome.err
    assert len(outcome.err.strip().splitlines()) == 1, outcome.err


def test_a_cache_of_an_absurd_size_is_refused_by_name():
    with pytest.raises(ValueError, match="max_tokens × batch_size must be below"):
        tpa.ShardedCache(tpa.parallelize(tiny_model(), tpa.Mesh()), 10**12)
    with pytest.raises(torch.OutOfMemoryError, match="max_tokens=2000000000"):
        tpa.ShardedCache(tpa.parallelize(tiny_model(head_dim=2**15), tpa.Mesh()), 2 * 10**9)


def test_yes_and_no_are_booleans_in_sections_too_and_aliases_work(training):
    _, file = training
    file.write_text(file.read_text() + "lora: {use_rslora: &off no, inference_mode: *off}\n")
    overrides = ["model_config.mlp_bias=On", "lora.target_modules=[on, q_proj]"]
    found = read_settings(str(file), overrides)
    assert found.lora == {
        "use_rslora": False,
        "inference_mode": False,
        "target_modules": ["on", "q_proj"],
    }
    assert found.model_config == {"mlp_bias": True}
