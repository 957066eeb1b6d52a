"""Run the benchmark that the first argument names."""

import sys
from importlib import import_module

NAMES = (
    "cpu_peers",
    "encoders",
    "experts",
    "gpu",
    "grpo",
    "guards",
    "hybrids",
    "long_context",
    "long_rows",
    "many_prompts",
    "multi_head",
    "real_text",
    "thin_steps",
    "training_memory",
)

if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
    sys.exit(f"usage: python -m benchmarks {{{','.join(NAMES)}}} [options]")
sys.exit(import_module(f"benchmarks.{sys.argv[1]}").main(sys.argv[2:]))
