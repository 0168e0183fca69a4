"""Benchmarks of this project beside named baselines."""
