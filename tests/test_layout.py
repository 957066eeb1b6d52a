import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent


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


def test_everything_else_works_without_the_extras_and_each_is_named_when_needed():
    code = """
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "peft", "accelerate", "triton"]))
import tp_attention as tpa, tp_attention.launch.train, tp_attention.launch.generate
from tp_attention import *
model = MultiHeadAttention(4, 2)
for call in (lambda: initialize_deepspeed(model=model), lambda: tpa.get_peft_model, lambda: tpa.Trainer):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    out = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert all(f"{extra} extra" in out for extra in ("deepspeed", "peft", "trainer"))
