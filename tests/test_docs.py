"""The manual's programs run, and so do the benchmarks behind its figures."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
from functools import partial
from importlib.util import find_spec

import pytest

import tp_attention as tpa
from tests.launch.commands import ROOT, TORCHRUN, command, finish, start
from tests.models import SMOL
from tests.ranks import run_ranks
from tp_attention.launch import cli
from tp_attention.launch.training.settings import Settings

PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
EXAMPLES = sorted(path.name for path in ROOT.glob("examples/*.py"))
NEEDS = {
    "deepspeed.md": ["deepspeed"],
    "deepspeed_zero.py": ["deepspeed"],
    "grpo_format.py": ["trl"],
    "reinforcement.md": ["peft", "trl"],
    "trainer_lora.py": ["peft", "accelerate"],
    "training.md": ["peft", "accelerate", "trl"],
    "your-code.md": ["accelerate"],
}
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


def commands_in(name):
    """The arguments of each call of our command on a page."""
    text = "".join(blocks(name, "sh")).replace("\\\n", "")
    pattern = r"tp[-_]attention ((?:generate|data|train|export|plan|verify|bench)\b.*)"
    return [shlex.split(line, comments=True) for line in re.findall(pattern, text)]


def as_a_script(mesh, code, folder):
    os.chdir(folder)
    exec(code, {"__name__": "example"})


def skip_without_extras(name):
    if not all(map(find_spec, NEEDS.get(name, []))):
        pytest.skip(f"needs {NEEDS[name]}")


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_a_pages_python_blocks_run_in_order_on_two_ranks(name, folder, tmp_path):
    skip_without_extras(name)
    code = "\n".join(blocks(name, "python"))
    if name != "README.md":  # which runs on the real model
        code = code.replace(SMOL, str(folder))
    run_ranks(2, as_a_script, code, tmp_path)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_listed_in_the_manual(name):
    assert name in PAGES["examples.md"].read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "long_document.py"])
def test_an_example_runs_on_two_ranks(name, folder, tmp_path):
    skip_without_extras(name)
    code = (ROOT / "examples" / name).read_text().replace("STEPS = 60", "STEPS = 1")
    run_ranks(2, as_a_script, code.replace(SMOL, str(folder)), tmp_path)


@pytest.mark.slow
def test_the_example_of_a_long_document_finds_its_answers_under_torchrun():
    script = ROOT / "examples" / "long_document.py"
    outcome = finish(start(*TORCHRUN, "--standalone", "--nproc-per-node", 2, script))
    assert outcome.status == 0, outcome.err
    first, second = outcome.out.split("What is")
    assert "1932" in first
    assert "steel" in second


@pytest.mark.slow
def test_the_commands_for_getting_started_run_in_order(folder, tmp_path):
    page = "getting-started.md"
    (tmp_path / "examples.jsonl").write_text(blocks(page, "json")[0])
    (tmp_path / "my-run.yaml").write_text(blocks(page, "yaml")[0].replace(SMOL, str(folder)))
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for argv in commands_in(page):
        argv = [arg.replace(SMOL, str(folder)) for arg in argv]
        ranks = 2 if "--tp" in argv and argv[0] != "plan" else None  # which start faster
        outcome = command(*argv, ranks=ranks, before=partial(os.chdir, tmp_path))
        assert outcome.status == 0, (argv, outcome.err)
    assert (tmp_path / "runs" / "first" / "final" / "model.safetensors").exists()
    assert (tmp_path / "document.kv").exists()


def test_the_documented_commands_parse():
    subcommands = {cli.parse(argv).command for name in PAGES for argv in commands_in(name)}
    assert len(subcommands) == 7


def test_every_training_key_is_documented():
    text = PAGES["training.md"].read_text()
    keys = [field.name for field in dataclasses.fields(Settings)]
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "reference.rst").read_text()
    listed = {name.rpartition(".")[2] for name in re.findall(r"auto\w+:: (\S+)", text)}
    assert listed >= {*dir(tpa), *tpa.parallel.__all__}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ("gpu --rehearse", r"\d\.\d+x"),
        ("multi_head --tokens 256", r"\d\.\d+x"),
        ("long_context --lengths 600", r"600"),
        exhaustive("thin_steps --batches 2 --rounds 1", r"Engine +2 .*\dx"),
        exhaustive("cpu_peers --layers 1 --contexts 8 --tokens 8 --rounds 1", r"decode at 8 .*\dx"),
        exhaustive("training_memory --tokens 32", r"\d\.\d%"),
        exhaustive("hybrids --layers 4 --tokens 16 --rounds 1", r"cp 4: \d+\.\d%"),
        exhaustive("grpo --prompt-tokens 8 --new-tokens 2 --steps 1", r"1\.00x"),
        exhaustive("encoders --tokens 8 --rounds 1", r"t5-small"),
    ],
)
def test_a_benchmark_gives_results_at_a_small_size(arguments, result):
    outcome = finish(start(sys.executable, "-m", "benchmarks", *arguments.split()))
    assert outcome.status == 0, outcome.err
    assert re.search(result, outcome.out), outcome.out
