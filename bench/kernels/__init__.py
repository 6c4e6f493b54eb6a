"""Benchmarks and tuning of single kernels, and the GPU's physical limits."""
