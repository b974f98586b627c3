"""Timings and long studies. See docs/benchmarks.md."""
