"""What a run does to its folder, what it takes for the same run, and `export`."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.launch.commands import command, metrics, wait_for
from tests.launch.faults import plant
from tests.launch.test_train import assert_same_weights, needs_deepspeed, needs_peft, weights
from tests.models import close
from tp_attention.launch import lock
from tp_attention.launch.commands import train
from tp_attention.launch.training import loop
from tp_attention.launch.training.run_folder import RunFolder
from tp_attention.zero import checkpoint

ZERO = pytest.param("deepspeed=zero1.json", marks=needs_deepspeed)


@pytest.fixture
def training(training, offline_folder):
    overrides = [f"model={offline_folder}", "eval_data=", "steps=2", "schedule=constant"]
    return [*training, *overrides, "--json"]


def logged(output, key):
    return [row[key] for row in metrics(output)]


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def impatient():
    lock._PATIENCE = 0.2


def test_a_second_job_is_refused_and_a_killed_one_blocks_nothing(training, tmp_path):
    def second_job(pids):
        wait_for((tmp_path / "fault").exists)
        before = contents(tmp_path / "out")
        assert "another job is running in" in command(*training, before=impatient).err
        export = command("export", tmp_path / "out", tmp_path / "model", before=impatient)
        assert "another job" in export.err
        assert contents(tmp_path / "out") == before
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    training += ["steps=5"]
    stall = partial(plant, "backward", "stalls", tmp_path / "fault")
    command(*training, ranks=2, before=stall, meanwhile=second_job)
    assert command(*training).json
    assert logged(tmp_path / "out", "step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("engine", ["fsdp=false", ZERO])
def test_a_run_without_a_checkpoint_moves_what_it_finds_aside_and_says_so(
    engine, training, tmp_path
):
    out = tmp_path / "out"
    assert command(*training, engine, "learning_rate=0.1").json
    for name in ("checkpoint.json", "latest"):
        (out / "checkpoint" / name).unlink(missing_ok=True)
    before = set(contents(out).values())
    outcome = command(*training, engine)
    assert outcome.json
    assert "starts anew; moved checkpoint/s" in outcome.err
    assert "final was not written" in outcome.err
    assert before <= set(contents(out).values()) and len(metrics(out)) == 2
    assert "moved" not in command(*training, engine, "steps=3").err


@needs_peft
def test_a_full_fine_tune_leaves_no_earlier_adapter_in_final(training, tmp_path):
    assert command(*training, "lora.r=2").json
    shutil.rmtree(tmp_path / "out" / "checkpoint")
    assert command(*training).json and not any((tmp_path / "out" / "final").glob("adapter*"))
    assert any((tmp_path / "out").glob("earlier-*/final/adapter_model.safetensors"))


@pytest.mark.parametrize("engine", ["fsdp=false", ZERO])
def test_the_last_checkpoints_are_kept_with_the_users_own_and_a_run_can_go_back(
    engine, training, tmp_path
):
    saves = tmp_path / "out" / "checkpoint"
    is_zero = "deepspeed" in engine
    training += [engine, "save_every=1", "keep_checkpoints=2"]
    assert command(*training, "steps=1").json
    (first,) = saves.glob("step-1" if is_zero else "shards-*")
    shutil.copytree(first, saves / "step-1-best")
    (saves / "step-9").mkdir()
    (saves / "step-9" / "notes.txt").write_text("mine")
    assert command(*training, "steps=4").json
    kept = sorted(path.stem for path in saves.glob("step-*"))
    assert kept == ["step-1-best", "step-3", "step-4", "step-9"]
    assert len(list(saves.glob("shards-*"))) == (0 if is_zero else 2)
    expected = {name: x.clone() for name, x in weights(tmp_path / "out").items()}
    if is_zero:
        (saves / "latest").write_text("step-3\n")
    else:
        shutil.copy(saves / "step-3.json", saves / "checkpoint.json")
    assert "3/4" in command(*training, "steps=4").err
    assert_same_weights(weights(tmp_path / "out"), expected)


def storing_the_tensorboard_key():
    """Store the settings as the releases did that had `tensorboard: true`."""
    find_progress = train.find_progress

    def with_the_key(*args):
        progress = find_progress(*args)
        given = [*progress["settings"]["given"], "tensorboard"]
        progress["settings"] |= {"tensorboard": True, "report_to": None, "given": given}
        return progress

    train.find_progress = with_the_key


def test_a_run_that_stored_the_tensorboard_key_exports_and_resumes(training, tmp_path):
    pytest.importorskip("tensorboard")
    out = tmp_path / "out"
    training += ["report_to=tensorboard"]
    assert command(*training, before=storing_the_tensorboard_key).json
    assert RunFolder(out).progress()["settings"]["tensorboard"] is True
    assert command("export", out, tmp_path / "model", "--json").json["step"] == 2
    before = metrics(out)
    assert command(*training, "steps=3").json["step"] == 3
    assert metrics(out)[:2] == before
    assert len(list(out.glob("tensorboard/events*"))) == 2


def failing_evaluation():
    loop.evaluate = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_failure_in_evaluation_loses_no_step_and_the_restart_evaluates(training, tmp_path):
    training += ["eval_data=sample-eval.jsonl"]
    assert command(*training, before=failing_evaluation).status
    first, second = metrics(tmp_path / "out")
    assert "eval_loss" not in second
    expected = command(*training, f"output={tmp_path / 'unbroken'}").json["eval_loss"]
    assert command(*training).json
    assert metrics(tmp_path / "out") == [first, second | {"eval_loss": expected}]


def altered(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    tensors["model.norm.weight"] = change(tensors["model.norm.weight"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@needs_peft
def test_a_run_knows_its_model_by_content_and_not_by_path(training, offline_folder, tmp_path):
    same = altered(offline_folder, tmp_path / "a" / "final", torch.clone)
    training += ["lora.r=2", f"model={same}"]
    assert command(*training).json
    other = altered(offline_folder, tmp_path / "b" / "final", lambda x: x.flip(0))
    before = contents(tmp_path / "out")
    for change, message in [
        (f"model={other}", "its weights differ"),
        ("lora.lora_alpha=4", "lora_alpha"),
        ("model_config.rms_norm_eps=0.1", "rms_norm_eps"),
    ]:
        assert message in command(*training, change).err and contents(tmp_path / "out") == before
    assert "2/3" in command(*training, "steps=3", f"model={offline_folder}", ranks=2).err


@needs_deepspeed
def test_a_changed_weight_decay_applies_under_deepspeed_as_without(training, tmp_path):
    for name, engine in (("out", "deepspeed=zero2.json"), ("plain", "fsdp=false")):
        for more in (["steps=1"], ["weight_decay=5"]):
            assert command(*training, engine, f"output={tmp_path / name}", *more).json
    close(weights(tmp_path / "out"), weights(tmp_path / "plain"))


def other_schedule_on_rank_1():
    read = train.read_settings
    if os.environ["RANK"] == "1":
        train.read_settings = lambda name, overrides: read(name, [*overrides, "schedule=linear"])


def test_ranks_compare_settings_that_are_words(training):
    outcome = command(*training, ranks=2, before=other_schedule_on_rank_1)
    assert "ranks disagree on schedule" in outcome.err


@pytest.mark.parametrize("engine", ["fsdp=false", ZERO])
def test_a_nan_loss_fails_the_run_and_nothing_is_saved_or_logged(
    engine, training, offline_folder, tmp_path
):
    broken = altered(offline_folder, tmp_path / "broken", lambda x: x * torch.nan)
    outcome = command(*training, engine, f"model={broken}", "max_grad_norm=0")
    assert outcome.status == 1
    assert "the loss at step 1 is nan" in outcome.err and "Traceback" not in outcome.err
    assert not outcome.out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".lock", "data"]


def test_a_step_that_leaves_a_weight_infinite_does_not_replace_the_checkpoint(training, tmp_path):
    assert command(*training, "steps=1").json
    before = contents(tmp_path / "out" / "checkpoint")
    outcome = command(*training, "learning_rate=1e38", "weight_decay=3")
    assert "a weight after step 2 is" in outcome.err
    assert contents(tmp_path / "out" / "checkpoint") == before


def killed_in_deepspeeds_save():
    checkpoint._Drafts.checksums = lambda _: os.kill(os.getpid(), signal.SIGKILL)


@needs_deepspeed
def test_what_a_killed_deepspeed_save_leaves_is_gone_before_the_next_step(training, tmp_path):
    training += ["deepspeed=zero1.json"]
    saves = tmp_path / "out" / "checkpoint"
    assert command(*training, "steps=1").json
    assert command(*training, before=killed_in_deepspeeds_save).status
    assert any((saves / "step-2").iterdir())
    assert command(*training, "steps=1").json
    assert [path.name for path in saves.glob("step-*")] == ["step-1"]


def full_disk(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_gets_one_line_with_the_file_and_the_run_goes_on_once_there_is_room(
    training, tmp_path
):
    def fails(place, *argv):
        outcome = command(*argv, before=partial(full_disk, 4000))
        assert outcome.status == 1 and "Traceback" not in outcome.err, outcome.err
        last_line = outcome.err.splitlines()[-1]
        assert re.match(f"tp-attention: cannot write {tmp_path / place}.*too large", last_line)

    fails("out/data/tokens", *training)
    assert command(*training, "steps=1").json
    saved, final = (contents(tmp_path / "out" / name) for name in ("checkpoint", "final"))
    fails("out/checkpoint", *training)
    fails("out/final", *training, "steps=1")
    fails("model", "export", tmp_path / "out", tmp_path / "model")
    assert [saved, final] == [contents(tmp_path / "out" / name) for name in ("checkpoint", "final")]
    assert command(*training).json["step"] == 2
    assert command("export", tmp_path / "out", tmp_path / "model").status == 0


def test_verify_prints_valid_json_for_a_model_with_nan(offline_folder, tmp_path):
    broken = altered(offline_folder, tmp_path / "broken", lambda x: x * torch.nan)
    outcome = command("verify", "--model", broken, "--json")
    assert outcome.status == 3 and json.loads(outcome.out)["logit_error"] is None


def test_generate_refuses_nan_logits_and_replaces_no_file_but_a_cache(offline_folder, tmp_path):
    broken = altered(offline_folder, tmp_path / "broken", lambda x: x * torch.nan)
    outcome = command("generate", "--model", broken, "--prompt", "Hi")
    assert outcome.status == 1 and "are NaN" in outcome.err and not outcome.out
    report = tmp_path / "report.txt"
    report.write_text("A long document.")
    argv = ["generate", "--model", offline_folder, "--max-new-tokens", 1]
    argv += ["--prompt-file", report, "--save-cache"]
    assert "is no saved cache" in command(*argv, report).err
    assert report.read_text() == "A long document."
    assert [command(*argv, tmp_path / "kv").status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "layout",
    [
        "fsdp=true",
        pytest.param("lora.r=2", marks=needs_peft),
        pytest.param("deepspeed=zero0.json", marks=[needs_deepspeed, pytest.mark.slow]),
        pytest.param(
            "deepspeed=zero2.json precision=bfloat16", marks=[needs_deepspeed, pytest.mark.slow]
        ),
        pytest.param("deepspeed=zero3.json precision=bfloat16", marks=needs_deepspeed),
        pytest.param(
            "deepspeed=zero3.json lora.r=3", marks=[needs_deepspeed, needs_peft, pytest.mark.slow]
        ),
    ],
)
def test_export_gives_what_the_run_itself_would_write(layout, training, tmp_path):
    (tmp_path / "zero0.json").write_text("{}")
    assert command(*training, "tp=3", "steps=1", *layout.split(), ranks=6).json
    final = (tmp_path / "out" / "final").rename(tmp_path / "expected")
    assert command("export", tmp_path / "out", tmp_path / "model", "--json").json["step"] == 1
    found = contents(tmp_path / "model")
    expected = contents(final)
    assert found.keys() == expected.keys() - {".tp-attention-run"}
    for name in found:
        if name == "adapter_config.json":  # its targets are a set
            assert sorted(found[name]) == sorted(expected[name])
        else:
            assert found[name] == expected[name], name
    assert transformers.pipeline("text-generation", str(tmp_path / "model"))("Hi", max_new_tokens=1)
    assert "is not empty" in command("export", tmp_path / "out", tmp_path / "model").err
    if "deepspeed" in layout and "zero0" not in layout:
        script = tmp_path / "out/checkpoint/zero_to_fp32.py"
        result = subprocess.run([sys.executable, script], capture_output=True)
        assert result.returncode and b"tp-attention export" in result.stderr


def test_export_keeps_a_head_that_loading_has_untied(training, offline_folder, tmp_path):
    path = shutil.copytree(offline_folder, tmp_path / "untied") / "model.safetensors"
    tensors = load_file(offline_folder / path.name)
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    save_file(tensors, path, {"format": "pt"})
    assert command(*training, f"model={path.parent}", "steps=1").json
    assert command("export", tmp_path / "out", tmp_path / "model", "--json").json
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").lm_head.weight
    assert torch.equal(found, weights(tmp_path / "out")["lm_head.weight"])


@needs_deepspeed
@pytest.mark.parametrize("scheduler", [None, "WarmupLR"])
def test_the_deepspeed_files_learning_rate_counts_and_auto_needs_no_warm_up(
    scheduler, training, tmp_path
):
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}}}
    if scheduler:
        automatic = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
        config["scheduler"] = {"type": scheduler, "params": automatic}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    training += ["deepspeed=ds.json", "warmup_steps=0"]
    outcome = command(*training, f"output={tmp_path / 'both'}")
    assert outcome.status == 1 and "sets optimizer.params.lr to 0.003" in outcome.err
    training[1].write_text(training[1].read_text().replace("learning_rate", "# learning_rate"))
    assert command(*training).json
    assert logged(tmp_path / "out", "learning_rate") == [3e-3, 3e-3]
