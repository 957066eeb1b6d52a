"""The two promises: what a release wrote still opens, and what its manual shows still runs.

Each release is taken from git's history and run as it was. Add a commit here when it is released.
"""

import inspect
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from safetensors.torch import load_file

from tests.launch.commands import ROOT, command, finish, metrics, start
from tests.models import SMOL, close
from tests.promises import stored, stored_gemma3
from tests.ranks import run_ranks
from tests.recent import multimodal_model
from tests.test_docs import as_a_script
from tp_attention.launch import cli
from tp_attention.launch.ranks import host_store
from tp_attention.launch.training.settings import read_settings
from tp_attention.parallel.communication import gloo_workers

RELEASES = ["2ce94a0", "afcf337"]
pytestmark = pytest.mark.slow


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    tree = tmp_path_factory.mktemp(request.param)
    has_history = git("rev-parse", "--is-shallow-repository").stdout.strip() == b"false"
    if not has_history:
        pytest.skip("this copy lacks the releases; use a clone with all of git's history")
    archived = git("archive", request.param)
    assert archived.returncode == 0, archived.stderr
    archive = archived.stdout
    tarfile.open(fileobj=io.BytesIO(archive)).extractall(tree, filter="data")  # noqa: SIM115
    # Under DeepSpeed these releases can abort as they exit, so their processes get today's wait.
    waiting = inspect.getsource(gloo_workers) + "wait_for_workers_at_exit()\n"
    (tree / "sitecustomize.py").write_text(waiting)
    return tree


def old(release, *argv):
    """Python with that release, on two ranks."""
    _store, shared = host_store(2)
    shared |= {"PYTHONPATH": str(release), "OMP_NUM_THREADS": "1"}
    ranks = [
        start(sys.executable, *argv, cwd=release, **shared, RANK=rank, LOCAL_RANK=rank)
        for rank in "01"
    ]
    first, second = map(finish, ranks)
    for outcome in (first, second):
        assert outcome.status == 0, outcome.err[-3000:]  # the cause comes after many warnings
    return first


