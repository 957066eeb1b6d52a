"""From a file of data through `data` and `train` to `generate`."""

import json
import math
import os
import shutil
from functools import partial

import pytest
import transformers

from tests.launch.commands import command, long_ago, metrics
from tests.models import tiny_model

ROWS = [
    {"instruction": f"Say {word}", "input": "", "output": word}
    for word in ("a", "b", "c", "d", "e")
]


@pytest.fixture
def run(offline_folder, tmp_path):
    """The file of a run on a base model, which stops at another token than a turn's end.

    Its chat template prints the year.
    """
    model = shutil.copytree(offline_folder, tmp_path / "model")
    tiny_model("qwen3", vocab_size=258, eos_token_id=1).save_pretrained(model)
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%Y') }}" + template.read_text())
    (tmp_path / "alpaca.json").write_text(json.dumps(ROWS, indent=2))
    (tmp_path / "run.yaml").write_text(
        f"model: model\ndata: alpaca.json\noutput: {tmp_path / 'out'}\n"
        "sequence_length: 40\nbatch_size: 2\n"
    )
    return tmp_path / "run.yaml"


def test_data_counts_and_shows_what_is_learned(run, offline_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(offline_folder)
    found = command("data", run, "--rows", 3, "--json").json
    preview = found.pop("preview")
    assert found == {"rows": 5, "tokens": 5 * 31, "learned_tokens": 10, "steps_per_epoch": 3}
    learned = [[label for label in row["labels"] if label != -100] for row in preview]
    assert [tokenizer.decode(ids) for ids in learned] == ["a</s>", "b</s>", "c</s>"]
    for row in preview:
        pairs = zip(row["input_ids"], row["labels"], strict=True)
        assert all(label in (token, -100) for token, label in pairs)

    shown = command("data", run, "batch_size=5").out
    assert "<s>user: Say b</s><s>assistant: ⟦b</s>⟧" in shown
    assert "9 tokens of padding" in shown
    assert "1 steps in an epoch" in shown


@pytest.mark.parametrize(
    "lora", [[], ["lora={r: 4, modules_to_save: [embed_tokens, lm_head]}"]], ids=["whole", "lora"]
)
def test_a_base_model_trained_for_epochs_stops_at_the_end_of_its_turn(run, lora, tmp_path):
    settings = ["epochs=15", "steps=1", "warmup_ratio=0.1", "learning_rate=3e-2", *lora]
    outcome = command("train", run, *settings, "--json")
    assert outcome.json["step"] == math.ceil(15 * 5 / 2)
    assert "5 rows, 155 tokens, 10 learned tokens" in outcome.err
    rates = [row["learning_rate"] for row in metrics(tmp_path / "out")]
    assert rates[2:5] == pytest.approx([2.25e-2, 3e-2, 3e-2])

    assert command("export", tmp_path / "out", tmp_path / "exported").status == 0
    for folder in (tmp_path / "out" / "final", tmp_path / "exported"):
        model = ["--model", folder]
        if lora:
            model = ["--model", tmp_path / "model", "--adapter", folder]
        reply = command("generate", *model, "--prompt", "Say b", "--json").json
        assert reply["token_ids"][1:] == [0]


def test_a_run_resumes_on_another_day_even_if_its_token_file_is_gone(run, tmp_path):
    assert command("train", run, "steps=1", before=long_ago).status == 0
    shutil.rmtree(tmp_path / "out" / "data")
    assert command("train", run, "steps=2", "--json").json["step"] == 2
    assert "2001" in command("data", run).out
    assert "2001" not in command("data", run, f"output={tmp_path / 'new'}").out


@pytest.mark.slow
def test_wandb_and_mlflow_get_every_step_of_a_resumed_run_as_one_run(run, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("wandb")
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    for steps in (2, 3):
        argv = ["train", run, f"steps={steps}", "report_to=[wandb, mlflow]", "--json"]
        assert command(*argv, before=partial(update_environment, offline)).json["step"] == steps
    losses = [row["loss"] for row in metrics(tmp_path / "out")]
    files = list((tmp_path / "out" / "wandb").glob("offline-run-*/*.wandb"))
    logged = b"".join(file.read_bytes() for file in files)
    assert len({file.name for file in files}) == 1
    assert all(str(loss).encode() in logged for loss in losses)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline.items():
            patch.setenv(name, value)
        client = mlflow.MlflowClient()
        (only,) = client.search_runs(["0"])
        history = client.get_metric_history(only.info.run_id, "loss")
        assert [point.value for point in history] == losses


def update_environment(values):
    os.environ.update(values)
