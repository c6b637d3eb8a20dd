"""The benchmark: `python -m benchmark`. docs/benchmark.md has its method and figures."""
