import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import tp_attention as tpa

ROOT = Path(__file__).parent.parent


def module_of(path):
    return "tp_attention." + ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix(
        "tp_attention."
    )


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        package = module_of(path).rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


# Each folder may import those before it, but for the exceptions below.
ORDER = [
    "optional",
    "tables",
    "configs",
    "parallel",
    "kernels",
    "positions",
    "cache",
    "attention",
    "plans",
    "inference",
    "zero",
    "hf",
    "trl",
    "launch",
    "__main__",
]
ONLY = {"parallel": [], "kernels": [], "positions": ["parallel", "kernels"]}
LIBRARIES = {
    "triton": ["kernels"],
    "peft": ["hf"],
    "accelerate": ["hf"],
    "deepspeed": ["zero"],
    "trl": ["trl"],
}


def folder_of(path):
    return module_of(path).split(".")[1]


def all_imports():
    found = [each for folder in ("parallel", "tp_attention", "launch") for each in imports(folder)]
    return [
        (path, folder_of(path), name.split("."))
        for path, name in found
        if folder_of(path) != "__init__"
    ]


def test_no_import_runs_upward():
    ours = [
        (path, folder, name[1]) for path, folder, name in all_imports() if name[0] == "tp_attention"
    ]
    assert {imported for _, _, imported in ours} == set(ORDER) - {"__main__"}
    for path, folder, imported in ours:
        assert imported in [folder, *ONLY.get(folder, ORDER[: ORDER.index(folder)])], (
            f"{path} imports {imported}"
        )


def test_no_files_import_each_other_in_a_circle():
    needs = defaultdict(set)
    for path, _, name in all_imports():
        needs[module_of(path)] |= {".".join(name), ".".join(name[:-1])}
    assert len(list(TopologicalSorter(needs).static_order())) > 80


def test_each_library_stays_in_the_folders_that_are_about_it():
    for path, folder, (library, *_) in all_imports():
        assert folder in LIBRARIES.get(library, ORDER), f"{path} imports {library}"
        assert library != "transformers" or folder not in ("parallel", "kernels", "plans"), path


def source_files():
    folders = ("parallel", "tp_attention", "launch")
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


def test_a_folder_holds_about_a_dozen_files_at_most():
    counts = Counter(path.parent for path in source_files() if path.name != "__init__.py")
    assert not [folder for folder, count in counts.items() if count > 14]


def test_one_file_asks_whether_a_module_is_hooked():
    tables = re.compile(r"_forward_(pre_)?hooks\b")
    assert [path.name for path in source_files() if tables.search(path.read_text())] == [
        "watchers.py"
    ]


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {module_of(path).rpartition(".")[0] for path in source_files()}
    assert set(listed) == found | {"tp_attention.configs"}


def test_importing_the_package_and_parsing_the_command_load_no_torch():
    code = """
import sys
from tp_attention.launch import cli
cli.parse(["plan"])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_type_checkers_are_shown_the_very_objects_that_a_program_gets():
    shown = [
        name
        for path, name in imports("tp_attention")
        if path == ROOT / "tp_attention" / "__init__.py"
    ]
    shown = {
        name.rpartition(".")[2]: name.rpartition(".")[0]
        for name in shown
        if name.startswith("tp_attention.")
    }
    assert sorted(shown) == dir(tpa)
    assert all(
        getattr(tpa, name) is getattr(import_module(shown[name]), name) for name in tpa.__all__
    )


def test_everything_else_works_without_the_extras_and_each_is_named_when_needed():
    code = """
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "peft", "accelerate", "triton"]))
import tp_attention as tpa
from tp_attention.launch.commands import generate, train
from tp_attention import *
model = MultiHeadAttention(4, 2)
calls = [lambda: initialize_deepspeed(model=model), lambda: tpa.get_peft_model, lambda: tpa.Trainer]
for call in calls:
    try:
        call()
    except ImportError as error:
        print(error)
"""
    out = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert all(f"{extra} extra" in out for extra in ("deepspeed", "peft", "trainer"))
