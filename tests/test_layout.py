import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OPTIONAL = {"deepspeed": "zero.py", "peft": "lora.py", "accelerate": "trainer.py", "triton": "kernels"}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(["tp_attention", *path.relative_to(ROOT).parent.parts[folder == "tp_attention" :]])
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


def test_parallel_imports_nothing_above_it():
    found = [name for _, name in imports("parallel") if name.startswith(("tp_attention", "transformers"))]
    assert found and all(name.startswith("tp_attention.parallel.") for name in found)


def test_only_the_entry_point_imports_the_command():
    assert {path.name for path, name in imports("tp_attention") if name.startswith("tp_attention.launch")} == {
        "__main__.py"
    }


@pytest.mark.parametrize("folder", ["parallel", "tp_attention", "launch"])
def test_each_optional_dependency_is_imported_in_one_place(folder):
    for path, name in imports(folder):
        assert OPTIONAL.get(name.split(".")[0], path.name) in path.parts
