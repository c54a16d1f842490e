"""Benchmarks: `python -m tools.bench --help`. docs/benchmarks.md gives the method."""
