"""Benchmarks of a running cluster and of its parts."""