@pytest.fixture(scope="module")
def written(release, offline_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    shutil.copytree(offline_folder, folder / "model")
    old(release, stored.__file__, folder)
    assert json.loads((folder / "surface.json").read_text())["file"].startswith(str(release))
    return folder


def test_checkpoints_caches_adapters_and_exports_go_on_as_they_did(written):
    close(run_ranks(2, stored.going_on, written, False)[0], torch.load(written / "expected.pt"))


def test_what_was_stored_from_gemma_3s_text_model_goes_on_in_the_whole_one(release, tmp_path):
    if release.name.startswith(RELEASES[0]):
        pytest.skip("this release took no multimodal checkpoint")
    multimodal_model("gemma3").save_pretrained(tmp_path / "model")
    old(release, stored_gemma3.__file__, tmp_path)
    found = run_ranks(3, stored_gemma3.going_on, tmp_path, False)[0]
    close(found, torch.load(tmp_path / "expected.pt"), 1e-4)


def test_every_name_is_still_there_and_takes_the_same_arguments(written):
    now = stored.surface()
    for name, parameters in json.loads((written / "surface.json").read_text())["names"].items():
        if name == "clip_grad_norm_":  # as the changelog says, its first argument has torch's name
            parameters[0][0] = "parameters"
        named = [each for each in parameters if not each[1].startswith("VAR")]
        positional = [each[0] for each in named if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert [each[0] for each in now[name]][: len(positional)] == positional, name
        assert all(each in now[name] for each in named), name
        spreads = len(named) < len(parameters)  # what these passed on may have a name now
        assert spreads or all(each in named for each in now[name] if each[2] == "required"), name


@pytest.mark.parametrize("engine", ["fsdp=false", "deepspeed=zero3.json"])
def test_a_run_folder_exports_and_resumes_on_its_token_file_to_the_weights_that_the_release_reaches(
    engine, release, offline_folder, tmp_path
):
    shutil.copy(release / "configs" / "sample-train.jsonl", tmp_path / "data.jsonl")
    (tmp_path / "run.yaml").write_text(
        f"model: {offline_folder}\ndata: data.jsonl\noutput: {tmp_path / 'ours'}\n"
        "sequence_length: 256\nbatch_size: 2\n"
        "learning_rate: 1e-2\nadam_epsilon: 1e-3\nschedule: constant\nsteps: 4\n"
    )
    argv = ["train", tmp_path / "run.yaml", engine, "--json"]
    old(release, "-m", "tp_attention", *argv, "steps=2")
    shutil.copytree(tmp_path / "ours", tmp_path / "theirs")
    theirs = old(release, "-m", "tp_attention", *argv, f"output={tmp_path / 'theirs'}").json
    before = metrics(tmp_path / "ours")
    export = ["export", tmp_path / "ours", tmp_path / "export"]
    ranks = 2 if "deepspeed" in engine else 3
    if release.name.startswith(
        RELEASES[0]
    ):  # it recorded no settings, and knew a model by its name
        assert "add --config" in command(*export).err
        export += ["--config", *argv[1:3]]
        renamed = shutil.copytree(offline_folder, tmp_path / "b")
        assert "model differs" in command(*argv, f"model={renamed}", ranks=ranks).err
    assert command(*export).status == 0
    close(*(load_file(tmp_path / name / "model.safetensors") for name in ("export", "ours/final")))
    assert (
        command(*argv, ranks=ranks).json.keys() >= theirs.keys()
        and metrics(tmp_path / "ours")[:2] == before
    )
    close(
        *(load_file(tmp_path / name / "final" / "model.safetensors") for name in ("ours", "theirs"))
    )
    assert {path.name for path in tmp_path.glob("*/data/*.bin")} == {
        next(tmp_path.glob("theirs/data/*.bin")).name
    }


def test_a_cache_that_the_command_saved_answers_with_the_same_fields_and_tokens(
    release, offline_folder, tmp_path
):
    argv = ["generate", "--model", offline_folder, "--max-new-tokens", 6, "--json", "--prompt"]
    old(release, "-m", "tp_attention", *argv, "A long document.", "--save-cache", tmp_path / "kv")
    argv += ["Why?", "--load-cache", tmp_path / "kv"]
    theirs, ours = old(release, "-m", "tp_attention", *argv).json, command(*argv, ranks=3).json
    assert all(ours[key] == value or key.endswith("per_second") for key, value in theirs.items())
    assert ours["reused_tokens"] > 16


def test_an_output_file_goes_on_unless_the_model_is_newer_than_its_record(
    release, offline_folder, tmp_path
):
    if release.name.startswith(RELEASES[0]):
        pytest.skip("this release had no --prompts")
    model, output = shutil.copytree(offline_folder, tmp_path / "model"), tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "id": 1}\n{"prompt": "b"}\n')
    argv = [
        "generate",
        "--model",
        model,
        "--prompts",
        tmp_path / "in.jsonl",
        "--output",
        output,
        "--json",
    ]
    old(release, "-m", "tp_attention", *argv, "--max-new-tokens", 4)
    whole, weights = output.read_bytes(), model / "model.safetensors"
    output.write_bytes(whole[:-9])
    weights.touch()
    assert "before its files changed" in command(*argv, "--max-new-tokens", 4).err
    shutil.copystat(offline_folder / weights.name, weights)
    for kept in (1, 2):
        assert (
            command(*argv, "--max-new-tokens", 4).json["kept_lines"] == kept
            and output.read_bytes() == whole
        )


def test_its_manuals_programs_run(release, folder, tmp_path):
    pages = [release / "README.md", *release.glob("docs/*.md")]
    programs = [
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)) for page in pages
    ]
    assert sum(map(bool, programs)) >= 6
    for index, code in enumerate(filter(None, programs)):
        (tmp_path / str(index)).mkdir()
        run_ranks(2, as_a_script, code.replace(SMOL, str(folder)), tmp_path / str(index))


def test_its_commands_parse_and_its_configs_are_read(release):
    text = "".join(page.read_text() for page in [release / "README.md", *release.glob("docs/*.md")])
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    commands = re.findall(r"tp[-_]attention ((?:generate|train|plan|verify|bench)\b.*)", shell)
    assert len({cli.parse(shlex.split(each, comments=True)).command for each in commands}) == 5
    flags = set(re.findall(r'add\("(--[a-z-]+)"', (release / "launch" / "cli.py").read_text()))
    subcommands = cli.build_parser()._subparsers._group_actions[0].choices.values()
    assert len(flags) > 20 and flags <= set(
        re.findall(r"--[a-z-]+", "".join(p.format_help() for p in subcommands))
    )
    for config in release.glob("configs/*.yaml"):
        assert read_settings(str(config), ["data=sample-train.jsonl"]).output.endswith(config.stem)
