"""Benchmarks of one engine, without a cluster."""
