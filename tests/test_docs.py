"""The manual's examples run, and the benchmarks behind its figures do."""

import dataclasses
import os
import re
import shlex
import sys
from importlib.util import find_spec

import pytest

from tests.launch.commands import ROOT, finish, start
from tests.models import SMOL
from tests.ranks import run_ranks
from tp_attention.launch import cli
from tp_attention.launch.training.settings import Settings

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NEEDS = {
    "deepspeed.md": ["deepspeed"],
    "training.md": ["peft", "accelerate", "trl"],
    "your-code.md": ["accelerate"],
}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


def as_a_script(mesh, code, folder):
    os.chdir(folder)
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_a_pages_python_examples_run_in_order_on_two_ranks(name, folder, tmp_path):
    if not all(map(find_spec, NEEDS.get(name, []))):
        pytest.skip(f"needs {NEEDS[name]}")
    code = "\n".join(blocks(name, "python"))
    run_ranks(
        2, as_a_script, code if name == "README.md" else code.replace(SMOL, str(folder)), tmp_path
    )


def test_the_documented_commands_parse():
    text = "".join(block for name in PAGES for block in blocks(name, "sh")).replace("\\\n", "")
    commands = re.findall(
        r"tp[-_]attention ((?:generate|data|train|export|plan|verify|bench)\b.*)", text
    )
    assert (
        len({cli.parse(shlex.split(command, comments=True)).command for command in commands}) == 7
    )


def test_every_training_key_is_documented_and_every_link_leads_somewhere():
    text = PAGES["training.md"].read_text()
    assert not [
        field.name for field in dataclasses.fields(Settings) if f"`{field.name}`" not in text
    ]
    for path in PAGES.values():
        assert all(
            (path.parent / link).exists()
            for link in re.findall(r"\]\(([\w./-]+\.(?:md|py|png))[)#]", path.read_text())
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "gpu --rehearse",
        "multi_head --tokens 256",
        "long_context --lengths 600",
        "training_memory --tokens 32",
    ],
)
def test_a_benchmark_runs_at_a_small_size(arguments):
    outcome = finish(start(sys.executable, "-m", "benchmarks", *arguments.split()))
    assert outcome.status == 0 and outcome.out, outcome.err
