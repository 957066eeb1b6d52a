"""Comparisons behind the figures in docs/performance.md. Run one with `python -m benchmarks NAME`."""
